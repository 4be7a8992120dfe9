"""The pixels that a model saw, as pictures again.

Prompters normalise and tile in their own ways, so both are measured: test cards of the image's size
go through the same prompter.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter, Inputs
from medvcd_sdk.plugin.geometry import Tile

# Neither is zero once normalised, which is how padding looks.
_DARK, _LIGHT = 32, 224
_NO_CELLS = torch.empty(0, 0, dtype=torch.long)
_SEAM = 6
"""Neighbouring tiles meet within this many grey levels of the ramp."""


@dataclass(frozen=True, repr=False)
class View:
    """One picture that the model saw, or a set of tiles joined as they were cut."""

    image: Image.Image
    tiles: tuple[int, int] = (1, 1)
    """Rows and columns."""
    tokens: NDArray[np.int64] | None = None
    """An even grid over `image`: each cell's index among the visual tokens, or -1 for none."""
    source: int = 0
    """Which of the question's images it shows."""


def views_of_all(
    adapter: Adapter,
    images: Sequence[Image.Image],
    encode: Callable[..., Inputs],
) -> tuple[list[View], str | None]:
    """The views of each image in turn, with the tokens numbered as in `encode(*images)`."""
    counts = [int(adapter.visual_tokens(encode(image)).sum()) for image in images]
    if sum(counts) != adapter.visual_tokens(encode(*images)).sum():
        return [], "Its processor cuts several images up in another way than one."
    views, no_map = [], None
    for source, image in enumerate(images):
        own, no_map = views_of(adapter, image, encode)
        if not own:
            return [], no_map
        before = sum(counts[:source])
        for view in own:
            grid = view.tokens
            tokens = None if grid is None else np.where(grid < 0, grid, grid + before)
            views.append(replace(view, tokens=tokens, source=source))
    return views, no_map


def views_of(
    adapter: Adapter, image: Image.Image, encode: Callable[[Image.Image], Inputs]
) -> tuple[list[View], str | None]:
    """What `encode` makes of `image`, and the reason if no map can be drawn over it."""
    tiles, no_map = _tiles(adapter, encode(image))
    flat = (Image.new("RGB", image.size, (level,) * 3) for level in (_LIGHT, _DARK))
    light, dark, ramps = (_tiles(adapter, encode(card))[0] for card in (*flat, _ramps(image.size)))
    cuts = {tuple(tile.pixels.shape for tile in cut) for cut in (tiles, light, dark, ramps)}
    if not tiles or len(cuts) > 1:
        return [], no_map or "Its processor cuts each image up in a different way."
    # Padding may be the same on both cards, and is never further apart than their own pixels.
    bright, dim = (torch.cat([t.pixels.flatten(1) for t in card], 1) for card in (light, dark))
    place = (bright - dim).sum(0).argmax()
    gain = (_LIGHT - _DARK) / (bright - dim)[:, place, None, None]

    def levels(tile: Tile) -> Tensor:
        return (tile.pixels - dim[:, place, None, None]) * gain + _DARK

    boxes = [_box(levels(ramp)) for ramp in ramps]
    views = []
    for rows in _mosaics(boxes):
        pixels = _join([[levels(tiles[index]) for index in row] for row in rows])
        picture = Image.fromarray(pixels.round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
        tokens = _join([[tiles[index].tokens for index in row] for row in rows]).numpy()
        views.append(View(picture, (len(rows), len(rows[0])), None if no_map else tokens))
    return views, no_map


def _tiles(adapter: Adapter, inputs: Inputs) -> tuple[list[Tile], str | None]:
    try:
        return adapter.geometry(inputs), None
    except UnsupportedError as error:
        pictures = []
        with suppress(UnsupportedError):
            pictures = [p for p in adapter.pixels(inputs) if p.ndim == 3 and len(p) == 3]
        return [Tile(pixels, _NO_CELLS) for pixels in pictures], str(error)


def _ramps(size: tuple[int, int]) -> Image.Image:
    """Red counts across and green down. Blue is full, as it is in no padding."""
    down = Image.linear_gradient("L")
    across = down.transpose(Image.Transpose.TRANSPOSE)
    card = Image.merge("RGB", [across, down, Image.new("L", down.size, 255)])
    return card.resize(size, Image.Resampling.BILINEAR)


def _box(ramp: Tensor) -> Tensor:
    """The part of the image that a tile shows: (left, top, right, bottom), or NaN for none."""
    inside = ramp[:2, ramp[2] > 253]
    return torch.cat(inside.aminmax(dim=1)) if inside.numel() else torch.full((4,), torch.nan)


def _mosaics(boxes: Sequence[Tensor]) -> list[list[list[int]]]:
    """Each run of tiles that fit together, as rows of indices. An overview fits with none."""

    def adjoins(first: int, second: int, axis: int) -> bool:
        moved = boxes[first].clone()
        moved[axis], moved[axis + 2] = boxes[first][axis + 2], boxes[second][axis + 2]
        return bool((moved - boxes[second]).abs().max() < _SEAM)

    rows: list[list[int]] = []
    for index in range(len(boxes)):
        if rows and adjoins(index - 1, index, 0):
            rows[-1].append(index)
        else:
            rows.append([index])
    mosaics: list[list[list[int]]] = []
    for above, row in zip([[], *rows], rows, strict=False):
        if len(above) == len(row) and adjoins(above[0], row[0], 1):
            mosaics[-1].append(row)
        else:
            mosaics.append([row])
    return mosaics


def _join(rows: Sequence[list[Tensor]]) -> Tensor:
    return torch.cat([torch.cat(row, -1) for row in rows], -2)
