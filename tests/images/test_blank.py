import numpy as np
import pytest
from PIL import Image, ImageDraw

from medvcd_sdk.images import is_blank, read_image


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("level", [0, 128, 255])
def test_one_colour_is_blank(dtype, level):
    assert is_blank(read_image(np.full((8, 8), level, dtype)))


@pytest.mark.parametrize("side", [64, 700])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("noise", "hot"), [(0, 1), (0, 9), (1, 0), (4, 0), (2, 3)])
def test_hot_pixels_and_faint_noise_are_blank(side, dtype, noise, hot):
    random = np.random.default_rng(0)
    pixels = random.normal(5, noise, (side, side)).clip(0).astype(dtype)
    pixels.flat[random.choice(pixels.size, hot)] = np.iinfo(dtype).max
    assert is_blank(read_image(pixels))


def test_a_dark_frame_is_blank_as_a_jpeg_too(saved):
    pixels = np.random.default_rng(0).integers(0, 4, (512, 512), np.uint8)
    pixels[100, 200] = 255
    assert is_blank(read_image(saved(pixels, "JPEG")))


def test_sparse_pictures_and_strong_noise_are_not_blank(samples):
    trace, nodule = Image.new("L", (1024, 1024), 255), np.zeros((512, 512), bool)
    ImageDraw.Draw(trace).line([(0, 500), (500, 510), (520, 300), (540, 700), (1023, 500)], 0)
    nodule[100:107, 200:207] = True
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for source in (trace, nodule, noise, samples / "JPGExtended.dcm"):
        assert not is_blank(read_image(source))


def test_a_dark_scan_is_not_blank(samples):
    for name in ("CT_small.dcm", "MR_small.dcm", "examples_rgb_color.dcm"):
        assert not is_blank(read_image(np.asarray(read_image(samples / name)) // 16))
