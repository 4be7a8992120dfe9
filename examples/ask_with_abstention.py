"""Ask several closed questions about one DICOM file, and abstain where the model is unsure."""

import medvcd_sdk
from medvcd_sdk.samples import DEMO_MODEL, demo_image

vlm = medvcd_sdk.load(DEMO_MODEL, processor_kwargs={"do_image_splitting": False})
texts = ["Is this an abdominal scan?", "Are the kidneys visible?", "Is there a fracture?"]
questions = [medvcd_sdk.Question(demo_image(), text, choices=["yes", "no"]) for text in texts]
for text, answer in zip(texts, vlm.ask_batch(questions, threshold=0.8), strict=True):
    print(f"{text} {answer.text} ({answer.confidence:.0%})")
