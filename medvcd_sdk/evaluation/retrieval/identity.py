"""Whose image it is: its patient, its study, and what it looks like."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydicom import Dataset, dcmread
from torch import Tensor

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.tables import column_name
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.images.privacy import privately
from medvcd_sdk.images.reader import is_dicom

Ids = frozenset[tuple[str, str]]
"""Pairs such as ("patient", "17"). Two images that share one belong together."""

# Every one of these columns counts, whatever its underscores.
ID_COLUMNS = {
    "patient": ("patient", "patient_id", "subject_id", "mrn"),
    "study": ("study", "study_id", "study_instance_uid", "accession_number", "image_case_url"),
}
_TAGS = {"PatientID": "patient", "StudyInstanceUID": "study", "AccessionNumber": "study"}
_THUMBNAIL = (32, 32)
SAME_IMAGE = 0.99
"""The correlation of two thumbnails from which they count as one image."""


def ids_from(pairs: Iterable[tuple[str, Any]], where: str = "The question") -> Ids:
    """Ids in one spelling, since joining two patients is harmless and parting one is a leak."""
    found = set()
    for role, value in pairs:
        if value is None or value != value:  # pandas writes an empty cell as NaN.
            continue
        text = "".join(str(value).split()).casefold()
        if re.fullmatch(r"\d[.,]\d+e\+\d+", text):
            raise InputError(
                f"{where}: a spreadsheet has rounded the {role} id. Format that column as text."
            )
        # MIMIC-CXR's folders add "p" and "s"; spreadsheets drop zeros, and add commas or ".0".
        if number := re.fullmatch(r"[ps']?(\d[\d,]*?)(?:[.,]00?)?", text):
            text = str(number[1]).replace(",", "").lstrip("0") or "0"
        if text not in ("", "-", "na", "n/a", "#n/a", "nan", "none", "null"):
            found.add((role, text))
    return frozenset(found)


def ids_in_row(item: Item, columns: Mapping[str, str]) -> Ids:
    """`columns` may name a column for a role, which then stands in for the usual ones."""
    row, given = item.columns, {role: column_name(name) for role, name in columns.items()}
    roles = {
        name.replace("_", ""): role
        for role, names in ID_COLUMNS.items()
        for name in ([given[role]] if given.get(role) in row else names)
    }
    cells = ((name.replace("_", ""), cell) for name, cell in row.items())
    return ids_from(((roles[name], cell) for name, cell in cells if name in roles), item.where)


def ids_in_image(source: Any) -> Ids:
    """The ids in the DICOM tags, if any, of a source that `read_image` has accepted."""
    return privately(lambda: ids_from(_tags(source), "A DICOM tag"))


def _tags(source: Any) -> list[tuple[str, Any]]:
    match source:
        case Dataset():
            return [(role, source.get(keyword)) for keyword, role in _TAGS.items()]
        case bytes() | bytearray() | memoryview():
            return _tags(io.BytesIO(source))
        case str() | os.PathLike():
            with Path(os.fsdecode(source)).expanduser().open("rb") as stream:
                return _tags(stream)
        case _ if hasattr(source, "read"):
            source.seek(0)
            if is_dicom(source.read(132)):
                source.seek(0)
                return _tags(dcmread(source, stop_before_pixels=True, force=True))
    return []


def thumbnail(image: Image.Image) -> Tensor:
    """A unit vector that outlasts resizing, compression, and a change of brightness or contrast."""
    small = image.convert("F").resize(_THUMBNAIL, Image.Resampling.LANCZOS)
    values = torch.from_numpy(np.array(small)).flatten()
    values = values - values.mean() if values.std() > 1e-3 else torch.ones_like(values)
    unit: Tensor = values / values.norm()
    return unit
