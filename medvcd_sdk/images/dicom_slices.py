"""What a DICOM header says about each frame's place in space, in time and in its series."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydicom import Dataset

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.dicom import pixel_aspect
from medvcd_sdk.images.dicom_pixels import PixelData, frame_count
from medvcd_sdk.images.dicom_tags import group, items, numbers_if_any
from medvcd_sdk.images.dicom_views import dicom_turn, orientation
from medvcd_sdk.images.limits import check_slices
from medvcd_sdk.images.planes import Reorientation

_PROJECTIONS = ("CR", "DX", "MG", "IO")
_FRAME_TYPES = ("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "PETFrameTypeSequence")
_KINDS = {
    "LOCALIZER": "localiser",
    "DERIVED": "derived",
    "MOSAIC": "mosaic",
    "P": "phase",
    "PHASE": "phase",
    "REAL": "real",
    "IMAGINARY": "imaginary",
    "WATER": "water",
    "FAT": "fat",
    "IN_PHASE": "in phase",
    "OUT_PHASE": "out of phase",
    "ADC": "ADC",
    "MIP": "MIP",
}
_PERSON = ("IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex")
_ABSENT = -math.inf


class Family(NamedTuple):
    """Frames that differ in any of these are never shown together. Lists are in this order."""

    patient_id: str
    study: str
    person: tuple[str, ...]  # since IDs and UIDs may be blank, or the same for everyone
    number: float
    uid: str
    modality: str
    kind: tuple[str, ...]  # in our own words: a localiser, a phase image, a derived map
    matrix: tuple[int, int, bool]  # columns, rows, and whether it is in colour
    part: tuple[Any, ...]  # a stack, a detector, or a file that stands alone


class Slice(NamedTuple):
    """One frame of one file. It holds patient data, so it is never printed."""

    family: Family
    description: str
    instance: str
    instance_number: float
    frame: int
    thickness: float
    aspect: float
    turn: Reorientation
    orientation: tuple[float, ...]  # both are empty if the frame has no place
    position: tuple[float, ...]
    contrast: tuple[Any, ...]  # echo number, echo time, inversion time, b-value, image type
    phase: tuple[float, ...]  # time point, cardiac phase, acquisition
    moment: tuple[Any, ...]
    source: Any


def slices_in(pixels: PixelData, source: Any) -> Iterator[Slice]:
    """A `Slice` for each of a file's frames."""
    header = pixels.header
    count = 1
    # What cannot be decoded says so if it is chosen, and does not hold up the other series.
    with suppress(InputError, ValueError):
        count = frame_count(pixels)
    check_slices(count)
    modality, instance = _text(header, "Modality"), _text(header, "SOPInstanceUID")
    instance_number = _number(header, "InstanceNumber")
    shared = (
        _text(header, "PatientID"),
        _text(header, "StudyInstanceUID"),
        tuple(_text(header, keyword).casefold().rstrip("^= ") for keyword in _PERSON),
        _number(header, "SeriesNumber"),
        _text(header, "SeriesInstanceUID"),
        modality,
    )
    matrix = header.Columns, header.Rows, "MONO" not in _text(header, "PhotometricInterpretation")
    description = _text(header, "SeriesDescription")
    vectors = [numbers_if_any(header, name) for name in ("EnergyWindowVector", "DetectorVector")]
    is_enhanced = "PerFrameFunctionalGroupsSequence" in header

    def at(name: str, frame: int) -> Dataset:
        return group(header, frame, name) if is_enhanced else header

    for frame in range(count):
        content = at("FrameContentSequence", frame)
        cardiac = at("CardiacSynchronizationSequence", frame)
        cosines = orientation(header, frame)
        position = numbers_if_any(at("PlanePositionSequence", frame), "ImagePositionPatient")
        # Outside functional groups, one position stands for all of a file's frames.
        is_placed = (is_enhanced or count == 1) and len(position) == 3 and bool(cosines)
        is_alone = not is_placed and (count > 1 or modality in _PROJECTIONS)
        part = (
            (instance_number, instance or str(id(source))) if is_alone else (),
            _text(content, "StackID"),
            *(vector[frame : frame + 1] for vector in vectors),
        )
        words = _image_type([at(name, frame) for name in _FRAME_TYPES], header)
        kind = tuple(dict.fromkeys(_KINDS[word] for word in words if word in _KINDS))
        contrast = (
            _number(header, "EchoNumbers"),
            _number(at("MREchoSequence", frame), "EffectiveEchoTime", "EchoTime"),
            _number(header, "InversionTime"),
            _number(at("MRDiffusionSequence", frame), "DiffusionBValue"),
            words,
        )
        phase = (
            _number(content, "TemporalPositionIndex", "TemporalPositionIdentifier"),
            _number(cardiac, "NominalPercentageOfCardiacPhase"),
            _number(content, "FrameAcquisitionNumber", "AcquisitionNumber"),
        )
        clock = (
            *phase[:2],
            _text(content, "FrameAcquisitionDateTime", "AcquisitionDate", "AcquisitionTime"),
            _number(cardiac, "NominalCardiacTriggerDelayTime", "TriggerTime"),
        )
        stored = instance_number, frame
        yield Slice(
            Family(*shared, kind, matrix, part),
            description,
            instance,
            instance_number,
            frame,
            _number(at("PixelMeasuresSequence", frame), "SliceThickness"),
            pixel_aspect(header, frame),
            dicom_turn(header, frame),
            cosines if is_placed else (),
            position if is_placed else (),
            contrast,
            phase,
            (*clock, *stored) if is_placed else (*stored, *clock),
            source,
        )


def _image_type(groups: list[Dataset], header: Dataset) -> tuple[str, ...]:
    own = next((each for each in groups if "FrameType" in each), header)
    keywords = "FrameType", "ImageType", "ComplexImageComponent"
    return tuple(str(word).upper() for keyword in keywords for word in items(own.get(keyword)))


def _text(dataset: Dataset, *keywords: str) -> str:
    return "".join(str(dataset.get(keyword) or "") for keyword in keywords)


def _number(dataset: Dataset, *keywords: str) -> float:
    return next((value for name in keywords for value in numbers_if_any(dataset, name)), _ABSENT)
