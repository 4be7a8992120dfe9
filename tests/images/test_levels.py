import tracemalloc

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from medvcd_sdk.images import WindowError, read_image
from medvcd_sdk.images.levels import picture_range


@pytest.fixture
def ct(samples):
    return pydicom.dcmread(samples / "CT_small.dcm")


@pytest.fixture
def scan(ct):
    return ct.pixel_array.astype(np.uint16)


def levels(source, **options):
    return np.asarray(read_image(source, **options))[..., 0].astype(int)


@pytest.mark.parametrize("where", [np.s_[9, 9], np.s_[:, 40], np.s_[:10, :10]])
def test_a_hot_pixel_column_or_marker_changes_no_other_level(dicom, saved, scan, where):
    expected = levels(scan)
    scan[where], expected[where] = 65535, 255
    for source in (scan, scan.astype(np.float32), dicom(scan), saved(scan, "PNG")):
        assert_allclose(levels(source), expected, atol=1)


def test_a_dead_pixel_changes_no_other_level(scan):
    expected, signed = levels(scan), scan.astype(np.int16)
    signed[9, 9], expected[9, 9] = -32768, 0
    assert_array_equal(levels(signed), expected)


@given(st.lists(st.floats(-1e9, 1e9), max_size=8))
def test_a_few_values_of_any_size_leave_a_third_of_the_levels(strays):
    low, high = picture_range(np.concatenate([np.arange(1000.0), strays]))
    assert low <= 0 and high >= 999 and high - low <= 3500


def test_clean_images_and_masks_keep_their_whole_range(scan):
    labels = np.zeros((100, 100), np.int32)
    labels[:50], labels[70, 70] = 1, 5
    rows, columns = np.mgrid[-64:64, -64:64]
    lesion = scan + 4000 * np.exp(-(rows**2 + columns**2) / 30)
    for values in (scan, labels, lesion):
        assert picture_range(values) == (values.min(), values.max())


@pytest.mark.parametrize("hot", [False, True])
def test_a_files_window_that_flattens_the_picture_is_passed_over(dicom, scan, hot):
    scan //= 2
    scan[0, 0] = 16383 if hot else scan[0, 0]
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [16384, 0, 14])
    table.add_new("LUTData", "OW", np.arange(16384, dtype="<u2").tobytes())
    for tags in ({"WindowCenter": 8192, "WindowWidth": 16383}, {"VOILUTSequence": [table]}):
        assert read_image(dicom(scan, Modality="DX", **tags)) == read_image(scan)
    assert levels(scan, window=(8192, 16383))[1:].max() < 20


@pytest.mark.parametrize(("modality", "intercept"), [("PT", 0), ("CT", -1024)])
def test_low_uptake_and_air_stay_dark(dicom, scan, modality, intercept):
    tags = {"Modality": modality, "RescaleSlope": 1, "RescaleIntercept": intercept}
    file = dicom(scan // 20, WindowCenter=1000 + intercept, WindowWidth=2000, **tags)
    assert levels(file).max() < 20


def test_stored_values_are_not_taken_for_hounsfield_units(dicom, ct):
    stored = ct.pixel_array
    padded = np.pad(stored, 20, constant_values=-2000)
    normalised = (stored - stored.mean()) / stored.std()
    iodine = dicom(stored, Modality="CT", RescaleIntercept=-1024, RescaleType="MGML")
    unscaled = [dicom(stored, Modality="CT"), dicom(stored.astype(np.uint16), RescaleIntercept=0)]
    for source in (stored, stored.astype(float), padded, normalised, iodine, *unscaled):
        with pytest.raises(WindowError, match="Hounsfield"):
            read_image(source, window="soft-tissue")
    expected = read_image(ct, window="soft-tissue")
    assert (
        read_image(pydicom.pixels.apply_modality_lut(stored, ct), window="soft-tissue") == expected
    )


def test_no_floating_point_copy_of_a_large_frame_is_made():
    values = np.arange(2000 * 2000, dtype=np.uint32).astype(np.uint16).reshape(2000, 2000)
    tracemalloc.start()
    image = read_image(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * values.nbytes
    assert_array_equal(np.asarray(image)[..., 0], np.rint(values / 257))
