"""Sinking attention calibration (SAC): Eq. 7."""

import torch
from torch import Tensor


def sink_weights(received: Tensor, mask: Tensor) -> Tensor:
    """Eq. 7: the softmax, over keys, of all the attention that each has received."""
    return (received + mask).softmax(-1)


def calibrate(logits: Tensor, sinks: Tensor, beta: float, *, on_logits: bool) -> Tensor:
    """Scale by 1 + β − βw: the logits, as the paper prints it, or the weights that they become.

    The printed form depends on an offset of the logits that softmax ignores.
    """
    factor = torch.rsub(sinks, 1 + beta, alpha=beta)
    return logits * factor if on_logits else logits + factor.log()
