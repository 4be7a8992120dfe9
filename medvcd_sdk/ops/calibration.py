"""Sinking attention calibration (SAC): Eq. 7."""

import math

import torch
from torch import Tensor


def sink_weights(received: Tensor, mask: Tensor) -> Tensor:
    """Eq. 7: the softmax, over keys, of all the attention that each has received."""
    return (received + mask).softmax(-1)


def calibrate(logits: Tensor, sinks: Tensor | float, beta: float, *, on_logits: bool) -> Tensor:
    """Scale by 1 + β − βw: the logits, as the paper prints it, or the weights that they become.

    The printed form depends on an offset of the logits that softmax ignores.
    """
    if not isinstance(sinks, Tensor):
        factor = 1 + beta - beta * sinks
        return logits * factor if on_logits else logits + math.log(factor)
    factors = torch.rsub(sinks, 1 + beta, alpha=beta)
    return logits * factors if on_logits else logits + factors.log()
