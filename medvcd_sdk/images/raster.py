"""PNG, JPEG, TIFF and the other everyday formats to frames."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, cast

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin, UnidentifiedImageError

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.arrays import array_frame
from medvcd_sdk.images.display import Frame
from medvcd_sdk.images.levels import Array
from medvcd_sdk.images.limits import DAMAGED, TOO_LARGE, checked_size, choose_frame

# Not all that Pillow opens: EPS, for one, would run Ghostscript on the file.
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")

_Tag = ExifTags.Base
_lazy_images = threading.Lock()  # Threads that share an opened image share its file position.


class _NoReadPastEnd:
    """Catches truncation where some library has told Pillow, process-wide, to overlook it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int = -1) -> bytes:
        if not (data := self._stream.read(size)) and size > 0:
            raise InputError(DAMAGED)
        return data


@contextmanager
def open_raster(stream: BinaryIO) -> Iterator[Image.Image]:
    """A file in one of `FORMATS`, with only its header read."""
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        stream = cast(BinaryIO, _NoReadPastEnd(stream))
    try:
        with Image.open(stream, formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InputError(
            "The file is not a known kind of image, or its header is truncated or damaged. "
            f"The formats are DICOM, {', '.join(FORMATS)}; unpack an archive first."
        ) from None


def raster_frame(stream: BinaryIO, frame: int | None) -> Frame:
    """Decode one frame of a file in one of `FORMATS`."""
    with open_raster(stream) as image:
        return _chosen_frame(image, frame, stream)


def pil_frame(image: Image.Image, frame: int | None) -> Frame:
    """One frame of the caller's image, which is left at the frame that it was on."""
    if not isinstance(image, ImageFile.ImageFile):
        return _chosen_frame(image, frame)
    with _lazy_images:
        position = image.tell()
        if frame is None and position and _frame_count(image) > 1:
            frame = position  # The caller chose it, with seek().
        if image.tile and (image.fp is None or image.fp.closed):
            raise InputError("The image's file was closed before it was read. Pass its path.")
        if image.tile and image.format in FORMATS:
            return raster_frame(cast(BinaryIO, image.fp), frame)
        try:
            return _chosen_frame(image, frame)
        finally:
            image.seek(position)


def _frame_count(image: Image.Image) -> int:
    # A camera's JPEG (MPO) appends previews and depth maps, which no viewer offers as frames.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def _chosen_frame(image: Image.Image, frame: int | None, stream: BinaryIO | None = None) -> Frame:
    checked_size(*image.size)
    count = _frame_count(image)
    index = choose_frame(frame, count)
    if count > 1:
        image.seek(index)
        checked_size(*image.size)
    if stream and _pillow_misreads(image):
        pixels = _pixels_by_imagecodecs(image, stream)
    else:
        pixels = _pixels(image)
    # Read after decoding: Pillow turns a TIFF as it loads it, and then drops the tag.
    pixels = _upright(pixels, image.getexif().get(_Tag.Orientation))
    # Pillow undoes TIFF's white-is-zero for 8 bits or fewer only.
    tags = getattr(image, "tag_v2", {})
    inverted = tags.get(_Tag.PhotometricInterpretation) == 0 and pixels.itemsize > 1
    return replace(array_frame(pixels, None), index=index if count > 1 else None, inverted=inverted)


def _pixels(image: Image.Image) -> Array:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if "transparency" in image.info:
            return np.dstack([values, values != image.info["transparency"]])
        return values
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _pillow_misreads(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    if image.format == "JPEG2000":  # Pillow does not tell its depth.
        return image.mode != "CMYK"
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _pillow_misreads_tiff(image)
    is_colour_png = image.format == "PNG" and image.mode in ("RGB", "RGBA")
    return is_colour_png and ";16" in str(cast(ImageFile.ImageFile, image).tile[0].args)


def _pillow_misreads_tiff(image: TiffImagePlugin.TiffImageFile) -> bool:
    tags = image.tag_v2
    if image.mode in ("RGB", "RGBA"):
        return 16 in tags.get(_Tag.BitsPerSample, ())
    is_signed = 2 in tags.get(_Tag.SampleFormat, ())
    # It also takes "L" for unsigned and "I" for signed, and swaps what libtiff has swapped already.
    swapped_twice = tags.prefix == b"MM" and image.use_load_libtiff
    wrong = {"L": is_signed, "I": not is_signed or swapped_twice, "F": swapped_twice}
    return wrong.get(image.mode, False)


def _pixels_by_imagecodecs(image: Image.Image, stream: BinaryIO) -> Array:
    stream.seek(0)
    if image.format == "JPEG2000":
        return np.asarray(imagecodecs.jpeg2k_decode(stream.read()))
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return np.asarray(imagecodecs.png_decode(stream.read()))
    pixels = np.asarray(imagecodecs.tiff_decode(stream.read(), index=image.tell()))
    if pixels.ndim == 2:
        return pixels
    if image.tag_v2.get(_Tag.PlanarConfiguration) == 2:
        pixels = np.moveaxis(pixels, 0, -1)
    return pixels[..., : len(image.mode)]


def _upright(pixels: Array, orientation: object) -> Array:
    """EXIF's eight orientations, on an array because Pillow has no 16-bit colour mode."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
