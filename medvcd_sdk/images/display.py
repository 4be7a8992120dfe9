"""Decoded values to display levels: the one pipeline behind every format."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from medvcd_sdk.images.limits import checked_size
from medvcd_sdk.images.windows import Pair, WindowError, Windows

Array: TypeAlias = NDArray[Any]


class Lut(NamedTuple):
    """A DICOM lookup table, whose end entries also serve the values beyond them."""

    first: int
    entries: Array

    def __call__(self, values: Array) -> Array:
        positions = np.rint(values.astype(np.float64) - self.first)
        return self.entries.take(positions.astype(np.intp), mode="clip")


@dataclass(frozen=True)
class Frame:
    """One decoded frame, and what its file says about showing it."""

    values: Array  # (height, width) or (height, width, 3)
    index: int | None = None  # None where there was no frame to choose
    opacity: Array | None = None  # (height, width), 0 to 1; padding is 0
    window: Pair | None = None
    window_function: str = "LINEAR"
    voi_lut: Lut | None = None  # to levels from 0 to 1
    inverted: bool = False
    may_be_hounsfield: bool = False
    pixel_aspect: float = 1.0  # height over width


def render(frame: Frame, windows: Windows | None) -> Image.Image:
    values, opacity = frame.values, frame.opacity
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, 0)
        known = np.asarray(np.atleast_3d(finite).all(axis=2))
        opacity = known if opacity is None else opacity * known
    span = _span(values if opacity is None else values[opacity > 0])

    applied: object
    if windows:
        levels, applied = _chosen_levels(frame, values, span, windows), windows.record
    else:
        levels, applied = _default_levels(frame, values, span)
    if frame.inverted:
        levels = 255 - levels
    if opacity is not None:
        levels = levels * (opacity if levels.ndim == 2 else opacity[..., None])
        levels = levels.round().astype(np.uint8)

    image = _with_square_pixels(Image.fromarray(levels), frame.pixel_aspect)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {"window": applied, "frame": frame.index}
    return image


def _span(values: Array) -> Pair:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _chosen_levels(frame: Frame, values: Array, span: Pair, windows: Windows) -> Array:
    if values.ndim == 3:
        if (values != values[..., :1]).any():
            raise WindowError("A window applies to grey images, and this one is in colour.")
        values = values[..., 0]
    if windows.named and not frame.may_be_hounsfield:
        raise WindowError(
            "Named windows need a CT in Hounsfield units, which this image is not. "
            "Leave the window out, or give a centre and a width."
        )
    if all(_hides(pair, span) for pair in windows.pairs):
        raise WindowError(
            "The window lies outside the image's values, so the image would be blank. "
            "Leave the window out, or give another centre and width."
        )
    channels = [_windowed(values, pair) for pair in windows.pairs]
    return channels[0] if len(channels) == 1 else np.dstack(channels)


def _default_levels(frame: Frame, values: Array, span: Pair) -> tuple[Array, object]:
    if frame.voi_lut:
        table = Lut(frame.voi_lut.first, _quantised(frame.voi_lut.entries.copy()))
        return table(values), "voi-lut"
    if frame.window and not _hides(frame.window, span, frame.window_function):
        return _windowed(values, frame.window, frame.window_function), frame.window
    if values.dtype == np.uint8:
        return values, None
    low, high = span
    width = high - low + 1  # The linear window that runs from `low` to `high`.
    return _quantised(_ramp(values, low, high - low or 1)), (low + width / 2, width)


def _hides(window: Pair, span: Pair, function: str = "LINEAR") -> bool:
    darkest, brightest = _windowed(np.array(span), window, function)
    return span[0] < span[1] and (brightest == 0 or darkest == 255)


def _windowed(values: Array, window: Pair, function: str = "LINEAR") -> Array:
    """The three window functions of DICOM PS3.3 C.11.2."""
    centre, width = window
    if function == "SIGMOID":
        return _quantised(0.5 + 0.5 * np.tanh(2 * _ramp(values, centre, width)))
    # LINEAR gives up one unit of the width, which a window on fractions does not have.
    exact = function == "LINEAR_EXACT" or width <= 1
    return _quantised(_ramp(values, centre - width / 2, width if exact else width - 1))


def _ramp(values: Array, start: float, length: float) -> Array:
    fractions: Array = np.subtract(values, start, dtype=np.float64)
    fractions /= length
    return fractions


def _quantised(fractions: Array) -> Array:
    """Fractions of white to 8 bits. Overwrites its argument, to spare a copy of the frame."""
    fractions.clip(0, 1, out=fractions)
    fractions *= 255
    return fractions.round(out=fractions).astype(np.uint8)


def _with_square_pixels(image: Image.Image, aspect: float) -> Image.Image:
    size = checked_size(*image.size, aspect)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
