import errno
import io
import os
import pickle

import numpy as np
import pydicom
import pytest
from PIL import Image

from medvcd_sdk.errors import InputError, StorageError
from medvcd_sdk.images import check_images, image_size, open_image, read_image


def failure(source, **options):
    with pytest.raises(InputError) as caught:
        read_image(source, **options)
    return caught.value


def test_a_missing_file_or_folder_may_come_back(tmp_path):
    for path in (tmp_path / "scan.dcm", tmp_path / "away" / "scan.dcm"):
        assert isinstance(pickle.loads(pickle.dumps(failure(path))), StorageError)
    for path in (tmp_path, "a\0b", "long" * 2000):
        assert type(failure(path)) is InputError and "path" in str(failure(path))


@pytest.mark.parametrize("name", ["CT_small.dcm", "JPEG2000.dcm", "image_dfl.dcm", "PNG", "JPEG"])
def test_a_read_that_fails_anywhere_is_not_taken_for_a_bad_file(samples, saved, ramp, name):
    class Failing(io.BytesIO):
        reads, lasts = 0, np.inf

        def read(self, size=-1):
            self.reads += 1
            if self.reads > self.lasts:
                raise OSError(errno.EIO, "Input/output error", "SECRET")
            return super().read(size)

    data = (samples / name).read_bytes() if "." in name else saved(ramp, name)
    read_image(whole := Failing(data))
    for lasts in range(0, whole.reads, 1 + whole.reads // 40):
        stream = Failing(data)
        stream.lasts = lasts
        error = failure(stream)
        assert isinstance(error, StorageError) and "SECRET" not in str(error)


@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_cut_file_is_a_bad_one_once_its_writer_has_stopped(samples, tmp_path, share):
    data, path = (samples / "CT_small.dcm").read_bytes(), tmp_path / "scan"
    path.write_bytes(data[: int(share * len(data))])
    assert isinstance(failure(path), StorageError)
    os.utime(path, (0, 0))
    assert type(failure(path)) is InputError


def test_a_file_that_changes_while_it_is_open_is_refused(saved, ramp, tmp_path):
    path = tmp_path / "scan"
    path.write_bytes(saved(ramp, "PNG"))
    with pytest.raises(StorageError, match="being written"), open_image(path) as stream:
        read_image(stream)
        path.write_bytes(saved(ramp, "BMP"))


def test_a_window_that_does_not_fit_is_the_images_failure(samples):
    assert "Hounsfield" in str(failure(samples / "MR_small.dcm", window="lung"))


def test_the_header_gives_the_size_that_is_read(dicom, saved, ramp, samples):
    stretched, png = dicom(ramp, PixelSpacing=[2, 1]), saved(ramp, "PNG")
    sources = [ramp, stretched, pydicom.dcmread(io.BytesIO(stretched)), io.BytesIO(png)]
    for source in (*sources, Image.open(io.BytesIO(png)), samples / "image_dfl.dcm"):
        assert image_size(source) == read_image(source).size


def test_sizing_leaves_a_pipe_unread(saved, ramp):
    reading, writing = os.pipe()
    os.write(writing, saved(ramp, "PNG"))
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert check_images([pipe, ramp]) == [None, (32, 8)]
        assert read_image(pipe) == read_image(ramp)


def test_a_question_past_the_limits_is_refused_undecoded(dicom, ramp):
    header_only = b"P5 8000 8000 255 " + bytes(200)
    assert check_images([header_only] * 3) == [(8000, 8000)] * 3
    for sources, cause in [
        ([header_only] * 4, "256,000,000 pixels"),
        (["missing.png"] * 257, "257 images"),
        ([dicom(ramp, PixelSpacing=[40000, 1])], "pixel spacing"),
        ([b"P5 100000 2 255 " + bytes(200)], "200 times"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_images(sources)
