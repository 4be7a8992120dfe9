"""Choosing a method's settings and an abstention threshold on a validation split."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.items import Item, Record, grouped, item_fields
from medvcd_sdk.evaluation.metrics.closed import Mark
from medvcd_sdk.evaluation.metrics.metric import Metric, OpenMetric
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, untracked
from medvcd_sdk.evaluation.metrics.selection import Metrics
from medvcd_sdk.evaluation.metrics.statistics import evaluate, risk_coverage
from medvcd_sdk.evaluation.plugins import figures, plugins
from medvcd_sdk.evaluation.runs.calls import write_call
from medvcd_sdk.evaluation.runs.config import Experiment
from medvcd_sdk.evaluation.runs.starting import plan_run
from medvcd_sdk.evaluation.runs.writing import write_json, writing_to
from medvcd_sdk.evaluation.scores import Scores, within
from medvcd_sdk.evaluation.scoring import score_records
from medvcd_sdk.plugin.tuned_files import FORMAT

if TYPE_CHECKING:
    from medvcd_sdk.evaluation.runs.arms import Arm

# What a bare name stands for, beside its defaults. Of equals the first wins, so the mildest leads.
_SWEEP = {"alpha": (0.1, 0.3, 0.5, 1.0), "beta": (0.1, 0), "keep_ratio": (0.8, 1)}
_SWEPT = ("medvcd", "medvcd-paper")
_EVEN = {"yes": 0.5, "no": 0.5}
_Z = 1.645  # One-sided, 95%.


def tune(
    experiment: Experiment,
    out: str | Path,
    *,
    metric: str | None = None,
    metrics: Metrics | None = None,
    max_risk: float = 0.2,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any] | None:
    """Write the best of the experiment's methods to `out`, and return what was written.

    The answers go to a run folder beside it, so tuning resumes and shards as a run does. A worker
    that finishes before the others returns None. `metrics` holds what `metric` needs, such as a
    vocabulary or a judge.
    """
    out = Path(out).expanduser()
    _check_destination(out)
    if not 0 < max_risk < 1:
        raise OptionError(f"max_risk={max_risk} is outside (0, 1); for 20% pass 0.2.")
    experiment = _for_tuning(experiment)
    folder = out.with_suffix(".run")
    plan = plan_run(experiment, folder, _with_sweeps)
    if any(arm.check for arm in plan.arms):
        raise OptionError("A settings file cannot hold `check`. Compare it in a run.")
    if len(experiment.models) * len(experiment.seeds) * len(plan.conditions) > 1:
        raise OptionError("Tune one model at a time, under one seed and one condition.")
    items = [item for each in plan.selections for item in each.items]
    metric, metrics = _checked(metric, metrics or Metrics(), items)
    figure = figures()[metric]
    from medvcd_sdk.evaluation.runs.runner import run_plan

    run = run_plan(plan, folder, on_progress)
    if run.missing:
        return None
    labels = {arm.label for arm in plan.arms}  # The folder may hold earlier candidates too.
    own = [record for record in run.records if record.method in labels]
    # The threshold needs the closed answers. The open ones are slow to score.
    needed = own if figure.section == "open" else within(own, "closed")
    scores = score_records(needed, metrics)
    values = _values(scores, metric)
    top = (max if figure.better == "higher" else min)(
        values[arm.label] for arm in plan.arms if arm.listed
    )
    tied = [arm for arm in plan.arms if arm.listed and math.isclose(values[arm.label], top)]
    best = min(tied, key=_settings_changed)
    control = next((arm.label for arm in plan.arms if arm.is_control_of(best)), "")
    records = within((each for each in scores.records if each.method == best.label), "closed")
    settings = {
        "format": FORMAT,
        "method": best.method.name,
        "options": best.options,
        "generate": best.changed_search,
        **choose_threshold(scores.marked(records), max_risk),
        "threshold_on": "share" if 1 in {run.editions[r.key] for r in records} else "confidence",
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
    settings["datasets"] = [{"part": "dev"} | dataset for dataset in settings["datasets"]]
    tuning = Experiment(**settings, methods=methods)
    if tuning.retrieval:
        raise OptionError("A settings file cannot hold retrieval. Compare values of k in a run.")
    if any(dataset.part == "test" for dataset in tuning.datasets):
        raise OptionError("Tuning on the test part would spoil it. Use --part dev.")
    return tuning


def _with_sweeps(experiment: Experiment) -> Experiment:
    """With each bare name of a method that has a sweep replaced by that sweep."""
    from medvcd_sdk.plugin.registry import make_method

    def sweep(name: str) -> str:
        method = make_method(name)
        lists = {key: [getattr(method, key), *values] for key, values in _SWEEP.items()}
        return write_call(name, {key: list(dict.fromkeys(each)) for key, each in lists.items()})

    if not isinstance(methods := experiment.methods, list):
        return experiment
    swept = [sweep(each) if each in _SWEPT else each for each in methods]
    return experiment.model_copy(update={"methods": swept})


def _settings_changed(arm: "Arm") -> int:
    """How many of its settings are not the method's present defaults."""
    from medvcd_sdk.evaluation.runs.defaults import defaults_of

    changed = [value != arm.options[name] for name, value in defaults_of(arm.method).items()]
    return sum(changed) + len(arm.changed_search)


def _checked(metric: str | None, metrics: Metrics, items: Sequence[Item]) -> tuple[str, Metrics]:
    """The figure to tune by, and the metrics that give it, once it is known that they can."""
    sections = {"closed" if item.choices or item.closed else "open" for item in items}
    # Each item as if it were answered with its reference.
    trial = [Record(method="", reply=item.gold, **item_fields(item)) for item in items]
    trial = [each for each in trial if each.gold.strip()]
    if not trial:
        raise OptionError("No item has a reference answer, so there is nothing to tune by.")
    metric = metric or _default_metric(sections, trial[0])
    ranked = {name: figure.section for name, figure in figures().items() if figure.better}
    if metric not in ranked:
        raise OptionError(f"Unknown metric {metric!r}. Choose from {', '.join(ranked)}.")
    if ranked[metric] not in sections:
        raise OptionError(f"{metric} scores {ranked[metric]} questions, and there are none.")
    owner = next(cls for cls in plugins().metrics.values() if metric in cls.figures)
    metrics = replace(metrics, extras=[owner.name])
    _try_out(owner(metrics, untracked), metric, trial)
    return metric, metrics


def _default_metric(sections: set[str], first: Record) -> str:
    if "closed" in sections:
        return "accuracy"
    own = (cls for cls in plugins().metrics.values() if cls.benchmark == first.benchmark)
    return next((cls.headline for cls in own if cls.headline and cls.section == "open"), "rouge_l")


def _try_out(scorer: Metric, metric: str, trial: Sequence[Record]) -> None:
    """Refuse now what would fail after every answer has been generated."""
    given = list(filter(scorer.is_for, trial))
    if given and isinstance(scorer, OpenMetric):
        try:
            scorer.measure(given[:1])  # One shows a missing file or package, and a judge is slow.
        except MissingMetricError as error:
            raise OptionError(f"Cannot tune by {metric}. {error}") from None
        return
    closed = [replace(each, choices=_EVEN) for each in within(trial, "closed")]
    if given and _value(score_records(closed, scorer.settings), closed, metric) is not None:
        return
    raise OptionError(f"These items give no {metric}. Choose another --metric.")


def _value(scores: Scores, records: Sequence[Record], metric: str) -> float | None:
    statistic = scores.statistics(records, figures()[metric].section).get(metric)
    return evaluate(statistic, len(records)) if statistic else None


def _values(scores: Scores, metric: str) -> dict[str, float]:
    section = figures()[metric].section
    values = {}
    for label, records in grouped(within(scores.records, section), lambda r: r.method).items():
        value = _value(scores, records, metric)
        if value is None or all(record.error for record in records):
            raise OptionError(
                f"These items give {label} no {metric}. Look for errors in the run's answers, or "
                "choose another --metric: the answers so far are kept."
            )
        values[label] = value
    return values
