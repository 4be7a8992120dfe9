"""A text as a reader sees it: cut at what to doubt, and with its claims listed by verdict."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

from medvcd_sdk.claims import Claim
from medvcd_sdk.claims.listing import findings_first

Span = tuple[int, int]


class Passage(NamedTuple):
    """A stretch of a text that lies in one flagged claim, or in none."""

    withheld: Sequence[int]
    """The indices in `Marked.withheld` of the claims that would have stood at its start."""
    flagged: int | None
    """Its claim's index in `Marked.doubtful + Marked.unchecked`."""
    runs: Sequence[tuple[str, bool]]
    """Its text in pieces, each with whether it is underlined."""


@dataclass(frozen=True, repr=False)
class MarkedText:
    """One text and its claims, arranged for a page: findings first, then the weakest."""

    passages: list[Passage]
    doubtful: list[Claim]
    uncertain: list[Claim]
    passed: list[Claim]
    uncalibrated: list[Claim]
    unchecked: list[Claim]
    withheld: list[Claim]


def mark(
    text: str,
    claims: Sequence[Claim],
    vetoed: Sequence[Claim] = (),
    underlined: Sequence[Span] = (),
) -> MarkedText:
    """Cut `text` at its doubtful, unchecked and withheld claims, and at the `underlined` spans."""
    weakest: dict[Hashable, Claim] = {}  # Each statement is listed once.
    for claim in sorted(claims, key=findings_first):
        weakest.setdefault(statement(claim), claim)
    doubtful, uncertain, passed, uncalibrated, unchecked = (
        [claim for claim in weakest.values() if claim.verdict == verdict]
        for verdict in ("doubtful", "uncertain", "passed", "not calibrated", "unchecked")
    )
    flagged = {statement(claim): index for index, claim in enumerate(doubtful + unchecked)}
    said = set(map(gist, claims))  # What was said after all, in other words, is not withheld.
    withheld = sorted((each for each in vetoed if gist(each) not in said), key=attrgetter("span"))
    gaps = defaultdict(list)
    for index, claim in enumerate(withheld):
        gaps[_start_of_word(text, claim.span[0])].append(index)

    letters = [*text, ""]  # A claim may be withheld at the very end.
    flags: list[int | None] = [None] * len(letters)
    lined = [False] * len(letters)
    # Where two claims overlap, the shorter is painted last, so that both show.
    for claim in sorted(claims, key=lambda claim: -len(claim.text)):
        if statement(claim) in flagged:
            start, end = claim.span
            flags[start:end] = [flagged[statement(claim)]] * (end - start)
    for start, end in underlined:
        lined[start:end] = [True] * (end - start)

    stretches = list(accumulate(int(place in gaps) for place in range(len(letters))))
    passages = []
    for _, group in groupby(range(len(letters)), lambda place: (stretches[place], flags[place])):
        places = list(group)
        runs = [
            ("".join(letters[place] for place in run), is_lined)
            for is_lined, run in groupby(places, lined.__getitem__)
        ]
        passages.append(Passage(gaps.get(places[0], []), flags[places[0]], runs))
    return MarkedText(passages, doubtful, uncertain, passed, uncalibrated, unchecked, withheld)


def statement(claim: Claim) -> tuple[str, str | None, str]:
    """What the claims have in common that a page lists as one."""
    return claim.thing, claim.side, claim.stance.value


def gist(claim: Claim) -> Hashable:
    """What two claims have in common if they say the same, in any words."""
    return claim.finding or claim.thing, claim.side, claim.size, claim.stance


def _start_of_word(text: str, place: int) -> int:
    """A withheld claim's place is only rough, since the text around it was written again."""
    place = min(place, len(text))
    while text[place : place + 1].strip() and text[place - 1 : place].strip():
        place -= 1
    return place
