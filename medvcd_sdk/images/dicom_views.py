"""Which way a DICOM frame faces, and how it is turned to be read (PS3.3 C.7.6.1.1.1, C.7.6.2)."""

import math
import re
from functools import lru_cache

import numpy as np
from pydicom import Dataset

from medvcd_sdk.images.dicom_tags import group, items, numbers_if_any
from medvcd_sdk.images.planes import Plane, Reorientation, view

_DIRECTIONS = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}
_RADIOGRAPHS = ("CR", "DX", "RG")
_SECTIONS = ("CT", "MR", "PT")
_UNNAMED = ("OT", "SC", "")  # As a scanned film often is.
# Each is read in its own way: with the chest wall to one side, or the probe at the top.
_READ_AS_STORED = ("MG", "IO", "PX", "US", "IVUS", "OPT", "IVOCT")
_READ_HEAD_UP = re.compile("CHEST|THORAX|LUNG|RIB|ABDOMEN|PELVIS|SPINE|NECK|HEAD|SKULL")


def orientation(header: Dataset, frame: int | None) -> tuple[float, ...]:
    """The directions of the frame's rows and columns, if the header gives a usable pair."""
    plane = group(header, frame, "PlaneOrientationSequence")
    return _if_plane(numbers_if_any(plane, "ImageOrientationPatient"))


def dicom_turn(header: Dataset, frame: int | None) -> Reorientation:
    """What takes the frame, as it is stored, to the way in which it is read."""
    modality = header.get("Modality") or ""
    if modality in _READ_AS_STORED:
        return Reorientation()
    cosines = orientation(header, frame)
    if modality in _RADIOGRAPHS or (modality in _UNNAMED and not cosines):
        return _radiograph_turn(header, _lettered(header) or cosines)
    if not cosines and modality in _SECTIONS:
        cosines = _lettered(header)
    return _nearest_view(cosines)[1] if cosines else Reorientation()


def _radiograph_turn(header: Dataset, cosines: tuple[float, ...]) -> Reorientation:
    """Only a frontal film has one right view. Laterals face either way, and a decubitus lies."""
    if not cosines or header.get("ViewPosition") not in ("AP", "PA", "", None):
        return Reorientation()
    plane, turn = _nearest_view(cosines)
    is_head_up = not (turn.transposed or turn.upside_down)
    # A hand is read with its fingers up, and so with the head at the bottom.
    is_read_head_up = is_head_up or _READ_HEAD_UP.search(_body_part(header))
    return turn if plane == "coronal" and is_read_head_up else Reorientation()


@lru_cache(maxsize=16)  # A stack's slices all ask the same.
def _nearest_view(cosines: tuple[float, ...]) -> tuple[Plane, Reorientation]:
    return view(cosines[:3], cosines[3:])[:2]


def _body_part(header: Dataset) -> str:
    regions = header.get("AnatomicRegionSequence") or []
    names = [header.get("BodyPartExamined"), *(each.get("CodeMeaning") for each in regions)]
    return " ".join(map(str, names)).upper()


def _lettered(header: Dataset) -> tuple[float, ...]:
    """Patient Orientation as directions. The first letter of each value is the main one."""
    if header.get("AnatomicalOrientationType") == "QUADRUPED":  # There R is rostral, L lateral.
        return ()
    words = [str(word).strip().upper() for word in items(header.get("PatientOrientation"))]
    if not all(word and set(word) <= _DIRECTIONS.keys() for word in words):
        return ()
    return _if_plane(tuple(cosine for word in words for cosine in _DIRECTIONS[word[0]]))


def _if_plane(cosines: tuple[float, ...]) -> tuple[float, ...]:
    across, down = cosines[:3], cosines[3:]
    is_unit = len(cosines) == 6 and all(0.9 < math.hypot(*each) < 1.1 for each in (across, down))
    return cosines if is_unit and abs(np.dot(across, down)) < 0.1 else ()
