"""Where two answers differ: in what they claim, and in their words."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from operator import itemgetter

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.claims import Claim, Stance
from medvcd_sdk.claims.listing import findings_first
from medvcd_sdk.pages.marking import Span, gist

# A mark counts as a word, since "<5 mm" is not ">5 mm".
_WORD = re.compile(r"\w+(?:[.,'’]\w+)*|\S")
# Past this many words, common ones start no match: answers that loop would take cubic time.
_MATCHED_IN_FULL = 400
# Longer answers that differ in a greater share of their letters would be underlined all over.
_SHORT, _MOST_UNDERLINED = 120, 1 / 3


def only_in(answer: Answer, other: Answer) -> list[Claim]:
    """What `answer` claims and `other` does not, once each: findings first, denials last."""
    seen, found = set(map(gist, other.claims)), []
    for claim in sorted(answer.claims, key=findings_first):
        if claim.stance is not Stance.UNCHECKED and gist(claim) not in seen:
            seen.add(gist(claim))
            found.append(claim)
    return sorted(
        found, key=lambda claim: (findings_first(claim)[0], claim.stance is Stance.DENIED)
    )


def differences(first: str, second: str) -> tuple[list[Span], list[Span]]:
    """For each text, the spans of the words that the other lacks there. Case is no difference."""
    words = [list(_WORD.finditer(text)) for text in (first, second)]
    ours, theirs = ([word[0].casefold() for word in each] for each in words)
    matcher = SequenceMatcher(None, ours, theirs, autojunk=len(theirs) > _MATCHED_IN_FULL)
    changes = [
        ((start, end), (other_start, other_end))
        for kind, start, end, other_start, other_end in matcher.get_opcodes()
        if kind != "equal"
    ]

    def spans(side: int) -> Iterator[Span]:
        for start, end in map(itemgetter(side), changes):
            if start < end:
                yield words[side][start].start(), words[side][end - 1].end()

    return list(spans(0)), list(spans(1))


def are_few(spans: list[Span], text: str) -> bool:
    """Whether underlining these spans would still show where the text differs."""
    return sum(end - start for start, end in spans) <= max(_SHORT, _MOST_UNDERLINED * len(text))
