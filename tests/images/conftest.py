import io
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate


@pytest.fixture(scope="session")
def samples():
    """The files that ship with pydicom. Its own look-up downloads others, so it is not used."""
    return Path(pydicom.__file__).parent / "data" / "test_files"


@pytest.fixture
def ramp():
    return np.arange(256, dtype=np.uint8).reshape(8, 32)


@pytest.fixture
def dicom():
    def build(pixels, photometric="MONOCHROME2", *, bits=None, syntax=None, encode=None, **tags):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
        dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
        if syntax:
            dataset.file_meta.TransferSyntaxUID = syntax
        if encode:
            dataset.PixelData = encapsulate([bytes(encode(pixels))])
            dataset["PixelData"].VR = "OB"
            dataset["PixelData"].is_undefined_length = True
        for keyword, value in tags.items():
            if isinstance(value, pydicom.DataElement):
                dataset.add(value)
            else:
                setattr(dataset, keyword, value)
        file = io.BytesIO()
        dataset.save_as(file, enforce_file_format=True)
        return file.getvalue()

    return build


@pytest.fixture
def saved():
    def save(image, format, **options):
        file = io.BytesIO()
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(file, format, **options)
        return file.getvalue()

    return save
