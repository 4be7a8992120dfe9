"""Knows a model by a few of its weights. A name would miss a copy, and pass a fine-tuned one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from medvcd_sdk.plugin.witness import Floats

_SAMPLED = 64
_REWRITTEN = "medvcd_samples_before_and_after"


class _Rewritten(NamedTuple):
    before: Tensor
    after: Tensor


def weights_sample(model: nn.Module) -> Tensor:
    """The first few numbers of each tensor of weights, in float32. Offloaded ones count as NaN.

    While a model's weights are as `keeping_identity` left them, it has the sample from before.
    """
    own = _sample(model)
    before, after = getattr(model, _REWRITTEN, _Rewritten(own, own))
    return before if _alike(own.numpy(), after.numpy()) else own


@contextmanager
def keeping_identity(model: nn.Module) -> Iterator[None]:
    """Encloses a change of the weights' form, such as merging a LoRA, that keeps their effect."""
    before = weights_sample(model)
    yield
    setattr(model, _REWRITTEN, _Rewritten(before, _sample(model)))


def _sample(model: nn.Module) -> Tensor:
    firsts = [each.detach().flatten()[:_SAMPLED] for each in model.parameters()]
    known = [torch.full(each.shape, torch.nan) if each.is_meta else each for each in firsts]
    return torch.cat([each.to("cpu", torch.float32) for each in known])


def has_weights(model: nn.Module, sample: Floats) -> bool:
    """Whether it has the weights that `sample` came from, but for rounding to 16 bits."""
    return _alike(weights_sample(model).numpy(), sample)


def _alike(own: Floats, sample: Floats) -> bool:
    return own.shape == sample.shape and not np.any(abs(own - sample) > abs(sample) / 128 + 1e-6)
