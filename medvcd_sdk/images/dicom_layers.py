"""What a viewer lays over a DICOM frame: shutters (PS3.3 C.7.6.11, C.7.6.15), overlays (C.9)."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.dicom_pixels import PixelData, decode
from medvcd_sdk.images.dicom_tags import bit_plane, group, items, numbers
from medvcd_sdk.images.display import Paint
from medvcd_sdk.images.levels import Array
from medvcd_sdk.images.limits import MAX_PIXELS

_SHUTTER_KEYWORDS = {
    "RECTANGULAR": (
        "ShutterUpperHorizontalEdge",
        "ShutterLeftVerticalEdge",
        "ShutterLowerHorizontalEdge",
        "ShutterRightVerticalEdge",
    ),
    "CIRCULAR": ("CenterOfCircularShutter", "RadiusOfCircularShutter"),
    "POLYGONAL": ("VerticesOfThePolygonalShutter",),
    "BITMAP": ("ShutterOverlayGroup",),
}
_BAD_SHUTTER = (
    "The DICOM file's display shutter is incomplete, or hides the whole image. Export the file "
    "again or, to see every pixel, pass a Dataset without its ShutterShape."
)
_BAD_OVERLAY = (
    "An overlay of the DICOM file is incomplete. Export the file again, or leave its overlays out "
    "with read_image(image, overlays=False)."
)
# The elements of an overlay's group.
_ROWS, _COLUMNS, _FRAMES, _TYPE, _ORIGIN, _FIRST_FRAME = 0x10, 0x11, 0x15, 0x40, 0x50, 0x51
_BITS, _BIT_POSITION, _DATA = 0x100, 0x102, 0x3000
_CLEAN_GRAPHICS = "113103"  # The de-identification option that covers overlays, in PS3.16.


def shutter(pixels: PixelData, index: int, aspect: float) -> list[Paint]:
    """The paint over all that the frame's shutters hide, if it has any."""
    header = pixels.header
    settings = group(header, index, "FrameDisplayShutterSequence")
    hidden = None
    for shape in items(settings.get("ShutterShape")):
        keywords = _SHUTTER_KEYWORDS.get(shape.strip().upper(), ())
        values = [number for keyword in keywords for number in numbers(settings, keyword)]
        if any(values):  # Else it is a placeholder.
            outside = _outside(shape.strip().upper(), values, pixels, index, aspect)
            hidden = outside if hidden is None else hidden | outside
    if hidden is None:
        return []
    if hidden.all():
        raise InputError(_BAD_SHUTTER)
    grey = next(iter(numbers(settings, "ShutterPresentationValue")), 0)
    return [Paint(hidden, round(grey / 257))]


def overlays(pixels: PixelData, index: int, wanted: bool | None) -> tuple[list[Paint], bool | None]:
    """The paint of the frame's overlays, and whether they are drawn: `None` if it has none."""
    header = pixels.header
    groups = [
        number
        for number in range(0x6000, 0x6020, 2)
        if number != header.get("ShutterOverlayGroup") and _plane(header, number, index) is not None
    ]
    if not groups:
        return [], None
    if wanted is False or (wanted is None and _may_undo_anonymity(header)):
        return [], False
    marked = np.zeros((header.Rows, header.Columns), bool)
    for number in groups:
        bits = _overlay_bits(pixels, number, index)
        # A filled region of interest would hide the very thing that it points at.
        marked |= _outline(bits) if _element(header, number, _TYPE) == "R" else bits
    return [Paint(marked, 255, hides=False)], True


def _outside(
    shape: str, values: list[float], pixels: PixelData, index: int, aspect: float
) -> Array:
    """DICOM gives the row before the column, and counts both from 1."""
    height, width = pixels.header.Rows, pixels.header.Columns
    rows, columns = np.arange(1, height + 1)[:, None], np.arange(1, width + 1)
    match shape, values:
        case "RECTANGULAR", [top, left, bottom, right]:
            return np.asarray((rows < top) | (rows > bottom) | (columns < left) | (columns > right))
        case "CIRCULAR", [row, column, radius]:
            # The radius counts columns, and the shape is round once the pixels are square.
            return np.asarray((columns - column) ** 2 > radius**2 - ((rows - row) * aspect) ** 2)
        case "POLYGONAL", _ if len(values) >= 6 and len(values) % 2 == 0:
            mask = Image.new("1", (width, height), 1)
            corners = [(x - 1, y - 1) for y, x in zip(values[::2], values[1::2], strict=True)]
            ImageDraw.Draw(mask).polygon(corners, fill=0)
            return np.asarray(mask)
        case "BITMAP", [number] if _plane(pixels.header, int(number), index) is not None:
            return _overlay_bits(pixels, int(number), index)
    raise InputError(_BAD_SHUTTER)


def _may_undo_anonymity(header: Dataset) -> bool:
    """Overlays can spell out a name, and tools that clean tags and pixels often miss them."""
    methods = header.get("DeidentificationMethodCodeSequence") or []
    is_anonymous = header.get("PatientIdentityRemoved") == "YES" or bool(
        methods or header.get("DeidentificationMethod")
    )
    return is_anonymous and all(each.get("CodeValue") != _CLEAN_GRAPHICS for each in methods)


def _element(header: Dataset, number: int, element: int) -> Any:
    return header[number, element].value if (number, element) in header else None


def _plane(header: Dataset, number: int, index: int) -> int | None:
    """Which of an overlay's planes belongs to the frame, if any."""
    is_embedded = (_element(header, number, _BITS) or 1) > 1 and (
        _element(header, number, _BIT_POSITION) or 0
    ) >= header.get("BitsStored", header.BitsAllocated)
    if not (is_embedded or _element(header, number, _DATA)):
        return None
    count, first = (_element(header, number, each) for each in (_FRAMES, _FIRST_FRAME))
    if not (count or first):
        return 0  # It serves every frame.
    plane = index + 1 - (first or 1)
    return plane if 0 <= plane < (count or 1) else None


def _overlay_bits(pixels: PixelData, number: int, index: int) -> Array:
    """An overlay's plane, placed on the frame."""
    header = pixels.header
    if not (data := _element(header, number, _DATA)):
        # Older files keep it in a spare bit of each pixel.
        stored, _ = decode(pixels, index, correct_unused_bits=False)
        return np.asarray(stored >> _element(header, number, _BIT_POSITION) & 1, bool)
    rows, columns = (_element(header, number, each) or 0 for each in (_ROWS, _COLUMNS))
    first = (_plane(header, number, index) or 0) * rows * columns
    origin = items(_element(header, number, _ORIGIN)) or [1, 1]
    if not 0 < rows * columns <= min(MAX_PIXELS, 8 * len(data) - first) or len(origin) != 2:
        raise InputError(_BAD_OVERLAY)
    packed = np.frombuffer(data, np.uint8)
    if header.original_encoding[1] is False and header[number, _DATA].VR == "OW":
        packed = packed.view(np.uint16).byteswap().view(np.uint8)
    placed = Image.new("L", (header.Columns, header.Rows))
    plane = Image.fromarray(bit_plane(packed, first, (rows, columns)))
    placed.paste(plane, (origin[1] - 1, origin[0] - 1))
    return np.asarray(placed) > 0


def _outline(region: Array) -> Array:
    padded = np.pad(region, 1)
    inner = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return np.asarray(region & ~inner)
