import functools

import numpy as np
import original_layouts
import pytest
from PIL import Image

WRITERS = {
    "llava-med-1.5": original_layouts.write_llava_med,
    "llava-med-1.0": original_layouts.write_llava_med_v1,
    "qwen-vl": functools.partial(original_layouts.write_qwen_vl, width=256, queries=256),
} | {
    f"internvl2-{decoder}": functools.partial(original_layouts.write_internvl2, decoder=decoder)
    for decoder in original_layouts.INTERNVL_DECODERS
}


@pytest.fixture(scope="session")
def images():
    generator = np.random.default_rng(0)
    return [
        Image.fromarray(generator.integers(0, 255, (height, width, 3), dtype="uint8"))
        for height, width in [(90, 151), (200, 77)]
    ]


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: WRITERS[family](tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="session", params=WRITERS)
def family(request):
    return request.param
