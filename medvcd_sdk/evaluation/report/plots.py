"""The report's plots, each as SVG and PDF. One is as wide as a phone or a paper's column."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from matplotlib import rc_context, style
from matplotlib.figure import Figure

from medvcd_sdk.evaluation.metrics.statistics import Estimate, risk_coverage
from medvcd_sdk.evaluation.report.comparison import DatasetComparison, PooledArm
from medvcd_sdk.evaluation.report.labels import one_line, slugs

_WIDTH = 4.6  # Inches.
_POINTS_ON_A_CURVE = 500
_INK, _PLAIN = "#0b62d6", "#4d5868"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A "$" in a name is text.
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "medvcd",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
}
_NO_METADATA = {
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "pdf": dict.fromkeys(("CreationDate", "Creator", "Producer")),
}


@dataclass(frozen=True)
class Plot:
    """A figure's file name without its ending, its caption, and its bytes under each ending."""

    name: str
    caption: str
    files: dict[str, bytes]


def plots(study: DatasetComparison, slug: str) -> list[Plot]:
    """A study's plots, apart for each model that has methods of its own."""
    found = []
    models = [arms[0].first.model if len(study.contests) > 1 else "" for arms in study.contests]
    with style.context("default"), rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # In the SVG, the browser draws the letters.
        for model, prefix, arms in zip(models, slugs(models), study.contests, strict=True):
            names = {arm: _label(arm.first.method if model else study.name(arm)) for arm in arms}
            drawn = list(_figures(study, names))
            for name, (_, caption, figure) in zip(slugs(d[0] for d in drawn), drawn, strict=True):
                stem = f"{slug}.{prefix}.{name}" if model else f"{slug}.{name}"
                files = {ending: _saved(figure, ending) for ending in _NO_METADATA}
                found.append(Plot(stem, f"{model}. {caption}" if model else caption, files))
    return found


def _figures(
    study: DatasetComparison, names: Mapping[PooledArm, str]
) -> Iterator[tuple[str, str, Figure]]:
    for metric in dict.fromkeys([*study.mains, *{"yes_rate"} & study.abouts.keys()]):
        about = study.abouts[metric]
        scale, lower = 100 if about.percent else 1, ", lower is better" * (about.better == "lower")
        values = [(arm, arm.estimates[metric]) for arm in names if metric in arm.estimates]
        if values:
            axis = f"{about.label}{' (%)' * about.percent}{lower}"
            figure = _intervals(values, names, scale, axis)
            yield metric, f"{about.label}, with 95% intervals.", figure
        gains = [
            (arm, arm.comparison.differences[metric])
            for arm in names
            if arm.comparison and metric in arm.comparison.differences
        ]
        if gains and metric in study.mains:
            axis = f"{about.label} minus plain's{' (points)' * about.percent}{lower}"
            figure = _intervals(gains, names, scale, axis)
            figure.axes[0].axvline(0, color=_PLAIN, linewidth=0.9, zorder=1)
            caption = f"{about.label} against plain decoding, with paired 95% intervals."
            yield f"{metric}-vs-plain", caption, figure
    if sure := [arm for arm in names if any(mark.confidence is not None for mark in arm.marks)]:
        caption = "Errors among the closed answers given with most confidence."
        yield "risk-coverage", caption, _risk_coverage(sure, names)


def _intervals(
    rows: Sequence[tuple[PooledArm, Estimate]],
    names: Mapping[PooledArm, str],
    scale: float,
    axis: str,
) -> Figure:
    labels = [names[arm] for arm, _ in rows]
    lines = 1 + max(label.count("\n") for label in labels)
    figure = Figure(figsize=(_WIDTH, 0.9 + (0.14 + 0.16 * lines) * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (arm, found) in enumerate(rows):
        colour = _PLAIN if arm.first.family == "plain" else _INK
        axes.plot(scale * found.value, position, "o", color=colour)
        if found.low is not None and found.high is not None:
            axes.hlines(position, scale * found.low, scale * found.high, color=colour)
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=_label(axis, 36), ylabel="Method")
    axes.grid(axis="x")
    return figure


def _risk_coverage(arms: Sequence[PooledArm], names: Mapping[PooledArm, str]) -> Figure:
    legend_lines = sum(1 + names[arm].count("\n") for arm in arms)
    figure = Figure(figsize=(_WIDTH, 2.6 + 0.11 * legend_lines), layout="constrained")
    axes = figure.subplots()
    for position, arm in enumerate(arms):
        # An unparsed reply is the first to be withheld, however sure its tokens were.
        confidence = [(mark.confidence or 0) if mark.answer else -1 for mark in arm.marks]
        _, coverage, risk = risk_coverage(confidence, [mark.correct for mark in arm.marks])
        shown = slice(None, None, -max(1, len(risk) // _POINTS_ON_A_CURVE))
        line = ("o" if len(risk) < 30 else "") + ("-", "--", ":")[position % 3]  # For grey print.
        axes.plot(100 * coverage[shown], 100 * risk[shown], line, linewidth=1.2, markersize=3)
    axes.set(xlabel="Closed questions answered (%)", ylabel="Wrong among them (%)", xlim=(0, 101))
    axes.set_ylim(bottom=0)
    axes.grid()
    labels = [names[arm] for arm in arms]
    figure.legend(list(axes.lines), labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _label(text: str, width: int = 22) -> str:
    return fill(one_line(text), width, max_lines=5, placeholder="…")


def _saved(figure: Figure, ending: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=ending, metadata=_NO_METADATA[ending])
    figure.set_layout_engine("none")  # Laying it out is most of the cost, and once is enough.
    return file.getvalue()
