"""Noun phrases, and which of them name something that an image can show."""

import re
from dataclasses import dataclass

from medvcd_sdk.claims.abstract import is_abstract
from medvcd_sdk.claims.words import NOUNS, Word

# Adjectives that say what kind of thing it is, as in "pleural effusion", and not how it looks.
_OF_KIND = re.compile(
    r".{3}(?:al|ic|iac|ary|lar|ous|ative|ing)$"
    r"|^(?:bony|enlarged|calcified|fractured|free|soft|foreign|loose|hot|remote|stuffed)$"
)
# Abstract alone, but a finding with an adjective: "degenerative changes".
_NEED_A_KIND = ("change", "changes", "structure", "structures", "process", "findings")


@dataclass(frozen=True, slots=True)
class Phrase:
    """A noun with the words that qualify it: `words[first:end]` of its sentence."""

    first: int
    end: int
    name: int | None
    """Where the bare name starts, as "pleural effusion" does in "small left pleural effusion".
    None if the phrase names nothing to look for, like "evidence" or "the background"."""


def find_phrases(words: list[Word]) -> list[Phrase]:
    """The noun phrases of a sentence, in order."""
    phrases = []
    first = end = 0
    for index, word in enumerate([*words, Word("", 0, 0, "edge")]):
        if end > first and (word.role not in NOUNS or words[index - 1].role == "plural"):
            # "Soft tissue" and "left lower lobe calcified granuloma" go on after a noun.
            goes_on = word.role == "adjective" and words[index - 1].role == "noun"
            if not goes_on:
                phrases.append(Phrase(first, end, _name(words, first, end)))
                first = end = index
        if word.role in NOUNS:
            end = index + 1
        elif word.role != "adjective" and not _joins_adjectives(words, first, index):
            first = index + 1
    return phrases


def _joins_adjectives(words: list[Word], first: int, index: int) -> bool:
    """As in "acute, displaced fracture", but not in "is normal and small effusion"."""
    return (
        first < index < len(words) - 1
        and words[index].role in ("link", "verb_ed")
        and words[index - 1].role in ("adjective", "link")
        and words[index + 1].role in ("adjective", "verb_ed", *NOUNS)
        and not (
            first and words[first - 1].role in ("be", "adverb") and not _after_there(words, first)
        )
        and not (first and words[first - 1].text == "not")
    )


def _after_there(words: list[Word], first: int) -> bool:
    return first > 1 and words[first - 2].text == "there"


def _name(words: list[Word], first: int, end: int) -> int | None:
    start = end - 1
    while start > first and (
        words[start - 1].role in NOUNS or _OF_KIND.search(words[start - 1].text)
    ):
        start -= 1
    concrete = [index for index in range(start, end) if not is_abstract(words[index].text)]
    if concrete and (words[concrete[-1]].role in NOUNS or words[end - 1].text in _NEED_A_KIND):
        return concrete[0]
    return None
