"""Choosing a method's settings and an abstention threshold on a validation split."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.items import FORMAT, Item, grouped
from medvcd_sdk.evaluation.metrics.closed import Mark
from medvcd_sdk.evaluation.metrics.statistics import evaluate, risk_coverage
from medvcd_sdk.evaluation.plugins import figures
from medvcd_sdk.evaluation.runs.config import Experiment
from medvcd_sdk.evaluation.runs.starting import plan_run
from medvcd_sdk.evaluation.runs.writing import write_json, writing_to
from medvcd_sdk.evaluation.scoring import Scores, score_records, within

# What a bare name stands for. The defaults come first, and so win a tie.
_SWEEP = "alpha=[0.3, 0.1, 0.5, 1.0], beta=[0.1, 0], keep_ratio=[0.8, 1]"
SWEEPS = {name: f"{name}({_SWEEP})" for name in ("medvcd", "medvcd-paper")}
_Z = 1.645  # One-sided, 95%.


def tune(
    experiment: Experiment,
    out: str | Path,
    *,
    metric: str | None = None,
    max_risk: float = 0.2,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any] | None:
    """Write the best of the experiment's methods to `out`, and return what was written.

    The answers go to a run folder beside it, so tuning resumes and shards as a run does. A worker
    that finishes before the others returns None.
    """
    out = Path(out).expanduser()
    _check_destination(out)
    if not 0 < max_risk < 1:
        raise OptionError(f"max_risk={max_risk} is outside (0, 1); for 20% pass 0.2.")
    experiment = _for_tuning(experiment)
    folder = out.with_suffix(".run")
    plan = plan_run(experiment, folder)
    if len(experiment.models) * len(experiment.seeds) * len(plan.conditions) > 1:
        raise OptionError("Tune one model at a time, under one seed and one condition.")
    metric = _checked(metric, [item for each in plan.selections for item in each.items])
    figure = figures()[metric]
    from medvcd_sdk.evaluation.runs.runner import run_plan

    run = run_plan(plan, folder, on_progress)
    if run.missing:
        return None
    labels = {arm.label for arm in plan.arms}  # The folder may hold earlier candidates too.
    own = [record for record in run.records if record.method in labels]
    if any(record.choices and record.fit is None for record in own):
        raise OptionError(
            f"An earlier release wrote answers in {folder}, and their confidence is not the one "
            "that `ask` gives now. Choose another --out."
        )
    # The threshold needs the closed answers. The open ones are slow to score.
    needed = own if figure.section == "open" else within(own, "closed")
    scores = score_records(needed)
    values = _values(scores, metric)
    pick = max if figure.better == "higher" else min
    best = pick((arm for arm in plan.arms if arm.listed), key=lambda arm: values[arm.label])
    control = next((arm.label for arm in plan.arms if arm.is_control_of(best)), "")
    records = within((each for each in scores.records if each.method == best.label), "closed")
    settings = {
        "format": FORMAT,
        "method": best.method.name,
        "options": best.options,
        "generate": best.changed_search,
        **choose_threshold(scores.marked(records), max_risk),
        "label": best.label,
        "metric": metric,
        "plain": values.get(control),
        "validation": values,
        "run": {key: run.manifest["settings"][key] for key in ("models", "datasets", "prompts")},
        "tuned_on": sorted({image for each in plan.selections for image in each.images}),
    }
    with writing_to(out.parent):
        write_json(out, settings)
    return settings


def choose_threshold(marks: Sequence[Mark], max_risk: float) -> dict[str, float | None]:
    """The lowest threshold above which the error rate's upper bound is within `max_risk`.

    The bound (Wilson's) keeps a few lucky answers from setting it. None if no threshold will do.
    """
    found: dict[str, float | None] = dict.fromkeys(("threshold", "coverage", "risk"))
    if marks:
        confidence = [mark.confidence or 0.0 for mark in marks]
        levels, coverage, risk = risk_coverage(confidence, [mark.correct for mark in marks])
        n = coverage * len(marks)
        spread = _Z * np.sqrt(risk * (1 - risk) / n + _Z**2 / (4 * n**2))
        bound = (risk + _Z**2 / (2 * n) + spread) / (1 + _Z**2 / n)
        for at in np.flatnonzero(bound <= max_risk)[-1:]:
            found = dict(zip(found, map(float, (levels[at], coverage[at], risk[at])), strict=True))
    return found | {"max_risk": max_risk}


def _check_destination(out: Path) -> None:
    """Only an earlier result is replaced: datasets end in .json too."""
    if out.suffix != ".json":
        raise OptionError(f"{out} must end in .json, which is how `wrap` knows a settings file.")
    try:
        replaceable = not out.exists() or "tuned_on" in json.loads(out.read_bytes())
    except (OSError, ValueError, TypeError):
        replaceable = False
    if not replaceable:
        raise OptionError(f"{out} exists, and `tune` did not write it. Choose another --out.")


def _for_tuning(experiment: Experiment) -> Experiment:
    settings = experiment.model_dump(exclude={"methods"}, exclude_unset=True)
    methods = experiment.methods if "methods" in experiment.model_fields_set else ["medvcd"]
    if isinstance(methods, list):
        methods = [SWEEPS.get(each, each) if isinstance(each, str) else each for each in methods]
    settings["datasets"] = [{"part": "dev"} | dataset for dataset in settings["datasets"]]
    tuning = Experiment(**settings, methods=methods)
    if tuning.retrieval:
        raise OptionError("A settings file cannot hold retrieval. Compare values of k in a run.")
    if any(dataset.part == "test" for dataset in tuning.datasets):
        raise OptionError("Tuning on the test part would spoil it. Use --part dev.")
    return tuning


def _checked(metric: str | None, items: Sequence[Item]) -> str:
    sections = {"closed" if item.choices or item.closed else "open" for item in items}
    metric = metric or ("accuracy" if "closed" in sections else "rouge_l")
    ranked = {name: figure.section for name, figure in figures().items() if figure.better}
    if metric not in ranked:
        raise OptionError(f"Unknown metric {metric!r}. Choose from {', '.join(ranked)}.")
    if ranked[metric] not in sections:
        raise OptionError(f"{metric} scores {ranked[metric]} questions, and there are none.")
    return metric


def _values(scores: Scores, metric: str) -> dict[str, float]:
    section = figures()[metric].section
    values = {}
    for label, records in grouped(within(scores.records, section), lambda r: r.method).items():
        statistic = scores.statistics(records, section).get(metric)
        value = statistic and evaluate(statistic, len(records))
        if value is None or all(record.error for record in records):
            raise OptionError(
                f"These items give {label} no {metric}. Look for errors in the run's answers, or "
                "choose another --metric: the answers so far are kept."
            )
        values[label] = value
    return values
