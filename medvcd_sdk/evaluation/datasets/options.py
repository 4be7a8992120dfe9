"""The options of a multiple-choice question, from the many ways in which files write them."""

import re
from collections.abc import Collection
from string import ascii_lowercase, ascii_uppercase

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.tables import Row, cell_list, cell_text

_FIRST_LABEL = re.compile(r"(?<![^\s:?])\(?A([.:),])")
_SEPARATORS = (r"[,;|\n]\s*", r"\s")  # "Hepatitis B." holds no label if ", B." follows.
_COLUMN_STEMS = ("", "option_", "choice_", "option", "choice")


def read_options(cell: object, question: str = "") -> tuple[str, ...]:
    """The options in a list, a mapping of letters or one string, each as it is written.

    Labels are dropped only if the options open with A, B, C... in order.
    """
    cell = cell_list(cell)
    if isinstance(cell, dict):
        cell = [cell[letter] for letter in sorted(cell)]
    if isinstance(cell, list):
        texts = [cell_text(option) for option in cell]
    elif not (text := cell_text(cell)):
        return ()
    elif separator := next((mark for mark in "\n|" if mark in text), None):
        texts = text.split(separator)
    elif _FIRST_LABEL.match(text) and (labelled := split_labelled(text)) and all(labelled):
        return labelled
    else:
        texts = text.split(";" if ";" in text else ",")
    options = tuple(filter(None, map(str.strip, texts)))
    if options and options == tuple(ascii_uppercase[: len(options)]):
        return split_labelled(question) or options  # Only letters: the question spells them out.
    pairs = zip(ascii_uppercase, options, strict=False)
    labels = [re.match(rf"(?s)\(?{letter}[.:)]\s*(.+)", option) for letter, option in pairs]
    unlabelled = tuple(label[1] for label in labels if label)
    return unlabelled if len(unlabelled) == len(options) else options


def option_columns(present: Collection[str]) -> list[str]:
    """The columns that hold an option each: A, B..., "Choice A"..., or option_1..."""
    numbers = [str(number) for number in range(1, len(ascii_lowercase) + 1)]
    series = [[stem + letter for letter in ascii_lowercase] for stem in _COLUMN_STEMS]
    series += [[stem + number for number in numbers] for stem in _COLUMN_STEMS if stem]
    for names in series:
        if names[0] in present and names[1] in present:
            return names[: next((at for at, n in enumerate(names) if n not in present), None)]
    return []


def options_in_columns(row: Row, columns: list[str]) -> list[str]:
    """A row's options, from `option_columns`. Only the last ones may be empty."""
    cells = [row.text(column) for column in columns]
    while cells and not cells[-1]:
        cells.pop()
    if "" in cells:
        raise InputError(
            f"{row.where}: option {ascii_uppercase[cells.index('')]} is empty and a later one is "
            "not, which would shift their letters. Fill it."
        )
    return cells


def split_labelled(text: str) -> tuple[str, ...]:
    """The options in "A. CT, B. MRI" or "Which? (A) CT (B) MRI"; none if it has no labels."""
    first = _FIRST_LABEL.search(text)
    if first is None:
        return ()
    mark = "," if first[1] == "," else "[.:)]"
    options, rest = [], text[first.end() :]
    for letter in ascii_uppercase[1:]:
        labels = (re.search(rf"{before}\(?{letter}{mark}", rest) for before in _SEPARATORS)
        label = next(filter(None, labels), None)
        if label is None:
            break
        options.append(rest[: label.start()])
        rest = rest[label.end() :]
    return tuple(option.strip(" \t\n,;|") for option in [*options, rest]) if options else ()
