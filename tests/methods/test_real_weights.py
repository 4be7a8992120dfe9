import re

import pytest
from PIL import Image, ImageDraw

from medvcd_sdk import load

NAMES = ["vcd", "dola", "opera", "avisc", "m3id", "pai", "cutoff", "yes-bias"]
NAMES += ["icd", "sid", "deco", "vaf", "vista", "only"]


@pytest.mark.real_weights
def test_each_method_that_applies_reads_a_simple_picture():
    vlm = load(
        "HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False}
    )
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    for name in NAMES:
        text = vlm.ask(
            image, "Describe the shape and its colour.", method=name, max_new_tokens=8
        ).text
        assert re.search(r"\b(red|circle|circular|round)\b", text, re.IGNORECASE), name
