"""Whether a JPEG frame holds RGB or YCbCr, since DICOM headers often name the wrong one."""

import io
import re

import numpy as np
from PIL import JpegImagePlugin

from medvcd_sdk.images.levels import Array

_ADOBE_YCBCR = re.compile(rb"\xff\xee\x00\x0eAdobe.{6}\x01", re.DOTALL)
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]])
_RINGING = 32  # Levels by which compression may push a colour past black or white.
_SAMPLED_ROWS = 128
_ENOUGH_PIXELS = 1024


def holds_ycbcr(jpeg: bytes, channels: Array, *, is_lossy: bool) -> bool | None:
    """Judged from the frame and its unconverted `channels`; `None` where they leave it open."""
    if _ADOBE_YCBCR.search(jpeg):
        return True
    if not is_lossy or channels.dtype != np.uint8:
        return None
    try:
        header = JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg))
    except SyntaxError:  # Pillow is stricter than libjpeg.
        return None
    if "jfif" in header.info or bytes(each[0] for each in header.layer).upper() == b"RGB":
        return None  # pydicom has acted on these.
    if JpegImagePlugin.get_sampling(header) > 0:
        return True  # Only colour differences are stored at a lower resolution.
    return _looks_like_ycbcr(channels[:: 1 + len(channels) // _SAMPLED_ROWS].astype(np.float32))


def _looks_like_ycbcr(channels: Array) -> bool | None:
    """YCbCr keeps its detail in one channel, and RGB repeats it in all three.

    Also, most RGB colours, black and white among them, are no colour at all if read as YCbCr.
    """
    if channels[..., 0].size < _ENOUGH_PIXELS:
        return None
    rgb = (channels - (0, 128, 128)) @ _YCBCR_TO_RGB
    impossible = (abs(rgb - 127.5) > 127.5 + _RINGING).any(axis=2).mean()
    detail = np.diff(channels, axis=1).reshape(-1, 3)
    energy, shared = (detail * detail).sum(axis=0), detail[:, 0] @ detail[:, 1:]
    if impossible < 0.01 and energy[1:].max() < energy[0] / 4:
        return True
    if impossible > 0.2 or shared.min() > 0.7 * energy.max():
        return False
    return None
