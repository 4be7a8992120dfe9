"""From the measured cases to a calibration, and to what its page says of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from medvcd_sdk.calibration import Calibration, Thresholds
from medvcd_sdk.checking.identity import weights_sample
from medvcd_sdk.claims import Stance, Synonyms, find_claims
from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.calibrating import fitting
from medvcd_sdk.evaluation.calibrating.cases import Case, Cases, stated_in, truth_of
from medvcd_sdk.evaluation.calibrating.measuring import Measured, Measurer
from medvcd_sdk.evaluation.calibrating.thresholds import (
    HeldOutClaim,
    after_revision,
    choose_revision,
    least_support,
)
from medvcd_sdk.evaluation.items import seed_from
from medvcd_sdk.plugin.witness import Floats

FEWEST_TRAIN, FEWEST_HELD_OUT = 20, 8
"""How many patients must have a finding, and how many must lack it."""
_MOST_FINDINGS = 128
_CLEAR = 1.645  # Standard errors above chance, for 95% on one side.


class FindingAccuracy(NamedTuple):
    """How well one finding is seen on the held-out cases."""

    finding: str
    cases: int
    """How many of them have it."""
    auroc: float
    error: float
    alone: Sequence[float]
    """Each witness's own AUROC."""

    @property
    def is_clear(self) -> bool:
        """Whether it is seen better than by chance."""
        return self.auroc - _CLEAR * self.error > 0.5


class FindingCounts(NamedTuple):
    """How many of the findings that some reports state are true and false."""

    true: int
    false: int


@dataclass(frozen=True, repr=False)
class CalibrationFit:
    """A calibration, and how it does on the held-out cases."""

    calibration: Calibration
    sights: list[FindingAccuracy]
    chances: Floats
    """(cases, findings), each fitted without its own patient."""
    truth: Floats
    before: FindingCounts
    after: FindingCounts
    """The model's reports, without and with revision."""


def common_findings(cases: Cases) -> tuple[list[str], list[tuple[str, int]]]:
    """The findings that enough patients have and lack; and the others, with their patients."""
    train, held_out = _patients_with(cases.train), _patients_with(cases.holdout)
    totals = [len({each.patient for each in side}) for side in (cases.train, cases.holdout)]
    common = [
        name
        for name, count in train.most_common()
        if count >= FEWEST_TRAIN
        and held_out[name] >= FEWEST_HELD_OUT
        and _patients_without(cases.train, name) >= FEWEST_TRAIN
        and _patients_without(cases.holdout, name) >= FEWEST_HELD_OUT
    ][:_MOST_FINDINGS]
    if not common:
        raise InputError(
            f"No finding is common enough to judge: {FEWEST_TRAIN} patients for training and "
            f"{FEWEST_HELD_OUT} held-out ones must have it, and as many lack it. There are "
            f"{totals[0]} and {totals[1]} patients in all. Give more cases, in English."
        )
    rare = [pair for pair in (train + held_out).most_common() if pair[0] not in common]
    return sorted(common), rare


def _patients_with(cases: Sequence[Case]) -> Counter[str]:
    pairs = {(name, c.patient) for c in cases for name, there in c.truth.items() if there == 1}
    return Counter(name for name, _ in sorted(pairs))


def _patients_without(cases: Sequence[Case], finding: str) -> int:
    """Those who are known to lack it, and never had it."""
    lack, have = (
        {each.patient for each in cases if each.truth.get(finding, 0) == label} for label in (0, 1)
    )
    return len(lack - have)


def learn(
    measurer: Measurer, train: Measured, held_out: Measured, risk: float | None
) -> CalibrationFit:
    """Probes are fitted to `train`, and all else to `held_out`, which the model has not seen."""
    findings, witnesses, synonyms = measurer.findings, measurer.witnesses, measurer.vlm.synonyms
    known, truth = truth_of(train.cases, findings), truth_of(held_out.cases, findings)
    sides = zip(witnesses, measurer.cards, train.rows, held_out.rows, strict=True)
    fitted = [fitting.fit_witness(w, card, a, known, b, findings) for w, card, a, b in sides]
    parts = zip(fitted, witnesses, held_out.rows, strict=True)
    evidence = np.stack([each.evidence(each.scores(w, rows, findings)) for each, w, rows in parts])
    for each, own in zip(fitted, evidence, strict=True):
        if np.isnan(own).all(1).mean() > 0.5:
            raise InputError(
                f"The witness {each.name!r} abstains on most held-out cases. A table must name "
                "their image files, and have a column for one of the common findings."
            )
    patients = [each.patient for each in held_out.cases]
    # A promise holds only on patients who had no part in fitting what it is made of.
    apart = np.array([bool(risk) and seed_from("risk", each) % 2 == 1 for each in patients])
    intercepts, weights = fitting.fit_weights(evidence[:, ~apart], truth[~apart])
    chances = fitting.cross_validated(evidence, truth, patients)
    sights = [
        FindingAccuracy(
            name,
            int(np.nansum(truth[:, at])),
            *fitting.auroc(chances[:, at], truth[:, at]),
            [fitting.auroc(own[:, at], truth[:, at])[0] for own in evidence],
        )
        for at, name in enumerate(findings)
    ]
    chances[:, [not each.is_clear for each in sights]] = np.nan
    stated = [stated_in(each, synonyms) for each in held_out.reports]
    said = np.array([[name in each for name in findings] for each in stated])
    keep, state = choose_revision(said, chances, truth)
    calibration = Calibration(
        measurer.question,
        findings,
        [each.finding for each in sights if each.is_clear],
        [replace(each, weights=own) for each, own in zip(fitted, weights, strict=True)],
        intercepts,
        Thresholds(keep, state),
        weights_sample(measurer.vlm.model).numpy(),
        synonyms.own if synonyms else "",
    )
    if risk:
        table = calibration.probabilities(witnesses, held_out.rows)
        table[~apart] = np.nan
        calibration = _at_risk(calibration, risk, table, held_out, synonyms)
    before, after = (
        FindingCounts(int((each & (truth == 1)).sum()), int((each & (truth == 0)).sum()))
        for each in (said, after_revision(said, chances, keep, state))
    )
    return CalibrationFit(calibration, sights, chances, truth, before, after)


def _at_risk(
    calibration: Calibration, risk: float, table: Floats, cases: Measured, synonyms: Synonyms | None
) -> Calibration:
    """With thresholds for the claims of the model's reports, on the cases that `table` covers."""
    outcomes: dict[bool, list[HeldOutClaim]] = {False: [], True: []}
    for row, case, report in zip(table, cases.cases, cases.reports, strict=True):
        chances = calibration.by_finding(row)
        for claim in find_claims(report, synonyms=synonyms):
            claim = calibration.judge(claim, chances)
            there, denies = case.truth.get(claim.finding, 0.0), claim.stance is Stance.DENIED
            if claim.calibrated and not np.isnan(there):
                support = 0 if claim.doubtful else claim.support
                outcomes[denies].append(HeldOutClaim(case.patient, support, bool(there) != denies))
    asserting, denying = (least_support(outcomes[each], risk) for each in (False, True))
    limits = replace(
        calibration.thresholds, assertion_passes=asserting, denial_passes=denying, risk=risk
    )
    return replace(calibration, thresholds=limits)
