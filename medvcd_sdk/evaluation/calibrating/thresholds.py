"""Chooses where a probability changes a report, and where a claim passes at a stated risk."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from medvcd_sdk.plugin.witness import Floats

Flags = NDArray[np.bool_]
CONFIDENCE = 0.9
_CUTS = np.arange(51) / 100
_SUPPORTS = np.array([0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99])


def after_revision(said: Flags, chances: Floats, keep: float, state: float) -> Flags:
    """Which findings the reports state then. One without a probability stays as it was."""
    return np.asarray(said & ~(chances < keep) | (chances >= state))


def choose_revision(said: Flags, chances: Floats, truth: Floats) -> tuple[float, float]:
    """The `keep` and `state` that leave the fewest false findings, and no fewer true ones.

    The true ones must exceed the model's own by a standard error, so that they hold on new cases
    too. Only findings that the model ever states count towards that. All are (cases, findings).
    """
    counted, absent = (truth == 1) & said.any(0), truth == 0
    best = np.inf, 0.0, 0.5
    for state in _CUTS[:0:-1]:
        for keep in _CUTS[state >= _CUTS]:
            stated = after_revision(said, chances, keep, state)
            won, lost = (counted & stated & ~said).sum(), (counted & said & ~stated).sum()
            if won - lost >= np.sqrt(won + lost) and (false := (stated & absent).sum()) < best[0]:
                best = false, float(keep), float(state)
    return best[1:]


class HeldOutClaim(NamedTuple):
    """A claim on a held-out case."""

    patient: str
    support: float
    true: bool


def least_support(outcomes: Sequence[HeldOutClaim], risk: float) -> float | None:
    """The least support from which at most `risk` of the passed claims are false, with 90%
    confidence (Learn then Test, Angelopoulos et al. 2021). None if none can promise that.

    One patient's claims are not independent, so one of them is drawn to stand for the patient.
    """
    from mapie.risk_control import BinaryClassificationController  # Late, as few calls need it.

    order = np.random.default_rng(0).permutation(len(outcomes))
    drawn = list({outcomes[at].patient: outcomes[at] for at in order}.values())
    if not any(each.true for each in drawn):
        return None
    controller = BinaryClassificationController(
        lambda support: np.hstack([1 - support, support]),
        "precision",
        1 - risk,
        CONFIDENCE,
        list_predict_params=_SUPPORTS,
    )
    with warnings.catch_warnings(action="ignore"):  # It warns where None is returned.
        controller.calibrate(np.array([[c.support] for c in drawn]), [int(c.true) for c in drawn])
    return min(map(float, np.ravel(controller.valid_predict_params)), default=None)
