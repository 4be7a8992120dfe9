"""Decoded values to display levels: the one pipeline behind every format."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from medvcd_sdk.images.levels import Array, Curve, Lut, picture_range, range_curve, window_curve
from medvcd_sdk.images.limits import checked_size
from medvcd_sdk.images.windows import Pair, WindowError, Windows

_STRIP_PIXELS = 2**18  # Floating-point copies are made of this much at a time.
_AIR = (-1100, -500)  # Hounsfield units, with lung.
_LEAST_AIR = 0.01


class Paint(NamedTuple):
    """What a viewer lays over some pixels: a shutter, an overlay or a supplemental palette."""

    where: Array  # (height, width), bool
    colour: int | Array  # a grey level, or (height, width, 3)
    hides: bool = True  # whether the values beneath it stay out of the picture's range


@dataclass(frozen=True)
class Frame:
    """One decoded frame, and what its file says about showing it."""

    values: Array  # (height, width) or (height, width, 3)
    index: int | None = None  # None where there was no frame to choose
    opacity: Array | None = None  # (height, width), 0 to 1; padding is 0
    window: Pair | None = None
    window_function: str = "LINEAR"
    voi_lut: Lut | None = None  # to 8-bit levels
    least_levels: int = 0  # that the file's window or table must spread the picture over
    inverted: bool = False
    hounsfield: bool | None = None  # None where only the values can tell
    pixel_aspect: float = 1.0  # height over width
    paints: tuple[Paint, ...] = ()  # the last is on top
    overlays_drawn: bool | None = None  # None where the frame has none


def render(frame: Frame, windows: Windows | None) -> Image.Image:
    """The frame in 8-bit RGB, under `windows` or else as its file asks."""
    values, opacity = frame.values, frame.opacity
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, 0)
        known = np.asarray(np.atleast_3d(finite).all(axis=2))
        opacity = known if opacity is None else opacity * known
    seen = None if opacity is None else opacity > 0
    for paint in frame.paints:
        if paint.hides:
            seen = ~paint.where if seen is None else seen & ~paint.where

    applied: object
    if windows:
        values = _grey(values)
        curves = _chosen_curves(frame, values if seen is None else values[seen], windows)
        applied = windows.record
    else:
        curve, applied = _default_curve(frame, values if seen is None else values[seen])
        curves = [curve]

    height, width = values.shape[:2]
    image = Image.new("RGB", (width, height))
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        rows = slice(top, top + step)
        channels = [curve(values[rows]) for curve in curves]
        levels = channels[0] if len(channels) == 1 else np.dstack(channels)
        image.paste(_finished(levels, frame, opacity, rows), (0, top))
    size = checked_size(width, height, frame.pixel_aspect)
    image = image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
    image.info = {"window": applied, "frame": frame.index}
    if frame.overlays_drawn is not None:
        image.info["overlays"] = frame.overlays_drawn
    return image


def _finished(levels: Array, frame: Frame, opacity: Array | None, rows: slice) -> Image.Image:
    if frame.inverted:
        levels = 255 - levels
    if opacity is not None:
        levels = levels * (opacity[rows] if levels.ndim == 2 else opacity[rows, :, None])
        levels = levels.round().astype(np.uint8)
    strip = Image.fromarray(levels).convert("RGB")
    for where, colour, _ in frame.paints:
        ink = (colour,) * 3 if isinstance(colour, int) else Image.fromarray(colour[rows])
        strip.paste(ink, mask=Image.fromarray(where[rows]))
    return strip


def _grey(values: Array) -> Array:
    if values.ndim == 3 and (values != values[..., :1]).any():
        raise WindowError(
            "A window applies to grey images, and this one is in colour. Leave the window out."
        )
    return values[..., 0] if values.ndim == 3 else values


def _chosen_curves(frame: Frame, seen: Array, windows: Windows) -> list[Curve]:
    if windows.named and not (_holds_air(seen) if frame.hounsfield is None else frame.hounsfield):
        raise WindowError(
            "Named windows need a CT in Hounsfield units, and neither a header nor air near -1000 "
            "shows this image to be one. Pass the CT's file or Dataset rather than its "
            "pixel_array, leave the window out, or give a centre and a width."
        )
    curves = [window_curve(pair) for pair in windows.pairs]
    ends = np.array([seen.min(), seen.max()] if seen.size else [0, 0], np.float64)
    levels = [curve(ends) for curve in curves]
    if ends[0] < ends[1] and all(brightest == 0 or darkest == 255 for darkest, brightest in levels):
        raise WindowError(
            "The window lies outside the image's values, so the image would be blank. "
            "Leave the window out, or give another centre and width."
        )
    return curves


def _holds_air(values: Array) -> bool:
    """A CT's stored values mostly put air at 0, and their padding at -2000."""
    air = np.count_nonzero((values > _AIR[0]) & (values < _AIR[1]))
    return bool(air > _LEAST_AIR * values.size)


def _default_curve(frame: Frame, seen: Array) -> tuple[Curve, object]:
    if seen.dtype == np.uint8 and not (frame.voi_lut or frame.window):
        return np.asarray, None
    low, high = picture_range(seen)
    for curve, record in _files_curves(frame):
        if low == high or np.ptp(curve(np.linspace(low, high, 256))) >= frame.least_levels:
            return curve, record
    if seen.dtype == np.uint8:
        return np.asarray, None
    width = high - low + 1  # The linear window that runs from `low` to `high`.
    return range_curve(low, high - low or 1), (low + width / 2, width)


def _files_curves(frame: Frame) -> Iterator[tuple[Curve, object]]:
    if frame.voi_lut:
        yield frame.voi_lut.__call__, "voi-lut"
    if frame.window:
        yield window_curve(frame.window, frame.window_function), frame.window
