"""Files, DICOM and arrays to the pixels that a model sees. Nothing here imports torch."""

from medvcd_sdk.images.blank import is_blank
from medvcd_sdk.images.reader import ImageSource, check_images, image_size, read_image
from medvcd_sdk.images.storage import open_image
from medvcd_sdk.images.windows import CT_WINDOWS, WindowError, WindowSpec, parse_window

__all__ = [
    "CT_WINDOWS",
    "ImageSource",
    "WindowError",
    "WindowSpec",
    "check_images",
    "image_size",
    "is_blank",
    "open_image",
    "parse_window",
    "read_image",
]
