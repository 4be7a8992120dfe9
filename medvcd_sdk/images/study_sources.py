"""Tell a study from an image, list the series in it, and choose one."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydicom import Dataset

from medvcd_sdk.errors import InputError, OptionError, StorageError
from medvcd_sdk.images.dicom_pixels import NoImageError, frame_count
from medvcd_sdk.images.dicom_series import dicom_series, pixels_in
from medvcd_sdk.images.dicom_slices import Slice, slices_in
from medvcd_sdk.images.folders import check_files, files_listed, files_under, is_dicomdir
from medvcd_sdk.images.limits import EMPTY, check_slices
from medvcd_sdk.images.nifti import is_nifti, nifti_series
from medvcd_sdk.images.privacy import privately
from medvcd_sdk.images.reader import ImageSource, buffered, is_dicom, is_pipe, reading
from medvcd_sdk.images.series import Series

StudySource: TypeAlias = ImageSource | Sequence[ImageSource] | Series

_LISTED = 40  # Lines in an error.


def is_study(source: Any) -> bool:
    """Whether `source` is a folder, a DICOMDIR, a NIfTI file or a DICOM file of several frames.

    Reads one header at most, and leaves a pipe alone. What cannot be read is not a study.
    """

    def holds_study(opened: Any) -> bool:
        found = _format(opened)
        if found == "dicom":
            return frame_count(pixels_in(opened)) > 1
        return found == "nifti" or (found == "dicomdir" and _path(source) is not None)

    if isinstance(source, Series) or _is_folder(source):
        return True
    with suppress(InputError):
        return not privately(lambda: is_pipe(source)) and reading(source, holds_study)
    return False


def list_series(source: StudySource) -> list[Series]:
    """The series in a folder, a DICOMDIR, a DICOM or NIfTI file, or a list of such files.

    Only headers are read. Copies, reports and files of other formats are passed over.
    """
    if isinstance(source, Series):
        return [source]
    files = _files(source)
    slices: list[Slice] = []
    volumes: list[Series] = []
    for number, file in enumerate(files, 1):
        try:
            found = reading(file, partial(_slices, file))
            if found is None:
                name = path.name if (path := _path(file)) else ""
                in_file = nifti_series(partial(reading, file))
                volumes += [replace(each, description=name) for each in in_file]
        except InputError as error:
            if len(files) > 1:  # By its place, since a file name can identify a patient.
                order = "" if isinstance(source, list | tuple) else ", in order of path"
                error.args = (f"File {number:,} of {len(files):,}{order}: {error}",)
            raise
        slices += found or []
        check_slices(len(slices) + len(volumes))
    if not (series := [*privately(lambda: list(dicom_series(slices))), *volumes]):
        raise InputError(
            "The study holds no DICOM image or NIfTI volume (.nii or .nii.gz). Unpack any archive. "
            "Pass pictures of other formats one by one, as they have no positions."
        )
    return [replace(each, number=number) for number, each in enumerate(series, 1)]


def choose_series(source: StudySource, series: int | str | None = None) -> Series:
    """The only series in `source`, or the one that `series` names.

    That is its number in `list_series`, or text that is in its description alone. If no single
    series is named, the `InputError` lists them.
    """
    if isinstance(series, bool) or not isinstance(series, Integral | str | None) or series == "":
        raise OptionError("`series` is a number from the study's list, or text from a description.")
    found = list_series(source)
    if series is None:
        chosen, problem = found, f"The study holds {len(found):,} series."
    elif not isinstance(series, str) or series.strip().isdecimal():
        chosen = [each for each in found if str(each.number) == str(series).strip().lstrip("0")]
        problem = "The study has no series with that number in its list."
    else:
        text = series.strip().casefold()
        chosen = [each for each in found if text == each.description.casefold()]
        chosen = chosen or [each for each in found if text in each.description.casefold()]
        problem = f"{len(chosen):,} series have that text in their description."
    if len(chosen) == 1:
        return chosen[0]
    lines = [f"  {each}" for each in (chosen or found)[:_LISTED]]
    if (more := len(chosen or found) - _LISTED) > 0:
        lines.append(f"  and {more:,} more, which list_series gives")
    raise InputError("\n".join([f"{problem} Choose one with series=N or --series N:", *lines]))


def _path(source: Any) -> Path | None:
    if not isinstance(source, str | os.PathLike) or source == "":  # Path would take "" for ".".
        return None
    return Path(os.path.expanduser(os.fsdecode(source)))  # noqa: PTH111  # Never raises.


def _is_folder(source: Any) -> bool:
    with suppress(ValueError):
        return bool((path := _path(source)) and os.path.isdir(path))  # noqa: PTH112  # Likewise.
    return False


def _files(source: Any) -> Sequence[Any]:
    if isinstance(source, list | tuple):
        check_files(len(source))
        return source
    if privately(lambda: is_pipe(source)):
        return [reading(source, buffered)]
    if (path := _path(source)) is None:
        return [source]
    if _is_folder(source):
        return privately(partial(files_under, path))
    if reading(source, _format) == "dicomdir":
        return reading(source, lambda stream: files_listed(stream, path.parent))
    return [source]


def _format(opened: Any) -> Literal["dicom", "dicomdir", "nifti"] | None:
    if not hasattr(opened, "read"):
        return "dicom" if isinstance(opened, Dataset) else None
    if is_nifti(opened):
        return "nifti"
    if not is_dicom(opened.read(132)):
        return None
    return "dicomdir" if is_dicomdir(opened) else "dicom"


def _slices(file: Any, opened: Any) -> list[Slice] | None:
    """A DICOM file's slices, none for a stray file, or None for a NIfTI file."""
    opening = None
    if hasattr(opened, "read"):
        opened.seek(0)
        opening = opened.read(132)
    if opening == b"" and (path := _path(file)) and path.suffix.lower() == ".dcm":
        raise InputError(EMPTY)
    try:
        if (found := _format(opened)) == "dicom":
            return list(slices_in(pixels_in(opened), file))
    except (StorageError, MemoryError):
        raise
    except Exception as error:
        # Without a preamble only two bytes suggest DICOM, and a stray file may start with them.
        is_stray = opening and opening[128:] != b"DICM" and not isinstance(error, InputError)
        if not (is_stray or isinstance(error, NoImageError)):
            raise
        return []
    return None if found == "nifti" else []
