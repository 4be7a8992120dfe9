"""Tell an image that shows nothing from one that is only dark."""

import numpy as np
from PIL import Image

_UNSEEN_LEVELS = 4  # Of 255. An image of 12 bits that was cut to its top 4 still differs by more.
_STRAY_SHARE = 1e-4
_NOISE_LEVELS = 48  # Faint noise has few levels, even after it is stretched from black to white.
_ENOUGH_PIXELS = 1024  # To tell noise from a pattern.
_SAMPLED_ROWS = 512


def is_blank(image: Image.Image) -> bool:
    """Whether a result of `read_image` shows nothing, so that no answer about it has evidence.

    That is one flat colour, with or without a few hot pixels or faint noise. A dark scan is not
    blank, and neither is strong noise.
    """
    histograms = np.reshape(image.histogram(), (-1, 256))
    size = image.width * image.height
    medians = (histograms.cumsum(axis=1) < size / 2).sum(axis=1, keepdims=True)
    stands_out = abs(np.arange(256) - medians) > _UNSEEN_LEVELS
    if (histograms * stands_out).sum(axis=1).max() <= _STRAY_SHARE * size:
        return True
    few_levels = np.count_nonzero(histograms, axis=1).max() <= _NOISE_LEVELS
    return bool(few_levels and size >= _ENOUGH_PIXELS and all(map(_is_noise, image.split())))


def _is_noise(channel: Image.Image) -> bool:
    """Whether a pixel says nothing about its neighbours, as it does in any picture."""
    levels = np.asarray(channel)
    step = -(-len(levels) // _SAMPLED_ROWS)
    mean = np.float32(levels.mean())
    rows, below = levels[:-1:step] - mean, levels[1::step] - mean
    if not rows.size:
        return False
    products = (rows * below).sum(), (rows[:, 1:] * rows[:, :-1]).sum()
    by_chance = 0.02 + 4 / rows.size**0.5
    return bool(max(map(abs, products)) <= by_chance * (rows * rows).sum())
