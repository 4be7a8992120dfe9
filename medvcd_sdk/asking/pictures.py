"""Reads a question's images, and refuses those about which no answer could rest on evidence."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL.Image import Image

from medvcd_sdk.asking.messages import images_in as images_in
from medvcd_sdk.errors import InputError
from medvcd_sdk.images import Study, check_images, image_size, is_blank, read_image

CheckSizes = Callable[[Sequence[tuple[int, int]]], None]


def slices_apart(sources: Sequence[Any]) -> list[Any]:
    """These sources, with each study's images in its place."""
    return [one for each in sources for one in (each if isinstance(each, Study) else [each])]


class Pictures:
    """Reads each source once, however many questions show it. `reading` is for `read_image`."""

    def __init__(self, check_sizes: CheckSizes | None = None, **reading: Any) -> None:
        self._check_sizes, self._reading = check_sizes, reading
        self._read: dict[Any, Image] = {}
        self._checked: set[Any] = set()

    def of(self, turns: Sequence[Any], allow_blank: bool) -> list[list[Image]]:
        """The images of each of one question's turns. All are sized up before any is decoded."""
        studies = [one for each in turns for one in images_in(each) if isinstance(one, Study)]
        shown = [slices_apart(images_in(each)) for each in turns]
        if not allow_blank and any(isinstance(each, list | tuple) and not each for each in turns):
            raise InputError("The list of images is empty. To ask without an image, pass None.")
        sources = [source for each in shown for source in each]
        try:
            sizes = check_images(sources) if len(sources) > 1 else []
        except InputError:
            for index, source in enumerate(sources):  # To name the one at fault, if one is.
                with _naming(index, len(sources)):
                    image_size(source)
            raise
        if self._check_sizes:
            self._check_sizes(list(filter(None, sizes)))
        # The outer slices of a volume often show nothing.
        excused = {id(one) for study in studies if not all(map(is_blank, study)) for one in study}
        for index, source in enumerate(sources):
            with _naming(index, len(sources)):
                self._take(source, allow_blank or id(source) in excused)
        return [[self._read[_key(source)] for source in each] for each in shown]

    def _take(self, source: Any, allow_blank: bool) -> None:
        if (key := _key(source)) not in self._read:
            self._read[key] = named(read_image(source, **self._reading), source)
        if allow_blank or key in self._checked:
            return
        if is_blank(self._read[key]):
            raise InputError(
                "The image is blank. Check the file and any window or, if that is meant, pass "
                "allow_blank=True or --allow-blank."
            )
        self._checked.add(key)


def named(image: Image, source: Any) -> Image:
    """`image`, with the `filename` of its source, by which a table of scores knows it."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", None)
    vars(image)["filename"] = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return image


def _key(source: Any) -> Any:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    """By its place, since a file name can identify a patient."""
    try:
        yield
    except InputError as error:
        if count > 1:
            error.args = (f"Image {index + 1} of {count}: {error}",)
        raise
