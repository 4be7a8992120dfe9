"""A DICOM frame's colours: palettes and colour profiles."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut

from medvcd_sdk.images.dicom_tags import lut
from medvcd_sdk.images.display import Paint
from medvcd_sdk.images.levels import Array


def colours(header: Dataset, stored: Array) -> Array:
    """A palette or RGB frame in 8-bit sRGB."""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        rgb = _through_palette(header, stored)
    else:
        rgb = (stored >> max(0, header.BitsStored - 8)).astype(np.uint8)
    # A slide keeps its profile with its optical path.
    if profile := (header.get("OpticalPathSequence") or [header])[0].get("ICCProfile"):
        with suppress(ImageCms.PyCMSError):  # Viewers pass over a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "RGB", "RGB")
            return np.asarray(transform.apply(Image.fromarray(rgb)))
    return rgb


def supplemental_palette(header: Dataset, stored: Array) -> list[Paint]:
    """The colours that a grey frame gives to its highest values, as a functional MR does."""
    descriptor = header.get("RedPaletteColorLookupTableDescriptor")
    if not descriptor or header.get("PixelPresentation") not in ("COLOR", "MIXED"):
        return []
    return [Paint(stored >= descriptor[1], _through_palette(header, stored))]


def _through_palette(header: Dataset, stored: Array) -> Array:
    values = np.arange(2 ** min(header.BitsStored, 16))
    if "RedPaletteColorLookupTableData" in header:
        names = (f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
        table = np.stack([lut(header, name, values)(values) for name in names], axis=1)
    else:
        table = apply_color_lut(values, header)[:, :3]  # Expands a segmented table.
    # Some files keep 8-bit colours in 16-bit entries.
    return np.asarray((table // 256 if table.max() > 255 else table).astype(np.uint8)[stored])
