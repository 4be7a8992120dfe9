"""The contract for a witness: a second opinion on which findings an image shows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

Floats = NDArray[np.floating[Any]]


class Sample(NamedTuple):
    """An image as the model is shown it, in RGB."""

    image: Image
    name: str | None = None
    """The name of its file, if it came from one."""


class Witness(ABC):
    """Scores findings on images. Calibration turns its scores into probabilities.

    A witness that defines only `measure` gets a linear probe, fitted to the site's own cases.
    `source` is what follows its name in `--witness NAME:SOURCE`, and `model` is the loaded `VLM`.
    """

    name: ClassVar[str]
    """What users call it."""
    describes_images: ClassVar[bool] = False
    """Whether its measurements are image features, which can tell an unlike image."""
    needs_model: ClassVar[bool] = True
    """If not, reports can be checked with no model loaded, and `model` then has only `synonyms`."""

    def __init__(self, source: str, model: Any) -> None:
        self.source, self.model = source, model

    @abstractmethod
    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        """A row of numbers for each image, or of NaN to abstain on it: (images, any width).

        This is the costly step, whose results are kept. A row must depend on its own image alone.
        """

    def score(self, measured: Floats, findings: Sequence[str]) -> Floats:
        """From those rows, a score that rises with each finding's chance: (images, findings).

        NaN abstains.
        """
        raise NotImplementedError

    @property
    def needs_probe(self) -> bool:
        """Whether it leaves the scores to a probe."""
        return type(self).score is Witness.score
