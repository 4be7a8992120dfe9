"""Sinking attention calibration (SAC): Eq. 7."""

from typing import TypeVar

from torch import Tensor

Sinks = TypeVar("Sinks", Tensor, float)


def sink_weights(received: Tensor, mask: Tensor) -> Tensor:
    """Eq. 7: the softmax, over keys, of all the attention that each has received."""
    return (received + mask).softmax(-1)


def calibration(sinks: Sinks, beta: float) -> Sinks:
    """Eq. 7: the factor 1 + β − βw, by which a key's weight or, as printed, its logit is scaled."""
    return 1 + beta - beta * sinks
