"""NumPy arrays to frames."""

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.display import Frame
from medvcd_sdk.images.levels import Array
from medvcd_sdk.images.limits import checked_size, choose_frame


def array_size(array: Array, frame: int | None) -> tuple[int, int]:
    """The (width, height) of an array's frames, if it holds an image."""
    if array.dtype.kind not in "buif":
        raise InputError(f"An image array holds real numbers, not {array.dtype.name}.")
    if _is_stack(array) and array.ndim == 3 and len(array) in (3, 4) and frame is None:
        raise InputError(
            f"An array of shape {array.shape} may hold channels or frames. Put channels last, "
            "with numpy.moveaxis(array, 0, -1), or choose a frame with frame=N."
        )
    shape = array.shape[1:] if _is_stack(array) else array.shape
    if not (len(shape) == 2 or (len(shape) == 3 and 1 <= shape[2] <= 4)):
        raise InputError(
            f"An array of shape {array.shape} is not an image. Pass (height, width) or "
            "(height, width, channels), with 1 to 4 channels."
        )
    return checked_size(shape[1], shape[0] if array.size else 0)


def array_frame(array: Array, frame: int | None) -> Frame:
    """One frame of an array, with its alpha channel set apart."""
    array_size(array, frame)
    count = len(array) if _is_stack(array) else 1
    index = choose_frame(frame, count)
    pixels = np.asarray(array[index] if _is_stack(array) else array)
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))

    opacity = None
    if pixels.ndim == 3:
        if pixels.shape[2] in (2, 4):
            opacity = _opacity(pixels[..., -1])
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Frame(pixels, index if count > 1 else None, opacity)


def _is_stack(array: Array) -> bool:
    return array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4)


def _opacity(alpha: Array) -> Array:
    """Opaque is 255 in 8 bits; other types take the first of 1, 255 and 65535 that fits."""
    peak = max(float(alpha.max()), 255 if alpha.dtype == np.uint8 else 0)
    opaque = next((scale for scale in (1, 255, 65535) if peak <= scale), peak)
    return np.asarray(np.divide(alpha.clip(0), opaque, dtype=np.float32))
