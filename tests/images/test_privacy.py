import io
import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from PIL import Image

from medvcd_sdk.errors import InputError
from medvcd_sdk.images import read_image

SECRET = "SECRET"


@pytest.fixture
def heard(caplog, capfd):
    """Everything logged, warned or printed so far, as text."""
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "pydicom")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: caplog.text + "".join([*capfd.readouterr(), *map(str, caught)])


@pytest.fixture
def noisy(dicom, ramp):
    """A readable file about which pydicom warns, quoting a tag."""
    return dicom(ramp, SpecificCharacterSet="ISO_IR 100").replace(b"ISO_IR 100", b"SECRET 100")


def test_tags_stay_out_of_logs_warnings_and_the_result(noisy, saved, ramp, heard, caplog):
    files = [noisy, saved(ramp, "TIFF", description=SECRET), saved(ramp, "JPEG", comment=SECRET)]
    caplog.clear()  # Saving logs the tags too.
    for file in files:
        assert read_image(file).info == {"window": None, "frame": None}
    assert SECRET not in heard()
    pydicom.dcmread(io.BytesIO(noisy))
    assert SECRET in heard()


@pytest.mark.parametrize("tag", ["NumberOfFrames", "RescaleSlope", "WindowCenter", "PixelSpacing"])
def test_a_bad_tag_is_named_but_not_quoted(dicom, ramp, heard, tag):
    file = dicom(ramp, **{tag: "987654"}).replace(b"987654", SECRET.encode())
    with pytest.raises(InputError, match=tag) as caught:
        read_image(file)
    assert SECRET not in str(caught.value) + heard()
    assert caught.value.__context__ is None


def test_file_names_stay_out_of_errors(tmp_path, samples, heard):
    folder = tmp_path / SECRET
    folder.mkdir()
    (folder / "text").write_text(SECRET)
    (folder / "cut").write_bytes((samples / "JPEG2000.dcm").read_bytes()[:-100])
    names = ["", "text", "cut", "missing", "text/below", "long" * 100]
    for source in [*(folder / name for name in names), f"https://example.invalid/{SECRET}"]:
        with pytest.raises(InputError) as caught:
            read_image(source)
        assert SECRET not in heard()
        error = caught.value
        while error:
            assert isinstance(error, InputError) and SECRET not in str(error)
            error = error.__context__


def test_other_threads_keep_their_warnings_and_logs(noisy, heard):
    def speak():
        warnings.warn("a warning from elsewhere", stacklevel=1)
        logging.getLogger("pydicom").warning("a record from elsewhere")

    class SpeaksWhenRead(io.BytesIO):
        def seekable(self):
            thread = threading.Thread(target=speak)
            thread.start()
            thread.join()
            return True

    read_image(SpeaksWhenRead(noisy))
    text = heard()
    assert "a warning from elsewhere" in text and "a record from elsewhere" in text
    assert SECRET not in text


def test_threads_get_what_they_would_get_alone(noisy, samples, saved, ramp, heard):
    shared = Image.open(io.BytesIO(saved(ramp, "PNG")))
    sources = [noisy, shared, samples / "JPGExtended.dcm", samples / "MR_small_jp2klossless.dcm"]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(read_image, sources * 20))
    assert together == [read_image(source) for source in sources] * 20
    assert SECRET not in heard()
