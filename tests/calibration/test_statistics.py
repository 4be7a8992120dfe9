"""The fitting and the thresholds, on simulated cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.calibration import Calibration, Thresholds
from medvcd_sdk.calibration.fitted import chances_of
from medvcd_sdk.claims import find_claims
from medvcd_sdk.evaluation.calibrating.fitting import fit_weights
from medvcd_sdk.evaluation.calibrating.thresholds import (
    HeldOutClaim,
    after_revision,
    choose_revision,
    least_support,
)


def test_the_weights_recover_the_true_probabilities_and_follow_abstentions():
    rng = np.random.default_rng(0)
    evidence = rng.normal(size=(2, 6000, 3))
    evidence[1, :, 2] = evidence[1, :10, 0] = np.nan
    weights = np.array([[1.5, 1, 1], [0.5, 0.5, 0]])
    true = chances_of(evidence, np.array([-2, -1, -3]), weights)
    fitted = chances_of(evidence, *fit_weights(evidence, 1.0 * (rng.random(true.shape) < true)))
    assert np.isnan(fitted).sum() == np.isnan(fitted[:10, 0]).sum() == 10
    assert np.nanmean(abs(fitted - true)) < 0.01


@given(st.integers(0, 1000), st.floats(0, 1))
def test_revision_never_loses_true_findings_on_the_cases_that_chose_it(seed, skill):
    rng = np.random.default_rng(seed)
    chances = rng.beta(1, 6, (120, 3))
    truth = 1.0 * (rng.random(chances.shape) < chances)
    said = np.where(rng.random(truth.shape) < skill, truth, rng.random(truth.shape) < 0.3) == 1
    keep, state = choose_revision(said, chances, truth)
    assert keep <= state <= 0.5
    assert (after_revision(said, chances, keep, state) * truth).sum() >= (said * truth).sum()
    assert choose_revision(truth == 1, chances, truth)[0] <= chances[truth == 1].min()


def patients(rng, count):
    """Each has one to six claims, which are all true or all false. Support is overconfident."""
    support = rng.beta(6, 1, count)
    true = rng.random(count) < support**1.5
    return support, true, rng.integers(1, 7, count)


@pytest.mark.parametrize("risk", [0.05, 0.15])
def test_the_stated_risk_holds_nine_times_in_ten(risk):
    rng = np.random.default_rng(0)
    everyone, true, _ = patients(rng, 200_000)
    thresholds = []
    for _ in range(60):
        rows = enumerate(zip(*patients(rng, 1000), strict=True))
        claims = [HeldOutClaim(str(at), s, t) for at, (s, t, count) in rows for _ in range(count)]
        thresholds.append(least_support(claims, risk))
    found = [each for each in thresholds if each is not None]
    assert len(found) > 20
    assert sum(1 - true[everyone >= each].mean() > risk for each in found) <= 6


def test_many_claims_of_few_patients_promise_nothing():
    claims = [HeldOutClaim(str(number % 10), 0.99, True) for number in range(1000)]
    assert least_support(claims, 0.05) is None and least_support([], 0.05) is None
    assert least_support([HeldOutClaim(str(number), 0.99, True) for number in range(200)], 0.05)


LEAST = st.none() | st.floats(0.5, 1)


@given(
    st.floats(0, 1), st.lists(st.floats(0, 0.5), min_size=2, max_size=2).map(sorted), LEAST, LEAST
)
def test_a_claim_and_its_denial_never_both_pass(chance, cuts, asserting, denying):
    calibration = Calibration("", [], [], [], None, Thresholds(*cuts, asserting, denying), None)
    claims = [
        calibration.judge(each, {"edema": chance}) for each in find_claims("Edema. No edema.")
    ]
    assert not all(each.passed for each in claims) and not all(each.doubtful for each in claims)
    assert not (asserting is None and claims[0].passed) and not (
        denying is None and claims[1].passed
    )
