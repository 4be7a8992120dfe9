from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.metrics import medheval
from medvcd_sdk.evaluation.metrics.bias import with_best_yes_bias
from medvcd_sdk.evaluation.metrics.closed import closed_statistics, majority_accuracy, mark
from medvcd_sdk.evaluation.metrics.statistics import (
    auroc,
    evaluate,
    risk_coverage,
)

scored_items = st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1, max_size=20)


def marked(gold, reply, yes=None, **fields):
    choices = None if yes is None else {"yes": yes, "no": 1 - yes}
    record = Record(id="0", method="m", kind="yes_no", gold=gold, reply=reply, choices=choices)
    return mark(replace(record, **fields))


def values(marks):
    return {name: evaluate(each, len(marks)) for name, each in closed_statistics(marks).items()}


def test_a_worked_example():
    marks = [
        marked("Yes.", "yes", 0.9, category="anatomy"),
        marked("yes", "", 0.4, category="anatomy"),
        marked("yes", "no", 0.2, category="symptom"),
        marked("no", "yes", 0.6, category="symptom"),
        marked("- No", "no", 0.1, category="symptom"),
        marked("CT", "B", kind="choice", options=("MRI", "CT"), category="technique"),
    ]
    assert values(marks) == pytest.approx(
        {
            "accuracy": 3 / 6,
            "acc_a": 1 / 2,
            "acc_s": 1 / 3,
            "acc_r": 1,
            "precision": 1 / 2,
            "f1": 2 / 5,
            "yes_rate": 2 / 5,
            "sensitivity": 1 / 3,
            "specificity": 1 / 2,
            "auroc_hard": 5 / 12,
            "auroc": 4 / 6,
        }
    )
    assert majority_accuracy(marks) == 4 / 6


def test_an_unparsed_or_failed_reply_is_wrong_even_when_the_reference_is_no():
    found = values([marked("no", "I cannot tell"), marked("no", "no", error="Bad image.")])
    assert (found["accuracy"], found["specificity"], found["yes_rate"]) == (0, 0, 0)
    assert found["sensitivity"] is found["auroc_hard"] is None


def test_an_odd_reference_needs_its_own_words():
    marks = [marked("Abnormal", "Yes"), marked("Abnormal", "abnormal.")]
    assert values(marks) == {"accuracy": 0.5}


def test_naming_several_options_is_right_only_if_the_reference_does():
    choice = {"kind": "choice", "options": ("Liver", "Lung", "Heart")}
    assert marked("Liver, lung", "B", **choice).correct
    assert marked("Liver", "A or B", **choice).answer is None


def test_abstaining_is_reported_beside_accuracy():
    found = values([marked("no", "no"), marked("no", "yes", abstained=True)])
    assert (found["accuracy"], found["coverage"], found["answered_accuracy"]) == (0.5, 0.5, 1)


def test_medhevals_rules_keep_their_faults():
    assert medheval.is_correct(marked("Yes", "NO").record)
    assert medheval.is_correct(marked("Yes", "").record)
    assert medheval.is_correct(marked("No", "Yes, but no effusion").record)
    choice = marked("CT", "C", kind="choice", options=("MRI", "CT", "Ultrasound"))
    assert medheval.is_correct(choice.record) and not choice.correct


@given(scored_items)
def test_auroc_counts_pairs(items):
    scores, positive = map(np.array, zip(*items, strict=True))
    pairs = [(a > b) + (a == b) / 2 for a in scores[positive] for b in scores[~positive]]
    expected = pytest.approx(np.mean(pairs)) if pairs else None
    assert evaluate(auroc(scores, positive, ~positive), len(items)) == expected


@given(scored_items, st.sampled_from(["accuracy", "f1"]))
def test_no_threshold_beats_the_best_yes_bias(items, metric):
    def at(threshold):
        said = {True: "yes", False: "no"}
        return [marked(said[gold], said[score > threshold], score / 8) for score, gold in items]

    best = max(values(at(threshold))[metric] or 0 for threshold in range(-1, 9))
    assert (values(with_best_yes_bias(at(4), metric))[metric] or 0) == pytest.approx(best)


def test_a_bias_without_scores_can_reach_the_majority_but_mends_no_blank():
    marks = [marked("yes", "no"), marked("yes", "no"), marked("no", "no"), marked("yes", "")]
    answers = [each.answer for each in with_best_yes_bias(marks, "accuracy")]
    assert answers == ["yes", "yes", "yes", None]


def test_risk_coverage_never_splits_a_tie():
    found = risk_coverage([0.6, 0.9, 0.6, 0.5], [True, True, False, False])
    assert np.allclose(found, [[0.9, 0.6, 0.5], [0.25, 0.75, 1], [0, 1 / 3, 0.5]])
