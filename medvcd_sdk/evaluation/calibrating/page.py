"""What a calibration can and cannot judge, as sentences and as one HTML page that loads nothing."""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from medvcd_sdk.calibration import Thresholds
from medvcd_sdk.evaluation.calibrating.learning import FEWEST_HELD_OUT, FEWEST_TRAIN, CalibrationFit
from medvcd_sdk.evaluation.calibrating.thresholds import CONFIDENCE
from medvcd_sdk.plugin.witness import Floats

OPENING = "<!doctype html>\n<!-- medvcd calibrate -->\n"
# Most probabilities are low, so the bins grow smaller towards the top.
_QUANTILES = (0.5, 0.75, 0.9, 0.97)
_POOLED_QUANTILES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997)
_FEWEST_TO_LIST = 5  # Patients. A rarer name is words from one patient's report.


class Bin(NamedTuple):
    """A point of a reliability plot."""

    predicted: float
    observed: float
    cases: int


def summary(learnt: CalibrationFit, trained_on: int) -> list[str]:
    """The main results, a sentence each."""
    calibration, before, after = learnt.calibration, learnt.before, learnt.after
    limits = calibration.thresholds
    return [
        f"It judges {len(calibration.judged)} of {len(calibration.findings)} common findings. It "
        f"was fitted to {trained_on:,} cases, and tried on {len(learnt.truth):,} held-out ones.",
        f"On those, the model's reports state {before.true:,} true and {before.false:,} false "
        f"common findings. Revised, they would state {after.true:,} true and {after.false:,} "
        "false ones. These cases chose the thresholds, so expect a little less on new ones.",
        f"A stated finding is left out below a probability of {limits.keep:.2f}, and a missed one "
        f"is stated from {limits.state:.2f}.",
        *_promises(limits),
    ]


def _promises(limits: Thresholds) -> list[str]:
    if limits.risk is None:
        return ["A claim that is not doubtful passes if it is more likely true than false."]
    promise = f"at most {limits.risk * 100:g}% false, with {CONFIDENCE:.0%} confidence"
    return [
        f"No threshold keeps the passed {kind} {promise}, so none of them passes."
        if least is None
        else f"{kind.capitalize()} pass from a support of {least:.2f}, and are then {promise}."
        for kind, least in (
            ("assertions", limits.assertion_passes),
            ("denials", limits.denial_passes),
        )
    ]


def reliability(chances: Floats, truth: Floats, quantiles: Sequence[float]) -> list[Bin]:
    """The mean probability and the true share, between these quantiles of the probabilities."""
    known = ~np.isnan(chances) & ~np.isnan(truth)
    order = np.argsort(chances[known])
    parts = np.split(order, [int(each * len(order)) for each in quantiles])
    return [
        Bin(float(chances[known][part].mean()), float(truth[known][part].mean()), len(part))
        for part in parts
        if len(part)
    ]


def render(
    learnt: CalibrationFit,
    sentences: Sequence[str],
    rare: Sequence[tuple[str, int]],
    failures: Sequence[str],
) -> str:
    """The page. It holds no pixels, file names or sentences of a report."""
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    seen = [
        (each, reliability(learnt.chances[:, at], learnt.truth[:, at], _QUANTILES))
        for at, each in enumerate(learnt.sights)
        if each.is_clear
    ]
    listed = [pair for pair in rare if pair[1] >= _FEWEST_TO_LIST]
    return OPENING + environment.from_string(template).render(
        calibration=learnt.calibration,
        sentences=sentences,
        pooled=reliability(learnt.chances, learnt.truth, _POOLED_QUANTILES),
        seen=sorted(seen, key=lambda pair: -pair[0].auroc),
        unseen=[each for each in learnt.sights if not each.is_clear],
        rare=listed,
        unlisted=len(rare) - len(listed),
        fewest=(FEWEST_TRAIN, FEWEST_HELD_OUT),
        failures=failures,
    )
