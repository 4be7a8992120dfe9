"""Files, DICOM and arrays to the pixels that a model sees. Nothing here imports torch."""

from medvcd_sdk.images.reader import BlankImageWarning, ImageSource, read_image
from medvcd_sdk.images.windows import CT_WINDOWS, WindowSpec, parse_window

__all__ = [
    "CT_WINDOWS",
    "BlankImageWarning",
    "ImageSource",
    "WindowSpec",
    "parse_window",
    "read_image",
]
