"""Where a page may be written: never over a scan, or any other file that is not such a page."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from medvcd_sdk.errors import InputError
from medvcd_sdk.files import private_opener, replace_file

OPENING = "<!doctype html>\n<!-- medvcd explain -->\n"


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # The path may name a patient.
        raise InputError(
            f"The page cannot be written there: {error.strerror}. Choose another path."
        ) from None


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that cannot take a page, and leave it as it was."""
    place = Path(os.path.expanduser(path))  # noqa: PTH111  # Path's own raises for "~page.html".
    with _writing():
        existed = place.exists()
        if existed and not place.is_file():
            raise InputError("The page's path is not a file. Name one, such as page.html.")
        with open(place, "a+b", opener=private_opener) as file:
            file.seek(0)
            opening = file.read(len(OPENING))
        if not existed:
            place.resolve().unlink()
    if opening not in (b"", OPENING.encode()):
        raise InputError(
            "The page would overwrite a file that `explain` did not write, such as the image. "
            "Choose another path."
        )
    return place


def write_page(path: str | os.PathLike[str], html: str) -> Path:
    """Write the page whole or not at all, closed to other users, and return where it is."""
    place = check_destination(path)
    with _writing():
        replace_file(place, html.encode())
    return place
