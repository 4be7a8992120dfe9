"""What won, in one sentence that allows for noise, many comparisons and the controls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

from medvcd_sdk.evaluation.metrics.closed import majority_accuracy
from medvcd_sdk.evaluation.metrics.metric import Figure
from medvcd_sdk.evaluation.metrics.statistics import Estimate, holm
from medvcd_sdk.evaluation.report.comparison import (
    DatasetComparison,
    PooledArm,
    explains,
    paired_differences,
)
from medvcd_sdk.evaluation.report.labels import number, with_interval
from medvcd_sdk.evaluation.scores import Scores

_CUTOFF = "cutoff"
CONTROLS = (_CUTOFF, "yes-bias")  # By name, since importing the methods would import torch.
GAIN, LOSS, UNCLEAR = "gain", "loss", "no clear change"
_LEVEL = 0.05


@dataclass(frozen=True)
class Verdicts:
    """The report's first sentence, the sentences under each study, and a word on each method."""

    headline: str
    sentences: dict[DatasetComparison, list[str]]
    words: dict[PooledArm, str]


@dataclass(frozen=True)
class _Outcome:
    study: DatasetComparison
    model: str
    sentence: str
    winner: str | None = None
    is_contest: bool = True


def decide(scores: Scores, studies: Sequence[DatasetComparison]) -> Verdicts:
    """Judge each study by its main metric. Every comparison in the report counts as one test."""
    gains = {arm: gain for study in studies for arm in study.arms if (gain := study.gain(arm))}
    rankings = [study for study in studies if not any(arm in gains for arm in study.arms)]
    # The top two of a ranking were picked from all its pairs, so each pair counts.
    pairs = sum(comb(len(study.arms), 2) for study in rankings)
    adjusted = holm([_p(gain) for gain in gains.values()] + [1] * pairs)
    clear = {arm for arm, p in zip(gains, adjusted, strict=False) if p < _LEVEL}
    words: dict[PooledArm, str] = {}
    outcomes = []
    for study in studies:
        contest = _Contest(scores, study, clear, len(adjusted))
        compared = [arm for arm in study.arms if arm in gains]
        words |= {arm: contest.word(arm) for arm in compared}
        for model in dict.fromkeys(arm.first.model for arm in compared):
            peers = {arm: gains[arm] for arm in compared if arm.first.model == model}
            outcomes.append(contest.against_plain(peers, words))
        if not compared:
            outcomes.append(contest.ranking())
    if len(outcomes) == 1:
        return Verdicts(outcomes[0].sentence, {studies[0]: []}, words)
    sentences: dict[DatasetComparison, list[str]] = {study: [] for study in studies}
    for outcome in outcomes:
        prefix = f"{outcome.model}. " if outcome.model and outcome.study.many_models else ""
        sentences[outcome.study].append(prefix + outcome.sentence)
    return Verdicts(_overall(outcomes, len(adjusted)), sentences, words)


@dataclass(frozen=True)
class _Contest:
    scores: Scores
    study: DatasetComparison
    clear: set[PooledArm]  # Those whose difference from plain decoding is beyond noise.
    tests: int

    def word(self, arm: PooledArm) -> str:
        gain = self.study.gain(arm)
        if gain is None or arm not in self.clear:
            found = UNCLEAR
        else:
            found = GAIN if self.study.sign * gain.value > 0 else LOSS
        if arm.first.family in CONTROLS:
            return f"{found}; a control"
        if self.study.metric in arm.flagged:
            return f"{found}; yes-rate shift"
        if found == GAIN and (control := self._matching_control(arm)):
            return f"{found}; matched by {control.first.method}"
        return found

    def against_plain(
        self, gains: dict[PooledArm, Estimate], words: dict[PooledArm, str]
    ) -> _Outcome:
        # Controls come last, so that one is named only if there is nothing else.
        ranked = sorted(
            gains,
            key=lambda arm: (arm.first.family in CONTROLS, -self.study.sign * gains[arm].value),
        )
        winners = [arm for arm in ranked if words[arm] == GAIN]
        explained = [arm for arm in ranked if words[arm].startswith(GAIN)]
        best = (winners or explained or ranked)[0]
        name, gain, about = best.first.method, gains[best], self.study.about
        moved = f"changed {about.label} by {_points(about, gain)}"
        plain = self.study.plain_name(best)
        if winners:
            rivals = [arm for arm in ranked if arm is not best and arm.first.family not in CONTROLS]
            sentence = f"{name} beat {plain}: it {moved}, which is beyond noise{self._allowing()}"
            sentence += self._reservations(best, [*rivals[:1], *self._other_plains(best)])
            return _Outcome(self.study, best.first.model, sentence + ".", name)
        if not explained:
            name = f"the best, {name}," if len(ranked) > 1 else name
            reason = self._noise(gain, words[best].startswith(LOSS))
        elif best.first.family in CONTROLS:
            reason = "but it is a control that never looks at the image"
        elif self.study.metric not in best.flagged and (control := self._matching_control(best)):
            reason = f"but the control {control.first.method} gives at least half of that"
        else:
            reason = "but a constant lean towards yes or no gives at least half of that"
        sentence = f"No method won against {plain}: {name} {moved}, {reason}."
        return _Outcome(self.study, best.first.model, sentence)

    def ranking(self) -> _Outcome:
        """Without plain decoding to compare with, the best is held against the second best."""
        study = self.study
        scored = [arm for arm in study.arms if study.metric in arm.estimates]
        if not scored:
            return _Outcome(study, "", "No metric could be computed.", is_contest=False)
        about = study.about
        best, *rest = sorted(
            scored, key=lambda arm: -study.sign * arm.estimates[study.metric].value
        )
        name, value = study.name(best), with_interval(about, best.estimates[study.metric], unit="%")
        lead = self._lead(best, rest[0]) if rest else None
        if lead is None:
            lacking = "the next best answered none of its items" if rest else "it stands alone"
            sentence = f"Nothing is compared: {name} has {about.label} {value}, and {lacking}."
            return _Outcome(study, "", sentence, is_contest=False)
        gap = f"differs from {study.name(rest[0])} in {about.label} by {_points(about, lead)}"
        is_clear = _p(lead) * self.tests < _LEVEL
        if best.first.family in CONTROLS:
            return _Outcome(study, "", f"Nothing won: the best, {name}, is a control.")
        if is_clear and study.sign * lead.value > 0:
            sentence = f"{name} won: it {gap}, which is beyond noise{self._allowing()}"
            return _Outcome(study, "", f"{sentence}{self._reservations(best, [])}.", name)
        sentence = f"Nothing won: the best, {name}, {gap}, {self._noise(lead, is_clear)}."
        return _Outcome(study, "", sentence)

    def _allowing(self) -> str:
        return f" after allowing for {self.tests} comparisons" if self.tests > 1 else ""

    def _noise(self, gain: Estimate, is_loss: bool) -> str:
        if is_loss:
            return "which is clearly worse"
        if gain.p is None:
            return "and there is too little to tell it from noise"
        return "which is within noise" + (self._allowing() if gain.p < _LEVEL else "")

    def _reservations(self, best: PooledArm, rivals: Sequence[PooledArm]) -> str:
        found = []
        for rival in rivals:
            lead = self._lead(best, rival)
            if lead is None or _p(lead) >= _LEVEL or self.study.sign * lead.value < 0:
                is_plain = rival.first.family == "plain"
                name = self.study.plain_name(rival) if is_plain else rival.first.method
                found.append(f"it is not clearly ahead of {name}")
        if self.study.metric == "accuracy":
            if best.estimates["accuracy"].value <= (majority := majority_accuracy(best.marks)):
                share = number(self.study.about, majority)
                found.append(f"always giving the commonest answer does as well ({share}%)")
        elif self.study.sign < 0 and best.comparison:  # Saying less lowers any count of errors.
            for name, change in best.comparison.differences.items():
                if name.endswith("recall") and change.value < 0 and _p(change) < _LEVEL:
                    about = self.study.abouts[name]
                    found.append(f"{about.label} fell by {number(about, -change.value)} points")
                    break
        return f", though {' and '.join(found)}" if found else ""

    def _other_plains(self, arm: PooledArm) -> list[PooledArm]:
        """A search that harms plain decoding is easy to beat, so the others are asked too."""
        return [
            other
            for other in self.study.arms
            if (other.first.family, other.first.model) == ("plain", arm.first.model)
            and other.first.search != arm.first.search
        ]

    def _matching_control(self, arm: PooledArm) -> PooledArm | None:
        gain, sign = self.study.gain(arm), self.study.sign
        bias = arm.comparison.yes_bias.get(self.study.metric) if arm.comparison else None
        # A lean cannot account for a gain that was made without one.
        controls = (_CUTOFF,) if bias and not bias.is_shift else CONTROLS
        for control in self.study.arms:
            alike = (control.first.model, control.first.search) == (
                arm.first.model,
                arm.first.search,
            )
            if gain and alike and control.first.family in controls:
                lead = self._lead(arm, control) if sign > 0 else self._lead(control, arm)
                if lead and explains(sign * gain.value, lead):
                    return control
        return None

    def _lead(self, arm: PooledArm, other: PooledArm) -> Estimate | None:
        return paired_differences(self.scores, arm.records, other.records).get(self.study.metric)


def _overall(outcomes: Sequence[_Outcome], tests: int) -> str:
    contests = sum(outcome.is_contest for outcome in outcomes)
    if not contests:
        return "Nothing is compared: no two methods answered the same items."
    settings = f"{contests} setting{'s' * (contests > 1)} of model and dataset"
    allowing = f"after allowing for noise and {tests} comparison{'s' * (tests > 1)}"
    wins = Counter(outcome.winner for outcome in outcomes if outcome.winner)
    if not wins:
        return f"Nothing won in {settings}, {allowing}."
    (leader, most), *rest = wins.most_common(3)
    others = wins.total() - most - sum(count for _, count in rest)
    tally = [f"{name} in {count}" for name, count in rest] + [f"others in {others}"] * bool(others)
    return ", ".join([f"{leader} won in {most} of {settings}", *tally, allowing]) + "."


def _points(about: Figure, change: Estimate) -> str:
    return with_interval(about, change, "+", " points")


def _p(change: Estimate) -> float:
    return 1 if change.p is None else change.p
