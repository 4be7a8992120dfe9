"""A pydicom decoding plugin for the JPEG family, on imagecodecs.

pydicom's own plugins read 12-bit JPEG only through a GPL package, and which of them runs depends
on what else is installed. This one is added to private decoders, so pydicom stays as it was.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner, get_decoder

from medvcd_sdk.errors import InputError
from medvcd_sdk.images.jpeg_colours import holds_ycbcr

_SYNTAXES = {
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
}
_END_OF_IMAGE = b"\xff\xd9"
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


def decoder_for(syntax: uid.UID) -> Decoder:
    """The decoder for a transfer syntax, or an error that names the compression."""
    if is_available(syntax):
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
        return decoder
    try:
        return get_decoder(syntax)
    except NotImplementedError:
        name = syntax.name if syntax in uid.AllTransferSyntaxes else "a private or unknown format"
        raise InputError(
            f"There is no codec for this DICOM file's compression: {name}. "
            "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
        ) from None


def is_available(syntax: str) -> bool:
    """Whether this plugin decodes `syntax`. pydicom calls it by this name."""
    return syntax in _SYNTAXES


def decode_frame(src: bytes, runner: DecodeRunner) -> bytes:
    """One compressed frame to its samples, interleaved and in their own colour space."""
    if _END_OF_IMAGE not in src:
        raise EOFError  # libjpeg would paint the missing part grey.
    # With a buffer of the header's size, a frame that claims to be larger fails before decoding.
    out: Any = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * 4)
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(src, out=out)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(src, out=out)
    else:
        # Ask for no conversion: the DICOM header knows the colour space, and libjpeg guesses.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(src, colorspace=space, outcolorspace=space, out=out)
        is_lossy = runner.transfer_syntax in _LOSSY_JPEG
        if space and (ycbcr := holds_ycbcr(src, pixels, is_lossy=is_lossy)) is not None:
            runner.set_option("photometric_interpretation", "YBR_FULL" if ycbcr else "RGB")
    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The header and the compressed frame differ in size.")
    runner.set_option("planar_configuration", 0)
    return bytes(pixels.astype(runner.pixel_dtype).tobytes())
