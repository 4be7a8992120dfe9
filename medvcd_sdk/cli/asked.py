"""The images and the question on a command line, and what is said of a reply that was cut."""

import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from medvcd_sdk.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from medvcd_sdk.vlm.answer import Answer

_SUFFIXES = (".dcm", ".dicom", ".ima", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], str]:
    """The images' paths and the question, quoted or not. No path is taken for a word of it."""
    first, *rest = arguments
    if rest and len(rest[-1].split()) > 1 and not _is_file(rest[-1]):
        return [first, *rest[:-1]], rest[-1]  # In quotes, so all else is a path, even if mistyped.
    paths = list(takewhile(lambda each: _is_image(each) or os.sep in each, rest[:-1]))
    words = rest[len(paths) :]
    if not words or any(map(_is_image, words)):
        raise InputError("Name the images first, and end with the question, in quotes.")
    return [first, *paths], " ".join(words)


def _is_file(argument: str) -> bool:
    return os.path.isfile(os.path.expanduser(argument))  # noqa: PTH111, PTH113  # These never raise.


def _is_image(argument: str) -> bool:
    return _is_file(argument) or argument.lower().endswith(_SUFFIXES)


def read_asked(given: dict[str, Any]) -> "tuple[list[Image], str]":
    """The images and the question among a command's parameters."""
    paths, question = split_arguments(given["asked"])
    from medvcd_sdk.vlm.pictures import Pictures

    reading = {name: given[name] for name in ("frame", "window", "overlays")}
    return Pictures(**reading).of([paths], given["allow_blank"])[0], question


def say_if_cut(*answers: "Answer") -> None:
    """Tell the user, on stderr, if the limit on tokens ended any of these."""
    if any(answer.stop_reason == "length" for answer in answers):
        print("The answer was cut short. Raise --max-new-tokens for the rest.", file=sys.stderr)


def print_claims(answer: "Answer") -> None:
    """List what a method checked, the most doubtful first, and what it withheld."""
    lists = {
        "Claims, with their support from 0 to 1:": answer.claims,
        "Withheld for lack of support, though any may be true:": answer.vetoed,
    }
    for title, claims in lists.items():
        if claims:
            print(title)
        for claim in sorted(claims, key=attrgetter("support")):
            stance = "" if claim.stance == "asserted" else f" ({claim.stance})"
            print(f"  {claim.support:.2f}  {claim.text}{stance}")
