"""A NIfTI file as series of slices, read a plane at a time."""

import gzip
import io
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.display import USABLE_LEVELS, Frame
from medvcd_sdk.images.levels import Array
from medvcd_sdk.images.limits import (
    DAMAGED,
    MAX_NIFTI_GZ_BYTES,
    MAX_PIXELS,
    TOO_LARGE,
    check_inflation,
)
from medvcd_sdk.images.planes import Reorientation, view
from medvcd_sdk.images.series import Series
from medvcd_sdk.images.windows import Pair

Reading = Callable[[Callable[[BinaryIO], Any]], Any]
"""Opens the file, and calls its argument on the stream."""

_THICK = 1.5  # Voxels this much longer along one axis were acquired as slices across it.
_MAX_SIDE = 2**15 - 1  # NIfTI-1's own limit.
_SAME_WAY = math.cos(math.radians(45))  # Registration, or a gantry's tilt, turns an axis less.
_ROUNDING = 0.01  # In a quaternion's squared length.
_COLOUR_INTENTS = ((2003, 3), (2004, 4))  # RGB and RGBA vectors, with the fifth axis's length.
_SLAB_BYTES = 2**22


class _Layout(NamedTuple):
    shape: tuple[int, int, int, int]  # three axes in space, then volumes
    dtype: np.dtype[Any]
    offset: int
    slope: float | None
    intercept: float | None
    channels: int  # each holds a run of all the volumes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.channels * self.dtype.itemsize


def is_nifti(stream: BinaryIO) -> bool:
    """Whether the stream holds a .nii or .nii.gz file. Leaves it at its start."""
    stream.seek(0)
    opening = stream.read(2**12)
    with suppress(zlib.error):
        opening = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(opening, 348)  # gzip
    stream.seek(0)
    return opening[344:348] == b"n+1\0" or opening[4:8] == b"n+2\0"


def nifti_series(reading: Reading) -> list[Series]:
    """A series for each volume in the file, or one of frames if a single slice changes in time."""
    layout, axes, window = reading(_read_header)
    *sides, volumes = layout.shape
    spacing = np.linalg.norm(axes, axis=0)
    through = _slice_axis(sides, spacing)
    across, down = (axis for axis in range(3) if axis != through)
    plane, turn, onward = view(axes[:, across], axes[:, down])
    places = range(sides[through])[:: 1 if axes[:, through] @ onward > 0 else -1]
    aspect = float(spacing[down] / spacing[across])
    stored = sides[across], sides[down], aspect
    is_cine = len(places) == 1 < volumes

    def decode(volume: int, indices: Sequence[int], overlays: bool | None) -> list[Frame]:
        wanted = [(index, 0) if is_cine else (volume, places[index]) for index in indices]
        found = reading(partial(_read_slices, layout, through, wanted))
        return [_frame(found[each], window, aspect, turn) for each in wanted]

    if is_cine:
        return [Series("NIfTI", volumes, None, stored, partial(decode, 0), turn)]
    return [
        Series("NIfTI", len(places), plane, stored, partial(decode, volume), turn, labels)
        for volume in range(volumes)
        for labels in [(f"volume {volume + 1} of {volumes}",) * (volumes > 1)]
    ]


def _inflated(stream: BinaryIO) -> BinaryIO:
    stream.seek(0)
    is_compressed = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    return cast(BinaryIO, gzip.GzipFile("", "rb", fileobj=stream)) if is_compressed else stream


def _read_header(file: BinaryIO) -> tuple[_Layout, Array, Pair | None]:
    """Extensions, which may hold anything, are left unread."""
    import nibabel  # Slow to import, and most callers never need it.

    size = file.seek(0, io.SEEK_END)
    stream = _inflated(file)
    opening = stream.read(540)
    kind: Any = nibabel.Nifti2Header if opening[4:8] == b"n+2\0" else nibabel.Nifti1Header
    header = kind(opening[: kind.sizeof_hdr])
    x, y, z, *others = [int(side) for side in header.get_data_shape()] + [1] * 4
    offset = max(header.get_data_offset(), kind.single_vox_offset)
    channels = others[1] if (header["intent_code"], others[1]) in _COLOUR_INTENTS else 1
    shape = x, y, z, math.prod(others) // channels
    slope, intercept = header.get_slope_inter()
    layout = _Layout(shape, header.get_data_dtype(), offset, slope, intercept, channels)
    if min(shape) < 1:
        raise InputError(DAMAGED)
    if layout.dtype.kind == "c":
        raise InputError("The NIfTI volume holds complex numbers. Save their magnitude.")
    if x * y > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    if max(shape) > _MAX_SIDE or (stream is not file and layout.end > MAX_NIFTI_GZ_BYTES):
        raise InputError(
            f"The NIfTI file is past the limit of {_MAX_SIDE:,} voxels a side or volumes, or of "
            f"{MAX_NIFTI_GZ_BYTES:,} bytes once inflated. Save a part of it."
        )
    if stream is not file:
        check_inflation(layout.end, size)
    black, white = float(header["cal_min"]), float(header["cal_max"])
    window = ((black + white) / 2, white - black) if 0 < white - black < math.inf else None
    return layout, _axes(header), window


def _axes(header: Any) -> Array:
    """A column for each axis: its step in millimetres, in DICOM's directions."""
    forms = [form[:3, :3] for form in _stated_forms(header) if form is not None]
    forms = [form for form in forms if np.isfinite(form).all() and np.linalg.det(form)]
    lengths = [np.linalg.norm(form, axis=0) for form in forms]
    ways = [form / length for form, length in zip(forms, lengths, strict=True)]
    if not ways or (ways[0] * ways[-1]).sum(axis=0).min() < _SAME_WAY:
        raise InputError(
            "The NIfTI file does not tell left from right: it has no sform or qform, or one "
            "mirrors or turns the other. Convert it again, or save it with the right affine."
        )
    # The qform's steps are the voxel's sides. A tilted CT's sform is sheared, and overstates one.
    axes = ways[0] * lengths[-1]
    return np.asarray(axes * [[-1], [-1], [1]])  # NIfTI's x and y run right and forward.


def _stated_forms(header: Any) -> Iterator[Array | None]:
    yield header.get_sform(coded=True)[0]
    # Rounding can leave a half turn's quaternion longer than 1, by more than nibabel allows.
    if sum(float(header[f"quatern_{part}"]) ** 2 for part in "bcd") > 1:
        header.quaternion_threshold = _ROUNDING
    with suppress(ValueError):  # Longer still, it states no rotation.
        yield header.get_qform(coded=True)[0]


def _slice_axis(sides: list[int], spacing: Array) -> int:
    """Tools reorder a volume's axes, so the last need not be the one that it was acquired along."""
    if 1 in sides:
        return 2 - sides[::-1].index(1)
    _, middle, thickest = np.argsort(spacing)
    return int(thickest) if spacing[thickest] > _THICK * spacing[middle] else 2


def _read_slices(
    layout: _Layout, through: int, wanted: list[tuple[int, int]], file: BinaryIO
) -> dict[tuple[int, int], list[Array]]:
    """The channels of each wanted (volume, place). Reads only forward, so gzip inflates once."""
    from nibabel.arrayproxy import ArrayProxy

    stream = _inflated(file)
    spec = (*layout.shape, layout.channels), layout.dtype, layout.offset
    scale = layout.slope or 1.0, layout.intercept or 0.0
    voxels: Any = cast(Any, ArrayProxy)(stream, (*spec, *scale), mmap=False)
    x, y, z, _ = layout.shape
    step = max(1, _SLAB_BYTES // (x * y * layout.dtype.itemsize))
    found: dict[tuple[int, int], list[Array]] = defaultdict(list)
    for channel, volume in product(range(layout.channels), sorted({each for each, _ in wanted})):
        places = sorted(place for each, place in wanted if each == volume)
        if through == 2:
            slices = [voxels[:, :, place, volume, channel] for place in places]
        else:  # Each stored plane holds one line of every slice.
            slabs = (voxels[:, :, at : at + step, volume, channel] for at in range(0, z, step))
            lines = np.concatenate([slab.take(places, through) for slab in slabs], axis=-1)
            slices = list(np.moveaxis(lines, through, 0))
        for place, each in zip(places, slices, strict=True):
            found[volume, place].append(each.T)
    stream.seek(layout.end - 1)
    if not stream.read(2):  # Asking past the end makes gzip check its sum.
        raise InputError(DAMAGED)
    return found


def _frame(channels: list[Array], window: Pair | None, aspect: float, turn: Reorientation) -> Frame:
    if channels[0].dtype.names or len(channels) > 1:
        planes = channels if len(channels) > 1 else [channels[0][name] for name in "RGB"]
        return Frame(np.dstack(planes[:3]), pixel_aspect=aspect, turn=turn)
    return Frame(
        channels[0].astype(np.float32),  # Even 8-bit voxels are measurements, not grey levels.
        window=window,
        window_function="LINEAR_EXACT",
        window_is_hint=True,
        least_levels=USABLE_LEVELS,
        pixel_aspect=aspect,
        turn=turn,
    )
