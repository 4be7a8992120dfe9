"""`read_image`: tell what a source is, and hand it to the reader for its format."""

import io
import os
import re
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError
from pydicom import Dataset

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.images.arrays import array_frame
from medvcd_sdk.images.dicom import dicom_frame
from medvcd_sdk.images.dicom_pixels import pixels_in_dataset, pixels_in_file
from medvcd_sdk.images.display import Array, Frame, render
from medvcd_sdk.images.limits import check_buffered
from medvcd_sdk.images.privacy import privately
from medvcd_sdk.images.raster import FORMATS, pil_frame, raster_frame
from medvcd_sdk.images.windows import Windows, WindowSpec, resolve_window

ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | BinaryIO | Image.Image | Array | Dataset
)

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|(https?|ftp):/|data:)", re.IGNORECASE)
# Without a preamble, DICOM opens with group 2, or with group 8 in either byte order.
_DICOM_OPENINGS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")


class BlankImageWarning(UserWarning):
    """An image is one flat colour, so no answer about it rests on evidence."""


def read_image(
    source: ImageSource, *, frame: int | None = None, window: WindowSpec | None = None
) -> Image.Image:
    """Return `source` as a viewer shows it, in 8-bit RGB.

    `frame` counts from 0, and is required where there are several. `window` is a CT window's
    name, a (centre, width) pair, or three of these as channels. The result's `info` holds the
    "window" and "frame" that were applied, and nothing else. A result is returned as it is.
    """
    if frame is not None and (type(frame) is bool or not isinstance(frame, Integral) or frame < 0):
        raise OptionError(f"frame={frame!r} is not a whole number from 0 up.")
    index = None if frame is None else int(frame)
    windows = None if window is None else resolve_window(window)
    if isinstance(source, Image.Image) and _is_result(source, index, windows):
        return source
    image = privately(lambda: render(_decode(source, index), windows))
    if image.getcolors(maxcolors=1):
        warnings.warn("The image is blank: it is one flat colour.", BlankImageWarning, stacklevel=2)
    return image


def _is_result(image: Image.Image, frame: int | None, windows: Windows | None) -> bool:
    return (
        image.mode == "RGB"
        and image.info.keys() == {"window", "frame"}
        and frame in (None, image.info["frame"] or 0)
        and (windows is None or windows.record == image.info["window"])
    )


def _decode(source: Any, frame: int | None) -> Frame:
    match source:
        case Image.Image():
            return pil_frame(source, frame)
        case np.ndarray():
            return array_frame(source, frame)
        case Dataset():
            return dicom_frame(pixels_in_dataset(source), frame)
        case bytes() | bytearray() | memoryview():
            return _decode_stream(io.BytesIO(source), frame)
        case str() | os.PathLike():
            with _open(os.fsdecode(source)) as stream:
                return _decode_stream(stream, frame)
        case _ if hasattr(source, "read"):
            return _decode_stream(source, frame)
    raise InputError(
        f"Cannot read an image from {type(source).__name__}. Pass a path, bytes, a binary file, "
        "a PIL image, a NumPy array or a pydicom Dataset."
    )


def _open(name: str) -> BinaryIO:
    if _URL.match(name):
        raise InputError("URLs are never fetched. Pass the image's path or its bytes.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111  # Path's own raises for "~scan.dcm".
    try:
        if path.is_dir():
            raise InputError("The image path is a folder. Pass one of the files in it.")
        return path.open("rb")
    except FileNotFoundError:
        raise InputError("The image file does not exist. Check its path.") from None
    except OSError as error:
        raise InputError(f"The image file cannot be opened: {error.strerror}.") from None


def is_dicom(opening: bytes) -> bool:
    """Judged from a file's first 132 bytes."""
    return opening[128:] == b"DICM" or opening.startswith(_DICOM_OPENINGS)


def _decode_stream(stream: BinaryIO, frame: int | None) -> Frame:
    if isinstance(stream, io.TextIOBase) or getattr(stream, "closed", False):
        raise InputError("The image's file object is closed or in text mode. Open it with 'rb'.")
    if not (hasattr(stream, "seekable") and stream.seekable()):
        stream = _buffered(stream)
    stream.seek(0)
    opening = stream.read(132)
    stream.seek(0)
    if not opening:
        raise InputError("The image file is empty. Copy or export it again.")
    if is_dicom(opening):
        return dicom_frame(pixels_in_file(stream), frame)
    try:
        return raster_frame(stream, frame)
    except UnidentifiedImageError:
        raise InputError(
            "The file is not a known kind of image, or its header is truncated or damaged. "
            f"The formats are DICOM, {', '.join(FORMATS)}; unpack an archive first."
        ) from None


def _buffered(pipe: BinaryIO) -> BinaryIO:
    buffer = io.BytesIO()
    while chunk := pipe.read(2**20):
        buffer.write(chunk)
        check_buffered(buffer.tell())
    return buffer
