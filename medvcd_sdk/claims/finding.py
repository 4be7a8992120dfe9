"""Claims: the things that a text names, and what it says of each."""

from collections.abc import Iterator
from dataclasses import dataclass

from medvcd_sdk.claims.phrases import find_phrases
from medvcd_sdk.claims.scope import Mention, find_mentions
from medvcd_sdk.claims.sentences import sentences
from medvcd_sdk.claims.words import Stance, Word, read_words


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


def find_claims(text: str, start: int = 0, end: int | None = None) -> list[Claim]:
    """The claims in `text[start:end]`, in order, with their spans in the whole of `text`.

    A claim can be checked once its sentence has ended, and no sooner: "effusion" may go on
    "is not seen". While a text is being written, pass each span that `sentences` gives.
    """
    claims: list[Claim] = []
    for span in sentences(text[:end], start):
        words = read_words(text, *span)
        for mention in find_mentions(words, find_phrases(words)):
            claims += _claims_of(text, words, mention)
    return claims


def _claims_of(text: str, words: list[Word], mention: Mention) -> Iterator[Claim]:
    def claim(first: int, end: int, thing: list[Word]) -> Claim:
        span = words[first].start, words[end - 1].end
        name = " ".join(word.text for word in thing).replace(" ,", ",").replace(" '", "'")
        return Claim(text=text[slice(*span)], span=span, thing=name, stance=mention.stance)

    named = [phrase for phrase in mention.phrases if phrase.name is not None]
    if not named:
        return
    first = named[0].first
    if mention.predicate is not None and (len(named) == 1 or mention.stance != Stance.ASSERTED):
        thing = [words[mention.predicate], *words[first : named[-1].end]]
        yield claim(first, mention.predicate + 1, thing)
    elif mention.stance is Stance.ASSERTED:
        for phrase in named:
            yield claim(phrase.first, phrase.end, words[phrase.name : phrase.end])
    else:
        yield claim(first, named[-1].end, words[first : named[-1].end])
