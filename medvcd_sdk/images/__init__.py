"""Files, DICOM and arrays to the pixels that a model sees. Nothing here imports torch."""

from medvcd_sdk.images.blank import is_blank
from medvcd_sdk.images.reader import ImageSource, check_images, image_size, read_image
from medvcd_sdk.images.series import Series
from medvcd_sdk.images.storage import open_image
from medvcd_sdk.images.study import DEFAULT_SLICES, Shown, Study, read_study
from medvcd_sdk.images.study_sources import choose_series, is_study, list_series
from medvcd_sdk.images.windows import CT_WINDOWS, WindowError, WindowSpec, parse_window

__all__ = [
    "CT_WINDOWS",
    "DEFAULT_SLICES",
    "ImageSource",
    "Series",
    "Shown",
    "Study",
    "WindowError",
    "WindowSpec",
    "check_images",
    "choose_series",
    "image_size",
    "is_blank",
    "is_study",
    "list_series",
    "open_image",
    "parse_window",
    "read_image",
    "read_study",
]
