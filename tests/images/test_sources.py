import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.images import read_image


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_same_pixels_give_the_same_result(dicom, saved, ramp, tmp_path, dtype):
    pixels = ramp.astype(dtype) // 2 + 9
    expected = read_image(pixels)
    sources = [Image.fromarray(pixels), pixels[..., None], np.dstack([pixels] * 3)]
    sources.append(pydicom.dcmread(io.BytesIO(dicom(pixels))))
    for number, data in enumerate([dicom(pixels), saved(pixels, "PNG"), saved(pixels, "TIFF")]):
        path = tmp_path / f"{number} é.jpg"
        path.write_bytes(data)
        sources += [path, str(path), data, bytearray(data), io.BytesIO(data)]
    for source in sources * 2:
        assert read_image(source) == expected


def test_a_pipe(dicom, ramp):
    reading, writing = os.pipe()
    os.write(writing, dicom(ramp))
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert read_image(pipe) == read_image(ramp)


def test_a_result_is_returned_as_it_is(samples):
    image = read_image(samples / "CT_small.dcm", window="lung")
    assert read_image(image) is image
    assert read_image(image, window="lung") is image
    assert read_image(pickle.loads(pickle.dumps(image)), window="lung") == image


@pytest.mark.parametrize("window", ["bone", (40, 400)])
def test_a_result_is_not_windowed_again(samples, window):
    for first in ("lung", None):
        image = read_image(samples / "CT_small.dcm", window=first)
        for source in (image, image.crop((0, 0, 50, 50)), image.convert("L")):
            with pytest.raises(OptionError, match="windowed already"):
                read_image(source, window=window)


def test_a_result_keeps_its_frame(ramp):
    image = read_image(np.stack([ramp, ramp]), frame=1)
    assert read_image(image, window=(9, 20)).info == {"window": (9, 20), "frame": 1}
    with pytest.raises(InputError, match="one frame"):
        read_image(image, frame=0)


def test_the_source_is_left_alone(ramp):
    values, image = ramp / 255, Image.fromarray(ramp).convert("RGB")
    image.info["comment"] = "kept"
    assert read_image(values).tobytes() == read_image(image).tobytes()
    assert_array_equal(values, ramp / 255)
    assert image.info == {"comment": "kept"}


def test_masks_and_missing_values():
    assert_array_equal(read_image(np.array([[True, False]])).convert("L"), [[255, 0]])
    values = np.array([[np.nan, np.inf, 0.001, 0.003]])
    assert_array_equal(read_image(values).convert("L"), [[0, 0, 0, 255]])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (".", "folder"),
        ("missing.dcm", "does not exist"),
        ("~missing.dcm", "does not exist"),
        ("https://example.invalid/scan.png", "never fetched"),
        (b"", "empty"),
        (b"%PDF-1.7", "not a known kind"),
        (io.StringIO("text"), "text mode"),
        (None, "NoneType"),
        (np.zeros(8), "not an image"),
        (np.zeros((0, 8)), "no pixels"),
        (np.zeros((3, 8, 8)), "channels last"),
        (np.zeros((8, 8), complex), "real numbers"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "limit"),
    ],
)
def test_bad_sources_are_refused_by_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


@pytest.mark.parametrize("frame", [-1, 0.5, "0", True])
def test_a_frame_is_a_whole_number(ramp, frame):
    with pytest.raises(OptionError, match="whole number"):
        read_image(ramp, frame=frame)


@pytest.mark.parametrize(
    "name", ["MR_small_implicit", "SC_rgb_jpeg_dcmtk", "SC_rgb_rle", "image_dfl"]
)
@given(share=st.floats(0, 0.99))
def test_a_dicom_file_cut_anywhere_is_refused(samples, name, share):
    data = (samples / f"{name}.dcm").read_bytes()
    with pytest.raises(InputError, match=r"truncated|empty"):
        read_image(data[: int(len(data) * share)])


def test_torch_is_not_imported():
    code = "import sys, medvcd_sdk; medvcd_sdk.read_image; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
