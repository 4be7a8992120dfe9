"""Claims: the things that a text names, and what it says of each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from medvcd_sdk.claims.language import is_english
from medvcd_sdk.claims.phrases import find_phrases
from medvcd_sdk.claims.scope import Mention, find_mentions
from medvcd_sdk.claims.sentences import sentences
from medvcd_sdk.claims.words import Stance, Word, read_words, singular

_MOST_WORDS = 16  # Of a thing, which must fit a question.
_DEFINITE = ("the", "its", "his", "her", "their", "'s", "’s")


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One statement that a thing is, is not, or may be in the image."""

    text: str
    """The words as written, such as "small left pleural effusion"."""
    span: tuple[int, int]
    """Where `text` starts and ends, in characters."""
    thing: str
    """What to look for, in lower case, such as "pleural effusion". A denial or a hedge keeps
    all its qualifiers, since "no large effusion" allows a small one."""
    stance: Stance
    anchor: int
    """Where in the text the words of `thing` start: the place to go back to, to say otherwise."""
    attribute: bool = False
    """Whether it says how a thing is. "The heart is not enlarged" asserts the "heart", and
    its attribute "is not enlarged" denies an "enlarged heart"."""
    definite: bool = False
    """Whether the text takes it for granted: "the heart", "its tail", "the man's shirt"."""
    support: float = 0.0
    """How far the image bears the claim out, from 0 to 1; for a denial, the thing's absence.
    It ranks claims and is no probability. It is 0 until a model has checked the claim."""

    @property
    def doubtful(self) -> bool:
        """Whether its support is below a half."""
        return self.support < 0.5

    @property
    def head(self) -> str:
        """The last word of `thing`, in the singular, by which two mentions are of one thing."""
        return singular(self.thing.rpartition(" ")[2])


def find_claims(text: str, start: int = 0, end: int | None = None) -> list[Claim]:
    """The claims in `text[start:end]`, in order, with their spans in the whole of `text`.

    A claim can be checked once its sentence has ended, and no sooner: "effusion" may go on
    "is not seen". While a text is being written, pass each span that `sentences` gives.
    A sentence that is not English is one claim, whose stance is "unchecked".
    """
    claims: list[Claim] = []
    for first, last in sentences(text[:end], start):
        if not is_english(text, first, last):
            said = text[first:last].strip()
            first = text.index(said, first)
            span, stance = (first, first + len(said)), Stance.UNCHECKED
            claims.append(Claim(text=said, span=span, thing="", stance=stance, anchor=first))
            continue
        words = read_words(text, first, last)
        for mention in find_mentions(words, find_phrases(words)):
            claims += _claims_of(text, words, mention)
    return claims


def _claims_of(text: str, words: list[Word], mention: Mention) -> Iterator[Claim]:
    def claim(said: list[Word], thing: list[Word], stance: Stance) -> Claim:
        span = said[0].start, said[-1].end
        return Claim(
            text=text[slice(*span)],
            span=span,
            thing=re.sub(r" (?=[,'’])", "", " ".join(word.text for word in thing[-_MOST_WORDS:])),
            stance=stance,
            anchor=thing[0].start,
            attribute=thing[-1].end < span[0],
            definite=span[0] in definite,
        )

    definite = {
        words[phrase.first].start
        for phrase in mention.phrases
        if phrase.first and words[phrase.first - 1].text in _DEFINITE
    }
    named = [phrase for phrase in mention.phrases if phrase.name is not None]
    if not named:
        return
    whole = words[named[0].first : named[-1].end]
    if mention.stance is Stance.ASSERTED:
        for phrase in named:
            said, name = words[phrase.first : phrase.end], words[phrase.name : phrase.end]
            yield claim(said, name, mention.stance)
    elif mention.predicate is None:
        yield claim(whole, whole, mention.stance)
    if mention.predicate is not None:
        said = words[mention.end : mention.predicate + 1]
        yield claim(said, [said[-1], *whole], mention.predicate_stance)
