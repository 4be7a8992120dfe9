"""The probability of each of a question's choices."""

from collections.abc import Mapping, Sequence, Sized
from numbers import Real

import torch

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.vlm.text import Text

Tokens = tuple[int, ...]
MOST_CHOICES = 1000


def check_choices(choices: Sequence[str]) -> None:
    if (
        isinstance(choices, str)
        or not isinstance(choices, Sized)
        or not 2 <= len(choices) <= MOST_CHOICES
    ):
        raise InputError(f"`choices` must be a list of 2 to {MOST_CHOICES} strings.")
    if len({str(choice).strip().casefold() for choice in choices}) < len(choices):
        raise InputError("Two choices differ only in case or spacing. Keep one of them.")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise OptionError(f"threshold={threshold!r} is outside [0, 1]; for 80% pass 0.8.")


def spellings(text: Text, choices: Sequence[str]) -> dict[str, set[Tokens]]:
    """The ways that a reply may start with each choice: as given or capitalised, after a space."""
    check_choices(choices)
    found = {}
    for choice in choices:
        word = text.defuse(choice).strip()
        cases = {word, word[0].upper() + word[1:]}
        ways = {text.ids(space + case) for case in cases for space in ("", " ")}
        # SentencePiece adds a space of its own, and no reply starts with two.
        found[choice] = {ids for ids in ways if not (ids[1:] in ways and text.spaced(ids[1]))}
    if len(set().union(*found.values())) < sum(map(len, found.values())):
        raise InputError("The tokenizer cannot tell two of the choices apart. Reword one.")
    return found


def choice_probabilities(
    ways: Mapping[str, set[Tokens]], log_probability: Mapping[Tokens, float]
) -> dict[str, float]:
    paths = sorted((ids for spelt in ways.values() for ids in spelt), key=len, reverse=True)
    logs = torch.tensor([log_probability[ids] for ids in paths], dtype=torch.float64)
    mass = dict(zip(paths, logs.softmax(0).tolist(), strict=True))
    # A reply that goes on to "left lung" is not also the choice "left".
    for ids in paths:
        for length in range(1, len(ids)):
            if ids[:length] in mass:
                mass[ids[:length]] = max(0.0, mass[ids[:length]] - mass[ids])
    total = sum(mass.values())
    return {choice: sum(mass[ids] for ids in spelt) / total for choice, spelt in ways.items()}
