"""Whether a model and an image are of the kind that the built-in support formula was fitted to."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.asking.replies import Replier
from medvcd_sdk.checking.identity import weights_sample
from medvcd_sdk.checking.model import AskableModel

# SmolVLM-256M-Instruct and -500M-Instruct: how many weights, and the sum of their sample.
_FITTED = {256_484_928: 4120.5765, 507_482_304: 3932.2308}
_TOLERANCE = 2e-3
_LEAST_CHROMA, _LEAST_COLOURED = 16, 0.1
# Each question, its choices, and the probability of the first from which an image is medical.
_MEDICAL = (
    ("Is this a medical image?", ("yes", "no"), 0.1),
    ("What kind of image is this?", ("medical image", "everyday photograph"), 0.35),
)


def is_fitted_model(model: torch.nn.Module) -> bool:
    """Whether it has a SmolVLM's published weights, in any precision of 16 bits or more."""
    if (expected := _FITTED.get(sum(each.numel() for each in model.parameters()))) is None:
        return False
    return abs(float(weights_sample(model).bfloat16().double().sum()) - expected) < _TOLERANCE


def is_calibrated_on(vlm: AskableModel, images: Sequence[Image]) -> bool:
    """Whether the support of everyday objects is calibrated for this model on these images."""
    return is_fitted_model(vlm.model) and is_everyday_photograph(vlm.replier("plain"), images)


def is_everyday_photograph(plain: Replier, images: Sequence[Image]) -> bool:
    """Whether these are one colour picture, which the unsteered model does not take for medical."""
    if len(images) != 1:
        return False
    pixels = np.asarray(images[0].convert("RGB").resize((64, 64)))
    if (np.ptp(pixels, axis=2) > _LEAST_CHROMA).mean() < _LEAST_COLOURED:
        return False
    asked = [Question(images[0], text, choices, allow_blank=True) for text, choices, _ in _MEDICAL]
    answers = plain.answer(asked, {}, constrain=True, rows=8)
    return all(
        answer.choices and answer.choices[choices[0]] < limit
        for answer, (_, choices, limit) in zip(answers, _MEDICAL, strict=True)
    )
