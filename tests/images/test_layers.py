import io

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_array_equal
from pydicom import DataElement, Dataset
from pydicom.pixels import pack_bits

from medvcd_sdk.errors import InputError
from medvcd_sdk.images import read_image

GREY = np.full((9, 12), 100, np.uint8)
RECTANGLE = {
    "ShutterShape": "RECTANGULAR",
    "ShutterUpperHorizontalEdge": 2,
    "ShutterLowerHorizontalEdge": 4,
    "ShutterLeftVerticalEdge": 3,
    "ShutterRightVerticalEdge": 8,
}
CIRCLE = {
    "ShutterShape": "CIRCULAR",
    "CenterOfCircularShutter": [4, 8],
    "RadiusOfCircularShutter": 2,
}


def levels(source, **options):
    return np.asarray(read_image(source, **options))[..., 0]


def box(rows, columns):
    inside = np.zeros(GREY.shape, bool)
    inside[rows, columns] = True
    return inside


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def overlay(bits, *, origin=(1, 1), kind="G", more=()):
    elements = [
        (0x10, "US", bits.shape[-2]),
        (0x11, "US", bits.shape[-1]),
        (0x40, "CS", kind),
        (0x50, "SS", list(origin)),
        (0x3000, "OW", pack_bits(bits.astype(np.uint8))),
        *more,
    ]
    return {str(tag): DataElement((0x6002, tag), vr, value) for tag, vr, value in elements}


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2", "RGB"])
@pytest.mark.parametrize(("value", "level"), [(None, 0), (65535, 255)])
def test_a_shutter_has_its_own_grey(dicom, photometric, value, level):
    pixels = np.dstack([GREY] * 3) if photometric == "RGB" else GREY
    file = dicom(pixels, photometric, ShutterPresentationValue=value, **RECTANGLE)
    inside = box(slice(1, 4), slice(2, 8))
    assert_array_equal(levels(file), np.where(inside, levels(dicom(pixels, photometric)), level))


def test_each_shape_and_their_intersection(dicom):
    rectangle = box(slice(1, 4), slice(2, 8))
    circle = box(slice(2, 5), slice(6, 9)) | box(3, slice(5, 10)) | box(slice(1, 6), 7)
    corners = [2, 3, 2, 8, 4, 8, 4, 3]
    for tags, inside in [
        (CIRCLE, circle),
        ({"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": corners}, rectangle),
        (RECTANGLE | CIRCLE | {"ShutterShape": ["RECTANGULAR", "CIRCULAR"]}, rectangle & circle),
        ({"ShutterShape": "BITMAP", "ShutterOverlayGroup": 0x6002, **overlay(~circle)}, circle),
    ]:
        assert_array_equal(levels(dicom(GREY, **tags)), 100 * inside)


def test_a_circle_is_round_once_the_pixels_are_square(dicom):
    circle = CIRCLE | {"CenterOfCircularShutter": [25, 50], "RadiusOfCircularShutter": 30}
    inside = levels(dicom(np.full((50, 100), 100, np.uint8), PixelSpacing=[2, 1], **circle)) > 50
    assert inside.any(axis=0).sum() == 61 == pytest.approx(inside.any(axis=1).sum(), abs=2)


def test_a_frame_has_its_own_shutter(dicom):
    groups = [item(), item(FrameDisplayShutterSequence=[item(**RECTANGLE)])]
    file = dicom(np.stack([GREY, GREY]), PerFrameFunctionalGroupsSequence=groups)
    assert [np.count_nonzero(levels(file, frame=frame)) for frame in (0, 1)] == [GREY.size, 18]


def test_what_a_shutter_hides_stays_out_of_the_range(dicom):
    pixels = np.full(GREY.shape, 4095, np.uint16)
    pixels[1:4, 2:8] = 10 * np.arange(6)
    assert_array_equal(levels(dicom(pixels, **RECTANGLE))[1, 2:8], 51 * np.arange(6))


def test_a_broken_shutter_is_refused_and_a_placeholder_is_not(dicom):
    for change in ({"ShutterLeftVerticalEdge": None}, {"ShutterLeftVerticalEdge": 99}):
        with pytest.raises(InputError, match="shutter"):
            read_image(dicom(GREY, **RECTANGLE | change))
    zeros = dict.fromkeys(RECTANGLE, 0) | {"ShutterShape": "RECTANGULAR"}
    assert_array_equal(levels(dicom(GREY, **zeros)), GREY)


def test_a_real_overlay_is_drawn_unless_it_is_declined(samples):
    path = samples / "examples_overlay.dcm"
    marked = pydicom.dcmread(path).overlay_array(0x6000)
    drawn, plain = read_image(path, overlays=True), read_image(path, overlays=False)
    assert (drawn.info["overlays"], plain.info["overlays"]) == (True, False)
    assert drawn != plain and read_image(drawn) is drawn
    assert_array_equal(levels(drawn), np.where(marked, 255, levels(plain)))
    with pytest.raises(InputError, match="original"):
        read_image(drawn, overlays=False)


@pytest.mark.parametrize(
    ("origin", "rows", "columns"),
    [((2, 5), (1, 4), (4, 9)), ((0, -1), (0, 2), (0, 3)), ((8, 11), (7, 9), (10, 12))],
)
def test_an_overlay_lies_at_its_origin(dicom, origin, rows, columns):
    file = dicom(GREY, "MONOCHROME1", **overlay(np.ones((3, 5)), origin=origin))
    assert_array_equal(levels(file), np.where(box(slice(*rows), slice(*columns)), 255, 155))


def test_a_region_of_interest_is_outlined(dicom):
    file = dicom(GREY, **overlay(np.ones((4, 5)), kind="R"))
    assert_array_equal(
        levels(file) == 255, box(slice(4), slice(5)) & ~box(slice(1, 3), slice(1, 4))
    )


def test_overlay_planes_follow_their_frames(dicom):
    planes = np.stack([box(0, 0), box(5, 5)])
    frames = np.stack([GREY] * 4)
    file = dicom(frames, **overlay(planes, more=[(0x15, "IS", 2), (0x51, "US", 2)]))
    marks = [np.argwhere(levels(file, frame=frame) == 255).tolist() for frame in range(4)]
    assert marks == [[], [[0, 0]], [[5, 5]], []]
    assert levels(dicom(frames, **overlay(planes[0])), frame=3)[0, 0] == 255


def test_an_overlay_in_a_spare_bit_of_the_pixels(dicom):
    tags = overlay(GREY > 0, more=[(0x100, "US", 16), (0x102, "US", 15), (0x3000, "OW", None)])
    dataset = pydicom.dcmread(io.BytesIO(dicom(GREY.astype(np.uint16), bits=12, **tags)))
    dataset.PixelData = (GREY + 2**15 * box(2, 3)).astype("<u2").tobytes()
    assert_array_equal(levels(dataset, window=(128, 256)), np.where(box(2, 3), 255, 100))


def test_overlays_do_not_undo_a_de_identification(dicom):
    tags = overlay(box(0, 0)) | {"PatientIdentityRemoved": "YES"}
    image = read_image(dicom(GREY, **tags))
    assert image.info["overlays"] is False and levels(image)[0, 0] == 100
    cleaned = dicom(GREY, DeidentificationMethodCodeSequence=[item(CodeValue="113103")], **tags)
    assert levels(cleaned)[0, 0] == levels(dicom(GREY, **tags), overlays=True)[0, 0] == 255


def test_a_cut_overlay_is_refused_with_a_way_on(dicom):
    file = dicom(GREY, **overlay(GREY > 0, more=[(0x3000, "OW", b"\xff\xff")]))
    with pytest.raises(InputError, match="overlays=False"):
        read_image(file)
    assert_array_equal(levels(file, overlays=False), GREY)
