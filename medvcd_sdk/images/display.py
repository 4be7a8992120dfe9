"""Decoded values to display levels: the one pipeline behind every format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from medvcd_sdk.images.hounsfield import AIR, ct_curve, holds_air, is_ct_of_body
from medvcd_sdk.images.levels import Array, Curve, Lut, picture_range, range_curve, window_curve
from medvcd_sdk.images.limits import checked_size
from medvcd_sdk.images.planes import Reorientation
from medvcd_sdk.images.windows import Pair, WindowError, Windows

USABLE_LEVELS = 32

_STRIP_PIXELS = 2**18  # Floating-point copies are made of this much at a time.
_POOLED_VALUES = 2**24  # A study's range is found from at most this many.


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
    window_is_hint: bool = False  # tools fill it in by rote, or copy it from another image
    voi_lut: Lut | None = None  # to 8-bit levels
    least_levels: int = 0  # that the file's window or table must spread the picture over
    inverted: bool = False
    hounsfield: bool | None = None  # None where only the values can tell
    pixel_aspect: float = 1.0  # height over width
    paints: tuple[Paint, ...] = ()  # the last is on top
    overlays_drawn: bool | None = None  # None where the frame has none
    turn: Reorientation = Reorientation()  # noqa: RUF009  # A tuple.


def render(frame: Frame, windows: Windows | None) -> Image.Image:
    """The frame in 8-bit RGB, under `windows` or else as its file asks."""
    return render_alike([frame], windows)[0]


def render_alike(frames: Sequence[Frame], windows: Windows | None) -> list[Image.Image]:
    """The frames under one window, so that a grey level means the same in each."""
    frames = [_without_nan(frame) for frame in frames]
    if windows:
        frames = [replace(frame, values=_grey(frame.values)) for frame in frames]
    seen, model = _pooled(frames), _with_widest_window(frames)
    applied: object
    if windows:
        curves, applied = _chosen_curves(model, seen, windows), windows.record
    else:
        curve, applied = _default_curve(model, seen)
        curves = [curve]
    del seen
    return [_drawn(frame, curves, applied) for frame in frames]


def _without_nan(frame: Frame) -> Frame:
    if frame.values.dtype.kind != "f" or (finite := np.isfinite(frame.values)).all():
        return frame
    known = np.asarray(np.atleast_3d(finite).all(axis=2))
    opacity = known if frame.opacity is None else frame.opacity * known
    return replace(frame, values=np.where(finite, frame.values, 0), opacity=opacity)


def _seen(frame: Frame) -> Array:
    seen = None if frame.opacity is None else frame.opacity > 0
    for paint in frame.paints:
        if paint.hides:
            seen = ~paint.where if seen is None else seen & ~paint.where
    return frame.values if seen is None else frame.values[seen]


def _pooled(frames: Sequence[Frame]) -> Array:
    if len(frames) == 1:
        return _seen(frames[0])
    step = 1 + sum(frame.values.size for frame in frames) // _POOLED_VALUES
    return np.concatenate([_seen(frame).flat[::step] for frame in frames])


def _with_widest_window(frames: Sequence[Frame]) -> Frame:
    """MR and PET give each slice its own window. The one that spans them all clips none."""
    middle = frames[len(frames) // 2]
    if len(pairs := {frame.window for frame in frames if frame.window}) < 2:
        return replace(middle, window=next(iter(pairs), None))
    black = min(centre - width / 2 for centre, width in pairs)
    white = max(centre + width / 2 for centre, width in pairs)
    return replace(middle, window=((black + white) / 2, white - black), voi_lut=None)


def _drawn(frame: Frame, curves: list[Curve], applied: object) -> Image.Image:
    values = frame.values
    height, width = values.shape[:2]
    image = Image.new("RGB", (width, height))
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        rows = slice(top, top + step)
        channels = [curve(values[rows]) for curve in curves]
        levels = channels[0] if len(channels) == 1 else np.dstack(channels)
        image.paste(_finished(levels, frame, rows), (0, top))
    size = checked_size(width, height, frame.pixel_aspect)
    image = image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
    image = frame.turn(image)
    image.info = {"window": applied, "frame": frame.index}
    if frame.overlays_drawn is not None:
        image.info["overlays"] = frame.overlays_drawn
    return image


def _finished(levels: Array, frame: Frame, rows: slice) -> Image.Image:
    if frame.inverted:
        levels = 255 - levels
    if (opacity := frame.opacity) is not None:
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
    if windows.named and not (holds_air(seen) if frame.hounsfield is None else frame.hounsfield):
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


def _default_curve(frame: Frame, seen: Array) -> tuple[Curve, object]:
    if seen.dtype == np.uint8 and not (frame.voi_lut or frame.window):
        return np.asarray, None
    low, high = picture_range(seen)
    is_ct = is_ct_of_body(seen, frame.hounsfield)
    if frame.window and frame.window_is_hint and not _was_chosen(frame.window, seen, is_ct):
        frame = replace(frame, window=None)
    for curve, record in _files_curves(frame):
        if low == high or np.ptp(curve(np.linspace(low, high, 256))) >= frame.least_levels:
            return curve, record
    if seen.dtype == np.uint8:
        return np.asarray, None
    if is_ct:
        return ct_curve, "ct"
    width = high - low + 1  # The linear window that runs from `low` to `high`.
    return range_curve(low, high - low or 1), (low + width / 2, width)


def _was_chosen(window: Pair, seen: Array, is_ct: bool) -> bool:
    """Not if it whitens most of what it shows, or merely spans a CT from its air to its bone."""
    black, white = window[0] - window[1] / 2, window[0] + window[1] / 2
    if is_ct and black <= max(AIR, seen.min()) and seen.max() <= white:
        return False
    return bool(2 * np.count_nonzero(seen > white) <= np.count_nonzero(seen > black))


def _files_curves(frame: Frame) -> Iterator[tuple[Curve, object]]:
    if frame.voi_lut:
        yield frame.voi_lut.__call__, "voi-lut"
    if frame.window:
        yield window_curve(frame.window, frame.window_function), frame.window
