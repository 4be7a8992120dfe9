"""Checks each sentence's claims as it ends, and has the model choose an unsupported noun again."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from medvcd_sdk.checking.questions import Phrasing, Probe, inquire, shared_length
from medvcd_sdk.checking.support import SupportSignals
from medvcd_sdk.claims import Claim, Kind, Stance, Synonyms, find_claims, sentences
from medvcd_sdk.claims.prose import Prose
from medvcd_sdk.claims.words import plural, read_words
from medvcd_sdk.plugin.review import Draft, Examination, Reviewer, Verdict
from medvcd_sdk.thoughts import reply_start

# "Yes, a mass" or "B. Pneumonia": another noun would contradict the answer.
_CLOSED = re.compile(r"\W*(?:(?i:answer:)\W*)?(?:(?i:yes|no)\s?(?:[.,;:!*]|$)|[A-H][.):])")
_OPEN_WORD = re.compile(r"[\w-]{1,64}$")
_LEAD_IN = re.compile(r"(?:\w{1,32}|,) ?(?:(?:a|an|the|some|several) )?$")
_VERBS = ("be", "have", "verb_s")
_TRIES = 2  # At one noun. After these the word that leads to it is taken back.


class Rules(NamedTuple):
    """The settings of `medvcd-grounded` that its check follows."""

    calibrated: Collection[Kind]
    veto_below: float
    budget: float
    check_every: int
    synonyms: Synonyms | None

    def can_veto(self, claim: Claim) -> bool:
        """Only a thing that is brought up outright. "The heart" must not become another organ."""
        outright = claim.stance is Stance.ASSERTED and not claim.attribute and not claim.definite
        return outright and claim.kind in self.calibrated


@dataclass
class _Rewrite:
    """A sentence as it stood before its first veto."""

    tokens: Sequence[int]
    claims: Sequence[Claim]
    withheld: int
    """How many claims had been withheld by then."""
    since: int
    """Where in the text its new words start."""


class _Answer:
    """One row's answer, and what has been learnt and withheld while it was written."""

    def __init__(self, phrasing: Phrasing, rules: Rules) -> None:
        self._phrasing, self._rules = phrasing, rules
        self._find = partial(find_claims, synonyms=rules.synonyms)
        self.signals = SupportSignals(calibrated=rules.calibrated)
        self.claims: list[Claim] = []
        self.withheld: list[Claim] = []
        self._vetoed: set[str] = set()
        self._tokens: Sequence[int] = ()
        self._ends: list[int] = []
        """Where each token ends in the text."""
        self._text, self._read = "", 0
        """The text, and the end of its last accepted sentence."""
        self._until: int | None = None
        """The end of the sentences that are due, or None if only a new noun is."""
        self._rewrite: _Rewrite | None = None
        self._retry: int | None = None
        """Where a new noun starts that can be judged before its sentence ends."""
        self._restored = 0
        """How many tokens were dictated back, none of which is vetoed again."""
        self._tries: Counter[int] = Counter()
        self._spent = 0

    def follow(self, draft: Draft) -> None:
        """Catch up with the draft's tokens."""
        same = shared_length(self._tokens, draft.tokens)
        self._tokens = tuple(draft.tokens)
        del self._ends[same:]
        kept = self._ends[-1] if self._ends else 0
        self._text = self._phrasing.decode(self._tokens)
        lengths = range(same + 1, len(self._tokens))
        self._ends += [len(self._phrasing.decode(self._tokens[:length])) for length in lengths]
        self._ends += [len(self._text)] * (same < len(self._tokens))
        if kept < self._read:  # The caller's own processor has overruled an accepted token.
            ended = sentences(self._text[:kept], finished=False)
            self._read, self._rewrite, self._retry = (
                max((e for _, e in ended), default=0),
                None,
                None,
            )

    def due(self, draft: Draft) -> list[Claim] | None:
        """The claims that can be judged now, or None if it is too early."""
        ended = sentences(self._text, self._read, finished=draft.ended)
        self._until = max((end for _, end in ended), default=None)
        if self._until is not None:
            return self._find(self._text, self._read, self._until)
        if self._retry is not None:
            whole = _OPEN_WORD.sub("", self._text)
            new = [claim for claim in self._find(whole, self._read) if claim.span[1] > self._retry]
            if new and whole[new[0].span[1] :].strip():
                in_place, self._retry = new[0].span[0] <= self._retry + 1, None
                return new[:1] if in_place else None
        return None

    def judge(self, draft: Draft, claims: list[Claim]) -> Verdict:
        """Veto the first of the due claims that fails and safely can go, or else accept them."""
        if self._until is not None and (undone := self._undo_a_changed_stance(draft, claims)):
            return undone
        for claim in filter(self._rules.can_veto, claims):
            checked = self.signals.checked(claim, self._fall(draft, claim))
            if checked.support >= self._rules.veto_below:
                self.signals.note_dependence(claim, self._fall(draft, claim))
            elif veto := self._veto(draft, checked, claims):
                return veto
        if self._until is None:
            return Verdict(draft.settled)
        self._read, self._rewrite, self._retry = self._until, None, None
        return Verdict(self._token_at(self._read))

    def all_claims(self) -> list[Claim]:
        """Those of the whole text."""
        return self._find(self._text)

    def close(self, draft: Draft, claims: Sequence[Claim]) -> None:
        """Give each claim its support. A thing that was said after all is not withheld."""
        for claim in claims:
            self.signals.note_dependence(claim, self._fall(draft, claim))
        self.claims = list(map(self.signals.checked, claims))
        said = {(claim.text, claim.stance) for claim in claims}
        unsaid = [each for each in self.withheld if (each.text, each.stance) not in said]
        # One that was vetoed has its support; one that only followed it has none yet.
        self.withheld = list(
            {
                each.text: each if each.support else self.signals.checked(each)
                for each in sorted(unsaid, key=lambda each: bool(each.support))
            }.values()
        )
        self.withheld.sort(key=lambda each: (each.span, each.support))

    def _token_at(self, character: int) -> int:
        return bisect_right(self._ends, character)

    def _fall(self, draft: Draft, claim: Claim) -> float:
        start, end = claim.span
        return sum(draft.falls[self._token_at(start) : self._token_at(end - 1) + 1])

    def _veto(self, draft: Draft, claim: Claim, claims: Sequence[Claim]) -> Verdict | None:
        noun = at = self._token_at(claim.anchor)
        if self._tries[noun] >= _TRIES:
            lead = _LEAD_IN.search(self._text, max(self._read, claim.span[0] - 64), claim.span[0])
            at = self._token_at(lead.start() if lead else claim.span[0])
        cut, cost = self._ends[at - 1] if at else 0, len(draft.tokens) - at
        lost = [each for each in claims if each.span[1] > cut and each.span != claim.span]
        if (
            at < max(draft.settled, self._restored)
            or self._spent + cost > self._rules.budget * draft.most
            or any(each.stance is not Stance.ASSERTED for each in lost)
            or any(each.kind not in (*self._rules.calibrated, Kind.ANATOMY) for each in lost)
            or _CLOSED.match(self._text, reply_start(self._text))
        ):
            return None
        self._spent += cost
        self._tries = Counter({place: n for place, n in self._tries.items() if place <= at})
        self._tries[at] += 1
        rewrite = self._rewrite or _Rewrite(self._tokens, claims, len(self.withheld), cut)
        self._rewrite = replace(rewrite, since=min(rewrite.since, cut))
        self.withheld += [replace(each, span=(cut, cut), anchor=cut) for each in (claim, *lost)]
        # Before its verb, a noun may yet go on "is not seen".
        told = any(
            word.role in _VERBS for word in read_words(Prose.of(self._text, self._read, cut))
        )
        self._retry = cut if at == noun and told else None
        self._vetoed.add(claim.head)
        return Verdict(draft.settled, at, self._forms() if at == noun else ())

    def _forms(self) -> list[int]:
        """The nouns vetoed so far, in each form that is one token."""
        words = [form for head in self._vetoed for form in (head, plural(head), head.title())]
        return [spelt[0] for spelt in map(self._phrasing.word, words) if len(spelt) == 1]

    def _undo_a_changed_stance(self, draft: Draft, claims: Sequence[Claim]) -> Verdict | None:
        """Put the first wording back if the new one denies or hedges where that asserted, or the
        reverse. Its doubtful claim then stays, with its low support."""
        if not (rewrite := self._rewrite):
            return None
        before = {(claim.head, claim.stance) for claim in rewrite.claims}
        named = {head for head, _ in before}
        new = [claim for claim in claims if claim.span[1] > rewrite.since]
        if all(claim.stance is Stance.ASSERTED for claim in new[:1]) and not any(
            claim.head in named and (claim.head, claim.stance) not in before for claim in claims
        ):
            return None
        at = shared_length(rewrite.tokens, self._tokens)
        if not draft.settled <= at < min(len(rewrite.tokens), len(self._tokens)):
            return None
        del self.withheld[rewrite.withheld :]
        self._restored, self._rewrite, self._retry = len(rewrite.tokens), None, None
        return Verdict(draft.settled, at, dictated=rewrite.tokens[at:])


class ClaimReviewer(Reviewer):
    """The check of `medvcd-grounded`."""

    def __init__(self, examination: Examination, phrasing: Phrasing, rules: Rules) -> None:
        self._examination, self._phrasing, self._rules = examination, phrasing, rules
        self._question = phrasing.on_prefix(examination)
        self._answers: defaultdict[int, _Answer] = defaultdict(partial(_Answer, phrasing, rules))

    def review(self, drafts: Sequence[Draft], step: int) -> list[Verdict]:
        if not self._rules.calibrated:  # Nothing can be taken back, so nothing need wait.
            return [Verdict(len(draft.tokens)) for draft in drafts]
        due = {}
        for draft in drafts:
            answer = self._answers[draft.row]
            answer.follow(draft)
            checks = draft.ended or step % self._rules.check_every == 0
            if checks and (claims := answer.due(draft)) is not None:
                due[draft.row] = claims
        self._inquire({row: list(filter(self._rules.can_veto, due[row])) for row in due})
        return [
            self._answers[draft.row].judge(draft, due[draft.row])
            if draft.row in due
            else Verdict(draft.settled)
            for draft in drafts
        ]

    def finish(self, drafts: Sequence[Draft]) -> None:
        claims = {}
        for draft in drafts:
            self._answers[draft.row].follow(draft)
            claims[draft.row] = self._answers[draft.row].all_claims()
        self._inquire({row: claims[row] + self._answers[row].withheld for row in claims})
        for draft in drafts:
            self._answers[draft.row].close(draft, claims[draft.row])

    def findings(self, row: int) -> tuple[Sequence[Claim], Sequence[Claim]]:
        return self._answers[row].claims, self._answers[row].withheld

    def _inquire(self, claims: dict[int, list[Claim]]) -> None:
        cases = {row: (self._answers[row].signals, claims[row]) for row in claims}
        inquire(self._phrasing, self._ask, cases)

    def _ask(self, probes: Sequence[Probe]) -> Sequence[float]:
        return self._examination.ask(list(map(self._question, probes)))
