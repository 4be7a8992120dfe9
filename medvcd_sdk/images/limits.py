"""The checks that every format passes before its pixels are decoded."""

from medvcd_sdk.errors import InputError

MAX_PIXELS = 100_000_000  # A frame. The largest mammograms have about 30 million.
MAX_BUFFERED_BYTES = 2**30  # For what cannot be read a frame at a time.

TOO_LARGE = f"The image is past the limit of {MAX_PIXELS:,} pixels a frame. Crop or shrink it."
DAMAGED = "The image is truncated or damaged. Copy or export it again."


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    if width < 1 or height < 1:
        raise InputError("The image has no pixels: its width or height is 0.")


def check_buffered(size: int) -> None:
    if size > MAX_BUFFERED_BYTES:
        raise InputError(
            f"A pipe or a deflated DICOM file is past the limit of {MAX_BUFFERED_BYTES:,} bytes. "
            "Save it as a file, without deflation."
        )


def choose_frame(frame: int | None, count: int) -> int:
    if frame is None and count > 1:
        raise InputError(
            f"The image has {count} frames. Choose one, from 0 to {count - 1}, "
            "with read_image(image, frame=N) or --frame N."
        )
    if frame is not None and frame >= count:
        raise InputError(f"frame={frame} is past the image's last frame, which is {count - 1}.")
    return frame or 0
