"""Add Med-VCD to a model that you load yourself."""

from transformers import AutoModelForImageTextToText, AutoProcessor

import medvcd_sdk
from medvcd_sdk.samples import DEMO_MODEL, demo_image

processor = AutoProcessor.from_pretrained(DEMO_MODEL, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(DEMO_MODEL, dtype="float32")
content = [
    {"type": "image", "image": medvcd_sdk.read_image(demo_image())},
    {"type": "text", "text": "What kind of scan is this?"},
]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)

wrapped = medvcd_sdk.wrap(model, alpha=0.3)
print(wrapped.describe(**inputs))
tokens = wrapped.generate(**inputs, num_beams=2, max_new_tokens=16)
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
