"""Which pixels each visual token stands for."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Tile:
    """One picture that the vision tower reads, cut into an even grid of visual tokens."""

    pixels: Tensor
    """As the processor normalised them: (3, height, width)."""
    tokens: Tensor
    """Each cell's index among the prompt's visual tokens, or -1 if it has none: (rows, columns)."""
