"""NumPy arrays to frames."""

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.display import Array, Frame
from medvcd_sdk.images.limits import check_size, choose_frame


def array_frame(array: Array, frame: int | None) -> Frame:
    if array.dtype.kind not in "buif":
        raise InputError(f"An image array holds real numbers, not {array.dtype.name}.")
    is_stack = array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4)
    if is_stack and array.ndim == 3 and len(array) in (3, 4) and frame is None:
        raise InputError(
            f"An array of shape {array.shape} may hold channels or frames. Put channels last, "
            "with numpy.moveaxis(array, 0, -1), or choose a frame with frame=N."
        )
    count = len(array) if is_stack else 1
    index = choose_frame(frame, count)
    pixels = np.asarray(array[index] if is_stack and count else array)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and 1 <= pixels.shape[2] <= 4):
        raise InputError(
            f"An array of shape {array.shape} is not an image. Pass (height, width) or "
            "(height, width, channels), with 1 to 4 channels."
        )
    check_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))

    opacity = None
    if pixels.ndim == 3:
        if pixels.shape[2] in (2, 4):
            opacity = _opacity(pixels[..., -1])
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    is_signed = pixels.dtype.kind != "u"  # Air is -1000 Hounsfield units.
    return Frame(pixels, index if count > 1 else None, opacity, may_be_hounsfield=is_signed)


def _opacity(alpha: Array) -> Array:
    """Opaque is 255 in 8 bits; other types take the first of 1, 255 and 65535 that fits."""
    peak = max(float(alpha.max()), 255 if alpha.dtype == np.uint8 else 0)
    opaque = next((scale for scale in (1, 255, 65535) if peak <= scale), peak)
    return np.asarray(alpha.clip(0) / opaque, np.float32)
