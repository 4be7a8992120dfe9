"""The options of a multiple-choice question, from the many ways in which files write them."""

import re
from string import ascii_uppercase

from medvcd_sdk.evaluation.datasets.tables import cell_list

_FIRST_LABEL = re.compile(r"(?<![^\s:?])\(?A([.:),])")
_SEPARATORS = (r"[,;|\n]\s*", r"\s")  # "Hepatitis B." holds no label if ", B." follows.


def read_options(cell: object, question: str = "") -> tuple[str, ...]:
    """Option texts without labels, from a list, a mapping of letters or one string."""
    cell = cell_list(cell)
    if isinstance(cell, dict):
        cell = [cell[letter] for letter in sorted(cell)]
    if isinstance(cell, list):
        texts = [str(option).strip() for option in cell if option not in (None, "")]
        labelled = split_labelled("\n".join(texts))
        return labelled if len(labelled) == len(texts) else tuple(texts)
    text = str(cell or "").strip()
    separator = next((mark for mark in "\n|;" if mark in text), ",")
    parts = tuple(part.strip() for part in text.split(separator) if part.strip())
    if parts and parts == tuple(ascii_uppercase[: len(parts)]):
        return split_labelled(question) or parts  # Only letters: the question spells them out.
    return split_labelled(text) or parts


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
