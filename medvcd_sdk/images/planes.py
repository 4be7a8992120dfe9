"""How a radiologist views a slice, from its directions in the patient.

Directions are DICOM's: x runs to the patient's left, y to the back and z to the head.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from medvcd_sdk.images.levels import Array

Plane: TypeAlias = Literal["axial", "coronal", "sagittal"]

# The screen's right, the screen's bottom, and the way from the first slice to the last.
_SCREENS: dict[Plane, Array] = {
    "axial": np.array([[1, 0, 0], [0, 1, 0], [0, 0, -1]]),
    "coronal": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "sagittal": np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]]),
}
ORDERS: dict[Plane, str] = {
    "axial": "head to feet",
    "coronal": "front to back",
    "sagittal": "right to left",
}


class Reorientation(NamedTuple):
    """The transposition and the flips that take a stored slice to the screen. None resamples."""

    transposed: bool = False
    mirrored: bool = False
    upside_down: bool = False

    def __call__(self, image: Image.Image) -> Image.Image:
        ways = Image.Transpose
        steps = ways.TRANSPOSE, ways.FLIP_LEFT_RIGHT, ways.FLIP_TOP_BOTTOM
        for needed, step in zip(self, steps, strict=True):
            image = image.transpose(step) if needed else image
        return image

    def size(self, stored: tuple[int, int]) -> tuple[int, int]:
        """The (width, height) that a slice of the `stored` size has once it is turned."""
        return stored[::-1] if self.transposed else stored


def view(across: ArrayLike, down: ArrayLike) -> tuple[Plane, Reorientation, Array]:
    """The nearest plane to slices whose rows run `across` and whose columns run `down`.

    Also returns their turn, and the unit normal along which they are put in order.
    """
    stored = np.array([across, down], np.float64)
    stored /= np.linalg.norm(stored, axis=1, keepdims=True)
    normal = np.cross(stored[0], stored[1])
    plane = max(_SCREENS, key=lambda name: round(abs(float(normal @ _SCREENS[name][2])), 4))
    fit = _SCREENS[plane][:2] @ stored.T
    transposed = abs(fit[0, 1]) + abs(fit[1, 0]) > abs(fit[0, 0]) + abs(fit[1, 1])
    right, bottom = np.diag(fit[:, ::-1] if transposed else fit)
    turn = Reorientation(bool(transposed), bool(right < 0), bool(bottom < 0))
    return plane, turn, normal * np.sign(normal @ _SCREENS[plane][2])
