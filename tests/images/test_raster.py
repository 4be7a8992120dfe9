import io

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageFile, ImageOps

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.images import read_image


def rgb(grey):
    return np.dstack([grey] * 3)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG2000"])
@pytest.mark.parametrize("step", [16, 257])
def test_sixteen_bits_are_scaled_not_clipped(saved, ramp, format, step):
    deep = ramp.astype(np.uint16) * step
    colour = getattr(imagecodecs, f"{format.lower().replace('2000', '2k')}_encode")(rgb(deep))
    for source in (deep, saved(deep, format), colour, Image.open(io.BytesIO(colour))):
        assert_array_equal(read_image(source), rgb(ramp))


def test_planar_and_white_is_zero_tiff(ramp):
    deep = ramp.astype(np.uint16) * 16
    planar = imagecodecs.tiff_encode(np.stack([deep] * 3), photometric="rgb", planarconfig=2)
    assert_array_equal(read_image(planar), rgb(ramp))
    for pixels in (ramp, deep):
        file = imagecodecs.tiff_encode(pixels, photometric="miniswhite")
        assert_array_equal(read_image(file), rgb(255 - ramp))


@pytest.mark.parametrize("compression", [None, "deflate"])
@pytest.mark.parametrize("dtype", ["<i1", "<i2", ">i2", ">u2", "<u4", ">i4", "<f4", ">f4"])
def test_tiff_keeps_its_sign_and_byte_order(ramp, dtype, compression):
    step = (256 ** int(dtype[2]) - 1) // 255 * 0.9 if dtype != "<i1" else 1
    pixels = ((ramp - (0.0 if "u" in dtype else 128.0)) * step).astype(dtype[1:])
    file = imagecodecs.tiff_encode(pixels, byteorder=dtype[0], compression=compression)
    assert_array_equal(read_image(file), rgb(ramp))


@pytest.mark.parametrize("format", ["PNG", "PPM", "TIFF"])
def test_an_unsigned_export_is_not_taken_for_hounsfield_units(saved, ramp, format):
    with pytest.raises(OptionError, match="Hounsfield"):
        read_image(saved(ramp.astype(np.uint16) * 8, format), window="lung")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_once_for_every_source(saved, ramp, tmp_path, format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        path = tmp_path / str(orientation)
        path.write_bytes(data := saved(ramp, format, exif=exif))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        assert expected.size == ((8, 32) if orientation > 4 else (32, 8))
        with Image.open(path) as lazy:
            for source in (path, data, lazy, read_image(path)):
                assert_array_equal(read_image(source), expected)
        loaded = Image.open(io.BytesIO(data))
        loaded.load()
        assert_array_equal(read_image(loaded), expected)


def test_transparency_lies_on_black(saved):
    rgba = np.array([[[200, 100, 50, 255], [200, 100, 50, 128], [255, 255, 255, 0]]], np.uint8)
    for source in (rgba, saved(rgba, "PNG")):
        assert_array_equal(read_image(source), [[[200, 100, 50], [100, 50, 25], [0, 0, 0]]])
    grey = Image.fromarray(np.array([[0, 255, 200]], np.uint8))
    for image in (grey, grey.convert("P")):
        file = saved(image, "PNG", transparency=200)
        assert_array_equal(read_image(file), rgb([[0, 255, 0]]))
    deep = saved(np.array([[0, 999, 60000]], np.uint16), "PNG", transparency=60000)
    assert_array_equal(read_image(deep), rgb([[0, 255, 0]]))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(saved, ramp, format):
    colours = np.dstack([ramp, 255 - ramp, ramp // 2])
    file = saved(
        Image.fromarray(colours).convert("CMYK"),
        format,
        **{"JPEG": {"quality": 100}}.get(format, {}),
    )
    assert_allclose(np.asarray(read_image(file), int), colours, atol=3)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG"])
def test_the_caller_picks_the_frame(saved, ramp, format):
    file = saved(ramp, format, save_all=True, append_images=[Image.fromarray(255 - ramp)])
    opened = Image.open(io.BytesIO(file))
    for source in (file, opened, np.stack([ramp, 255 - ramp])):
        with pytest.raises(InputError, match="2 frames"):
            read_image(source)
        assert_array_equal(read_image(source, frame=1), rgb(255 - ramp))
    assert opened.tell() == 0
    opened.seek(1)
    assert_array_equal(read_image(opened), rgb(255 - ramp))


def test_a_cameras_preview_is_not_a_frame(saved, ramp):
    file = saved(ramp, "MPO", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert read_image(file).size == (32, 8)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    "format", ["PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF"]
)
def test_truncation_is_an_error_even_where_pillow_is_told_to_overlook_it(
    saved, monkeypatch, format, lenient
):
    file = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), format)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    assert read_image(file).size == (64, 64)
    with pytest.raises(InputError, match="truncated"):
        read_image(file[: len(file) * 3 // 4])


@pytest.mark.parametrize("side", [9_990, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    with pytest.raises(InputError, match="limit of 70,000,000 pixels"):
        read_image(f"P5 {side} {side} 255 ".encode() + bytes(200))
