"""Values to grey levels: windows, lookup tables, and the range that a picture fills."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from medvcd_sdk.images.windows import Pair

Array: TypeAlias = NDArray[Any]
Curve: TypeAlias = Callable[[Array], Array]
"""Takes values to 8-bit levels."""

_SAMPLE = 2**16
_PICTURE_VALUES = 32  # With fewer, the rare values are a mask's labels, or all there is to see.


class Lut(NamedTuple):
    """A DICOM lookup table, whose end entries also serve the values beyond them."""

    first: int
    entries: Array

    def __call__(self, values: Array) -> Array:
        positions = np.rint(values.astype(np.float64) - self.first)
        return self.entries.take(positions.astype(np.intp), mode="clip")


def window_curve(window: Pair, function: str = "LINEAR") -> Curve:
    """One of the three window functions of DICOM PS3.3 C.11.2."""
    centre, width = window
    if function == "SIGMOID":
        return lambda values: quantised(0.5 + 0.5 * np.tanh(2 * _ramp(values, centre, width)))
    # LINEAR gives up one unit of the width, which a window on fractions does not have.
    exact = function == "LINEAR_EXACT" or width <= 1
    return range_curve(centre - width / 2, width if exact else width - 1)


def range_curve(black: float, length: float) -> Curve:
    """The straight line that is black at `black`, and white `length` above it."""
    return lambda values: quantised(_ramp(values, black, length))


def quantised(fractions: Array) -> Array:
    """Fractions of white to 8 bits. Overwrites its argument, to spare a copy."""
    fractions.clip(0, 1, out=fractions)
    fractions *= 255
    return fractions.round(out=fractions).astype(np.uint8)


def picture_range(values: Array) -> Pair:
    """The lowest and highest of `values`, leaving out hot and dead pixels and bright markers.

    Only values that lie far from all the rest are left out, so a clean image keeps its whole range.
    """
    if not values.size:
        return 0.0, 0.0
    tail = values.size // 100
    ranked = np.partition(values, (tail, values.size - 1 - tail), axis=None)
    body = ranked[tail : ranked.size - tail]
    if len(np.unique(body[:: 1 + body.size // _SAMPLE])) < _PICTURE_VALUES:
        return float(ranked.min()), float(ranked.max())
    lows, highs = (np.sort(end).astype(float) for end in (ranked[: tail + 1], ranked[-1 - tail :]))
    few = min(tail, max(8, values.size // 5000))
    return -_reach(-lows[::-1], -highs[0], few), _reach(highs, lows[-1], few)


def _reach(tail: Array, other_end: float, few: int) -> float:
    """The last value of an ascending `tail` that belongs to the picture."""
    spans = tail - other_end
    # The picture ends at a wide gap, or where a few scattered values would double its range.
    is_apart = (np.diff(tail) > spans[:-1] / 2) | (spans[1:] > 2 * spans[-1 - few])
    return float(tail[is_apart.argmax()] if is_apart.any() else tail[-1])


def _ramp(values: Array, start: float, length: float) -> Array:
    fractions: Array = np.subtract(values, start, dtype=np.float64)
    fractions /= length
    return fractions
