"""Reads a statement, such as "There is no effusion", against the yes/no question that it answers.

A clause counts only if it has the question's own terms, and a negation only if it governs them.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from medvcd_sdk.evaluation.metrics.replies.prose import DOUBT, REFUSAL, clauses, plain_text
from medvcd_sdk.evaluation.metrics.replies.wording import stem, words


def _stems(text: str) -> frozenset[str]:
    return frozenset(map(stem, text.split()))


_VERBS = "is are was were does do did has have can will"
_SEEN = _stems(
    "present seen see visible evident noted identified observed detected shown show depict reveal "
    "demonstrate indicate contain display appear seem visualized apparent there has have"
)
_COPULAS = _stems("is are was were s has have")
_ADVERBS = _stems("also still clearly indeed be been")
_EVIDENCE = _stems("evidence sign indication presence finding")
_FILLER = (
    _SEEN
    | _EVIDENCE
    | _stems(
        f"{_VERBS} be been being a an the any some this that these those it its they s in on of at "
        "to for with within by and or you i we image picture photo film patient located taken "
        "here answer based provided given"
    )
)
_LATE_NEGATIONS = _stems("not absent none negative nil")  # These may follow what they deny.
_NEGATIONS = _stems("no without neither never absence") | _LATE_NEGATIONS
# These cut a negation off from what follows: "no air in the effusion" denies no effusion.
_LINKS = _stems("is are was were in on at to from with within around near by the of")
# These make a mention something other than a finding: "the effusion has resolved".
_TURNS = _stems(
    "resolved resolution removed removal previous previously prior history risk mimic "
    "change increase decrease worsening improvement only evaluate assess check rule exclude "
    "can would should cause refers means typically usually generally often used question asks "
    "my non lack little nothing hardly less instead rather"
)
_GOVERNED = _stems("of for to than from that as the a an")
# These may govern a finding and leave it one: "a small amount of fluid".
_TRANSPARENT = _stems(
    "amount area degree section view case according due suggest confirm conclude "
    "indeed also clearly likely suggestive indicative"
)
_ELLIPSIS = re.compile(r"\bone\b|\bthere (?:is|are)(?: some)?(?: on| in|$)")
_OPPOSITES = {
    stem(asked): _stems(said)
    for asked, said in {
        "normal": "abnormal enlarged",
        "abnormal": "normal",
        "enlarged": "normal",
        "larger": "smaller",
        "smaller": "larger",
        "more": "fewer less",
        "fewer": "more",
        "longer": "shorter",
        "shorter": "longer",
        "left": "right",
        "right": "left",
        "upper": "lower",
        "lower": "upper higher",
        "higher": "lower",
        "greater": "less",
        "less": "greater more",
    }.items()
}
_START = re.compile(rf"(?:^|[,.:\n] ?)(?:{'|'.join(_VERBS.split())})\b")
_SETTING = re.compile(r" (?:in|on) (?:this|the) (?:\w+ )?(?:x-?ray|scan|ct|mri|radiograph|image)$")
_FREE_OF = re.compile(r"\b(?:free (?:of|from)|clear of|negative for|lacks?(?: of)?|no longer)\b")
_RELATION = re.compile(r"\b(?:than|above|below|behind|before|after|front|(?:left|right) of)\b")


class _Asked(NamedTuple):
    terms: tuple[str, ...]  # The stems that say what is asked, in order.
    stems: frozenset[str]  # All of its stems.
    ordered: bool  # It relates two things, so "A is above B" is not "B is above A".
    existence: bool  # It asks whether something is there.


def read(said: Sequence[str], question: str) -> str | None:
    """The verdict, if the clauses about the question agree, with no doubt before them."""
    asked = _asked(question)
    found: set[str] = set()
    qualified = affirmed = False
    for sentence in said:
        if not found and REFUSAL.search(sentence):
            return None
        if sentence.endswith("?") or _START.match(sentence):
            continue
        for clause in clauses(sentence):
            stems = _stems_of(clause)
            verdict = _clause(stems, asked)
            if verdict and _is_scattered(clause, stems, asked):
                verdict = ""
            if verdict == "yes" and _is_embedded(clause, asked):
                verdict = None
            if verdict is not None and (DOUBT.search(clause) or REFUSAL.search(clause)):
                verdict = None if found else ""
            if verdict == "" and not found:
                return None
            if verdict:
                found.add(verdict)
                qualified |= not set(stems) <= asked.stems | _FILLER | _NEGATIONS
            elif asked.existence and _NEGATIONS.isdisjoint(stems) and not _SEEN.isdisjoint(stems):
                affirmed |= asked.terms[-1] in stems or bool(_ELLIPSIS.search(clause))
    # "No large effusion, but a small one is seen" denies only the large one.
    if len(found) != 1 or (found == {"no"} and qualified and affirmed):
        return None
    return found.pop() if asked.terms or len(list(clauses(". ".join(said)))) == 1 else None


def is_about(topic: str, question: str) -> bool:
    """Whether a heading or a repeated question names what was asked, and little else."""
    asked, named = set(_asked(question).terms), set(_terms(_stems_of(topic)))
    return not asked or named <= asked or asked <= named


def _stems_of(text: str) -> list[str]:
    return list(map(stem, words(_FREE_OF.sub("no", text))))


def _terms(stems: Iterable[str]) -> list[str]:
    return [each for each in stems if each not in _FILLER]


@lru_cache(maxsize=1 << 14)
def _asked(question: str) -> _Asked:
    # A prompt can have a history before its question, and an instruction after it.
    text = plain_text(question).lower().replace("<image>", "").partition("?")[0].strip()
    text = re.split(r"\b(?:please|answer (?:with )?yes)\b", text)[0].rstrip(". ")
    starts = [found.start() for found in _START.finditer(text)]
    text = _SETTING.sub("", text[starts[-1] :] if starts else text.rpartition(". ")[2])
    stems = _stems_of(text)
    terms = tuple(_terms(stems))
    existence = bool(terms) and not (_SEEN | _EVIDENCE).isdisjoint(stems)
    return _Asked(terms, frozenset(stems), bool(_RELATION.search(text)), existence)


def _clause(stems: list[str], asked: _Asked) -> str | None:
    """The clause's verdict; None if it is about something else, and "" if it is unclear."""
    negations = [at for at, each in enumerate(stems) if each in _NEGATIONS]
    terms = [each for each in _terms(stems) if each not in _NEGATIONS]
    if not terms:  # "It is not" or "Not seen".
        return "no" if len(negations) == 1 and len(stems) > 1 else None
    turned = not _TURNS.isdisjoint(set(stems) - asked.stems)
    if not asked.terms:
        denies = len(negations) == 1 and stems[negations[0]] == "no" and negations[0] < 3
        return "no" if denies and not turned else None
    if not _NEGATIONS.isdisjoint(asked.stems):
        return "yes" if _terms(stems) == list(asked.terms) else None
    missing = set(asked.terms).difference(terms)
    if missing:
        return None if turned else _partial(stems, terms, missing, asked)
    if turned or (asked.ordered and not _in_order(asked.terms, terms)):
        return ""
    places = [stems.index(each) for each in asked.terms]
    governing = [at for at in negations if at < max(places) or stems[at] in _LATE_NEGATIONS]
    if len(governing) > 1:
        return ""
    if governing:
        return "no" if _governs(stems, governing[0], places) else ""
    return "yes" if _asserts(stems, max(places), len(terms) - len(asked.terms)) else None


def _asserts(stems: list[str], last: int, further_terms: int) -> bool:
    """False for a mere mention, as in "An effusion is a collection of fluid" or a file's name."""
    before, after = stems[:last], stems[last + 1 :]
    if not further_terms or not (_SEEN | _COPULAS).isdisjoint(before):
        return True
    verb = [each for each in after if each not in _COPULAS and each not in _ADVERBS][:1]
    if not verb or (verb[0] in _SEEN and "as" not in after[:2]):
        return True
    return _COPULAS.isdisjoint(after) and verb[0] in _LINKS and further_terms <= 3


def _is_scattered(clause: str, stems: list[str], asked: _Asked) -> bool:
    """Whether the terms, or they and the negation, belong to different items of a list.

    "No mass or effusion" denies both. "No mass, small effusion" does not.
    """
    items = re.split(r",| and ", clause)
    if len(items) == 1 or "and" in asked.stems:
        return False
    places = {each: at for at, each in enumerate(stems) if each in asked.terms}
    needed = set(places)
    if not re.search(r"\bn?or\b", clause):
        needed |= _NEGATIONS.intersection(stems[: max(places.values(), default=0)])
    return not any(needed.issubset(_stems_of(item)) for item in items)


def _is_embedded(clause: str, asked: _Asked) -> bool:
    """Whether another word governs the terms: "look for an effusion", "far from normal"."""
    items = (_stems_of(item) for item in clause.split(","))
    stems = next((item for item in items if asked.terms[-1] in item), [])
    before = stems[: max((at for at, each in enumerate(stems) if each in asked.terms), default=0)]
    return any(
        after in _GOVERNED and word not in _FILLER | _TRANSPARENT | asked.stems
        for word, after in pairwise(before)
    )


def _partial(stems: list[str], terms: list[str], missing: set[str], asked: _Asked) -> str | None:
    """With no effusion there is no left one either, and what is enlarged is not normal."""
    negations = [each for each in stems if each in _NEGATIONS]
    unseen = negations == ["no"] or (negations == ["not"] and not _SEEN.isdisjoint(stems))
    if unseen and asked.existence and _TURNS.isdisjoint(asked.stems):
        return "no" if set(terms) <= set(asked.terms) else None
    if not negations and not asked.existence and stems == [asked.terms[-1]]:
        return "yes"  # "Normal", to "Is the heart normal?".
    # A right effusion leaves open whether there is a left one.
    if not negations and len(missing) == 1 and not asked.existence:
        [term] = missing
        swapped = [term if each in _OPPOSITES.get(term, ()) else each for each in terms]
        return "no" if _in_order(asked.terms, swapped) else None
    return None


def _in_order(wanted: Sequence[str], terms: Sequence[str]) -> bool:
    rest = iter(terms)
    return all(each in rest for each in wanted)


def _governs(stems: list[str], negation: int, places: list[int]) -> bool:
    """Whether the negation denies the asked terms, which stand at `places`."""
    if negation > max(places):  # "The effusion is not seen", but not "is not large".
        return not _terms(stems[negation + 1 : negation + 3]) and (
            len(_terms(stems[max(places) + 1 : negation])) <= 2
        )
    between = stems[negation + 1 : min(at for at in places if at > negation)]
    last_link = max((at for at, each in enumerate(between) if each in _LINKS), default=0)
    return not _terms(between[:last_link]) or between[last_link - 1] in _EVIDENCE
