"""The ways to ask for a window."""

import math
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from medvcd_sdk.errors import InputError, OptionError

Pair: TypeAlias = tuple[float, float]
WindowSpec: TypeAlias = str | Sequence[float] | Sequence[str | Sequence[float]]

CT_WINDOWS: dict[str, Pair] = {
    "lung": (-600.0, 1500.0),
    "soft-tissue": (40.0, 400.0),
    "bone": (400.0, 1800.0),
    "brain": (40.0, 80.0),
}
_NAMES = {name.replace("-", ""): name for name in CT_WINDOWS}
_FORMS = (
    f"Give a name ({', '.join(CT_WINDOWS)}), a centre and a width (40,400), "
    "or three of these for the red, green and blue channels."
)


class WindowError(InputError, OptionError):
    """A window that is well formed but cannot apply to this image, such as "lung" on an MR."""


class Windows(NamedTuple):
    """One or three (centre, width) pairs; `named` ones make sense only in Hounsfield units."""

    pairs: tuple[Pair, ...]
    named: bool

    @property
    def record(self) -> Pair | tuple[Pair, ...]:
        """As a result's `info` reports them."""
        return self.pairs[0] if len(self.pairs) == 1 else self.pairs


def parse_window(text: str) -> WindowSpec:
    """Turn "lung", "40,400" or "lung,40,400,bone" into the `window` of `read_image`."""
    words = (word.strip(" \t\r\n()[]") for word in text.replace("−", "-").split(","))
    channels: list[str | Pair] = []
    for word in words:
        if name := _NAMES.get(re.sub(r"[\s_-]", "", word).lower()):
            channels.append(name)
            continue
        try:
            centre, width = float(word), float(next(words, ""))
        except ValueError:
            raise OptionError(f"{reprlib.repr(text)} is not a window. {_FORMS}") from None
        channels.append(_checked_pair(centre, width))
    _check_count(channels)
    return channels[0] if len(channels) == 1 else tuple(channels)


def resolve_window(spec: Any) -> Windows:
    """Check any form of `WindowSpec`, and look up its names."""
    if isinstance(spec, str):
        spec = parse_window(spec)
    if isinstance(spec, np.ndarray):
        spec = spec.tolist()
    is_list = isinstance(spec, list | tuple) and not any(isinstance(item, Real) for item in spec)
    channels = [parse_window(c) if isinstance(c, str) else c for c in (spec if is_list else [spec])]
    _check_count(channels)
    return Windows(tuple(map(_pair, channels)), any(isinstance(c, str) for c in channels))


def _pair(channel: Any) -> Pair:
    match channel:
        case str():
            return CT_WINDOWS[channel]
        case (Real() as centre, Real() as width):
            with suppress(OverflowError):
                return _checked_pair(float(centre), float(width))
    raise OptionError(f"{reprlib.repr(channel)} is not a window. {_FORMS}")


def _checked_pair(centre: float, width: float) -> Pair:
    if not (math.isfinite(centre) and 0 < width < math.inf):
        raise OptionError(
            f"The window ({centre:g}, {width:g}) needs a finite centre, then a positive width."
        )
    return centre, width


def _check_count(channels: Sequence[object]) -> None:
    if len(channels) not in (1, 3):
        raise OptionError(f"{len(channels)} windows were given. {_FORMS}")
