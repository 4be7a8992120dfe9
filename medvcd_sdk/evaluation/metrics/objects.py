"""Finds the objects that a text names, from a vocabulary such as CHAIR's `synonyms.txt`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.datasets.tables import read_text

_LETTERS = r"[^\W_](?:[^\W_]|[\u0300-\u036f])*"  # With any accents that are written apart.
_WORD = re.compile(rf"{_LETTERS}(?:-{_LETTERS})*")  # "Dog-like" is one word, and no dog.
_PLURAL_ENDINGS = {
    "man": "men",
    "child": "children",
    "mouse": "mice",
    "goose": "geese",
    "ife": "ives",
    "lf": "lves",
    "ief": "ieves",
}
# CHAIR's exceptions: before one of these nouns, the word names no object of its own.
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
_QUALIFIED = {
    "baby": _ANIMALS,
    "adult": _ANIMALS,
    "passenger": "jet train",
    "train": "track",
}


class Mention(NamedTuple):
    """An object's name, and where in the text it is mentioned: `text[start:end]`."""

    name: str
    start: int
    end: int


class Vocabulary:
    """Objects by name, each with the words and phrases that mean it."""

    def __init__(self, synonyms: Mapping[str, Iterable[str]]) -> None:
        self.names = frozenset(synonyms)
        listed = {_words(it): name for name in synonyms for it in synonyms[name] if _words(it)}
        # A listed word wins over another's plural.
        self._phrases = {_plural(words): name for words, name in listed.items()} | listed
        self._longest = max(map(len, self._phrases), default=0)
        qualified = [(word, noun) for word, nouns in _QUALIFIED.items() for noun in nouns.split()]
        self._qualified = {*qualified, *map(_plural, qualified)} - listed.keys()

    def find(self, text: str) -> list[Mention]:
        """Every mention, in order. The longest phrase wins, so a hot dog is no dog.

        As in CHAIR, negation is not read: "no dog" mentions a dog.
        """
        spans = list(_WORD.finditer(text))
        words = tuple(normalize("NFC", span[0].lower()) for span in spans)
        has_toilet = not {"toilet", "toilets"}.isdisjoint(words)
        found, at = [], 0
        while at < len(words):
            size = 1  # Of the run of words with only spaces between them.
            while size < max(2, self._longest) and at + size < len(words):
                if not text[spans[at + size - 1].end() : spans[at + size].start()].isspace():
                    break
                size += 1
            phrase = words[at : at + size]
            if phrase[:2] in self._qualified or (has_toilet and phrase[0] in ("seat", "seats")):
                phrase = ()
            while phrase and phrase not in self._phrases:
                phrase = phrase[:-1]
            if phrase:
                end = spans[at + len(phrase) - 1].end()
                found.append(Mention(self._phrases[phrase], spans[at].start(), end))
            at += len(phrase) or 1
        return found


def read_vocabulary(path: str | Path) -> Vocabulary:
    """Reads a line for each object: its name, then its synonyms, with commas between them.

    A name before a colon is not itself looked for: "remote: remote control".
    """
    path = Path(path).expanduser()
    synonyms: dict[str, list[str]] = {}
    owners: dict[tuple[str, ...], str] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        name, _, rest = line.lower().rpartition(":")
        if not (phrases := [each for each in re.split(r"[,;\t]", rest) if _words(each)]):
            continue
        name = object_name(name or phrases[0])
        synonyms.setdefault(name, []).extend(phrases)
        for words in map(_words, phrases):
            if owners.setdefault(words, name) != name:
                raise InputError(
                    f"{path.name}, line {number}: {' '.join(words)!r} also means "
                    f"{owners[words]!r}. Keep it on one line."
                )
    if not synonyms:
        raise InputError(f"{path.name} names no object. Write a line for each: dog, puppy, pup")
    return Vocabulary(synonyms)


def object_name(label: str) -> str:
    """A label as a vocabulary spells its names: lower-case words with single spaces."""
    return " ".join(_words(label))


def _words(phrase: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(normalize("NFC", phrase.lower())))


def _plural(words: tuple[str, ...]) -> tuple[str, ...]:
    *others, word = words
    for ending, plural in _PLURAL_ENDINGS.items():
        if word.endswith(ending):
            return (*others, word.removesuffix(ending) + plural)
    if re.search("[^aeiou]y$", word):
        return (*others, word[:-1] + "ies")
    return (*others, word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s"))
