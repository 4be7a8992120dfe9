"""The images and the question on a command line, and what is said of a reply that was cut."""

import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from medvcd_sdk.errors import InputError

if TYPE_CHECKING:
    from medvcd_sdk.asking.answer import Answer

_MEDICAL = (".dcm", ".dicom", ".ima", ".nii", ".nii.gz")
_SUFFIXES = (*_MEDICAL, ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], str]:
    """The images' paths and the question, quoted or not. No path is taken for a word of it."""
    first, *rest = arguments
    if rest and len(rest[-1].split()) > 1 and not _exists(rest[-1]):
        return [first, *rest[:-1]], rest[-1]  # In quotes, so all else is a path, even if mistyped.
    paths = list(takewhile(lambda each: _is_image(each) or os.sep in each, rest[:-1]))
    words = rest[len(paths) :]
    if not words or any(map(_is_image, words)):
        raise InputError("Name the images first, and end with the question, in quotes.")
    return [first, *paths], " ".join(words)


def _exists(argument: str) -> bool:
    return os.path.exists(os.path.expanduser(argument))  # noqa: PTH110, PTH111  # These never raise.


def _is_image(argument: str) -> bool:
    return _exists(argument) or argument.lower().endswith(_SUFFIXES)


def read_asked(given: dict[str, Any]) -> tuple[list[Any], str]:
    """The images and the question among a command's parameters.

    A study's series is chosen here, and its slices once a model is there to say how many fit.
    """
    paths, question = split_arguments(given["asked"])
    from medvcd_sdk.asking.studies import read_but_studies

    reading = {name: given[name] for name in ("frame", "window", "overlays")}
    return read_but_studies(paths, given.get("series"), given["allow_blank"], **reading), question


def say_if_cut(*answers: "Answer") -> None:
    """Tell the user, on stderr, if the limit on tokens ended any of these."""
    if any(answer.stop_reason == "length" for answer in answers):
        print("The answer was cut short. Raise --max-new-tokens for the rest.", file=sys.stderr)


def print_claims(lists: dict[str, list[tuple[str, str]]], note: str | None = None) -> None:
    """Print lists such as `Answer.claim_lists` gives, and a note under them."""
    for title, rows in lists.items():
        print(f"{title}:", *(f"  {support}  {words}" for support, words in rows), sep="\n")
    if note:
        print(note)
