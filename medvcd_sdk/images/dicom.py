"""What a DICOM header says about showing a frame (PS3.3 C.7.6 and C.11)."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.dicom_pixels import PixelData, decode
from medvcd_sdk.images.display import Array, Frame, Lut
from medvcd_sdk.images.limits import checked_size
from medvcd_sdk.images.windows import Pair

_GREY = ("MONOCHROME1", "MONOCHROME2")
_DECODED_AS_RGB = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")


def dicom_size(header: Dataset, frame: int | None) -> tuple[int, int]:
    """The frame's (width, height) as shown, if the header describes one that can be."""
    if header.get("PhotometricInterpretation") not in (*_GREY, *_DECODED_AS_RGB, "PALETTE COLOR"):
        raise InputError(
            "The DICOM file's Photometric Interpretation is missing or unsupported. "
            "Export it as monochrome, RGB, full-range YBR or palette colour."
        )
    aspect = _pixel_aspect(_group(header, frame, "PixelMeasuresSequence"))
    return checked_size(header.Columns, header.Rows, aspect)


def dicom_frame(pixels: PixelData, frame: int | None) -> Frame:
    """Decode one frame, and gather what the header says about showing it."""
    header = pixels.header
    dicom_size(header, frame)
    photometric = header.PhotometricInterpretation
    stored, index = decode(pixels, frame)
    aspect = _pixel_aspect(_group(header, index, "PixelMeasuresSequence"))
    if photometric not in _GREY:
        return Frame(_colours(header, stored), index, pixel_aspect=aspect)

    rescale = _group(header, index, "PixelValueTransformationSequence")
    voi = _group(header, index, "FrameVOILUTSequence")
    values = _rescaled(stored, rescale)
    if header.get("BitsStored", 8) < 8:
        values = values.astype(np.float32)  # A mask's 0 and 1 are not display levels.
    is_ct = (header.get("Modality") or "CT") == "CT" or rescale.get("RescaleType") == "HU"
    return Frame(
        values,
        index,
        opacity=_not_padding(header, stored),
        window=_window(voi),
        window_function=str(voi.get("VOILUTFunction")).upper(),
        voi_lut=_voi_lut(voi, values),
        # Radiographs state one inversion in both ways.
        inverted=photometric == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE",
        may_be_hounsfield=is_ct and values.dtype != np.uint8,
        pixel_aspect=aspect,
    )


def _group(header: Dataset, index: int | None, keyword: str) -> Dataset:
    """Where a frame's settings live: its own functional group, the shared one, or the header."""
    own = header.get("PerFrameFunctionalGroupsSequence")
    groups = list(own[index or 0 :][:1]) if own else []
    groups += header.get("SharedFunctionalGroupsSequence") or []
    return next((group.get(keyword)[0] for group in groups if group.get(keyword)), header)


def _numbers(dataset: Dataset, keyword: str) -> list[float]:
    """An element's values; none if it is absent or empty."""
    value = dataset.get(keyword)
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    with suppress(ValueError):
        numbers = [float(item) for item in items if item not in (None, "")]
        # Floating-point pixels may be padded with NaN or infinity.
        if "Float" in keyword or all(map(math.isfinite, numbers)):
            return numbers
    raise InputError(f"The DICOM file's {keyword} is not a number. Export the file again.")


def _rescaled(stored: Array, rescale: Dataset) -> Array:
    if tables := rescale.get("ModalityLUTSequence"):
        return _lut(tables[0], "LUT", stored)(stored)
    slope = next(iter(_numbers(rescale, "RescaleSlope")), 1) or 1
    intercept = next(iter(_numbers(rescale, "RescaleIntercept")), 0)
    if (slope, intercept) == (1, 0):
        return stored
    values: Array = np.multiply(stored, slope, dtype=np.float64)
    values += intercept
    return values


def _window(voi: Dataset) -> Pair | None:
    pairs = zip(_numbers(voi, "WindowCenter"), _numbers(voi, "WindowWidth"), strict=False)
    return next((pair for pair in pairs if pair[1] > 0), None)


def _lut(item: Dataset, name: str, values: Array) -> Lut:
    # Not pydicom's look-ups, whose index wraps around in a long table of 8-bit entries.
    count, first, _ = item[f"{name}Descriptor"].value
    if first >= 2**15 and first > values.max():
        first -= 2**16  # A negative number that was written as unsigned.
    entries: Any = item[f"{name}Data"].value
    if isinstance(entries, bytes):
        word = ">u2" if item.original_encoding[1] is False else "<u2"
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * (count or 2**16) else word)
    return Lut(first, np.array(entries, np.float64, ndmin=1))


def _voi_lut(voi: Dataset, values: Array) -> Lut | None:
    if not (tables := voi.get("VOILUTSequence")):
        return None
    first, entries = _lut(tables[0], "LUT", values)
    # Files declare 16 bits for 12-bit entries, and the reverse; then the entries decide.
    declared, used = tables[0].LUTDescriptor[2], int(entries.max()).bit_length()
    depth = declared if declared - used in (0, 1) else max(8, used)
    return Lut(first, entries / (2**depth - 1))


def _not_padding(header: Dataset, stored: Array) -> Array | None:
    kind = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    if not (ends := _numbers(header, f"{kind}PixelPaddingValue")):
        return None
    padding = np.array(ends + _numbers(header, f"{kind}PixelPaddingRangeLimit"))
    if stored.dtype.kind == "i":
        padding[padding >= 2**15] -= 2**16  # A negative number that was written as unsigned.
    low, high = padding.min(), padding.max()
    if stored.min() < low and high < stored.max():
        return None  # Such a value is tissue too, as water is in a CT that is padded with 0.
    is_padding: Array = (low <= stored) & (stored <= high)
    return ~is_padding


def _pixel_aspect(measures: Dataset) -> float:
    for keyword in _SPACINGS:
        match _numbers(measures, keyword):
            case [height, width] if height > 0 and width > 0:
                return height / width
    return 1.0


def _colours(header: Dataset, stored: Array) -> Array:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _palette(header)[stored]
    return (stored >> max(0, header.BitsStored - 8)).astype(np.uint8)


def _palette(header: Dataset) -> Array:
    values = np.arange(2**header.BitsStored)
    if "RedPaletteColorLookupTableData" in header:
        names = (f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
        table = np.stack([_lut(header, name, values)(values) for name in names], axis=1)
    else:
        table = apply_color_lut(values, header)[:, :3]  # Expands a segmented table.
    # Some files keep 8-bit colours in 16-bit entries.
    return (table // 256 if table.max() > 255 else table).astype(np.uint8)
