"""The page's plots, each as a caption and an SVG image."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from textwrap import fill
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from medvcd_sdk.evaluation.metrics.statistics import Estimate, risk_coverage
from medvcd_sdk.evaluation.report.comparison import Arm
from medvcd_sdk.evaluation.report.documents import one_line
from medvcd_sdk.evaluation.report.labels import LABELS

_HEADLINES = ("accuracy", "yes_rate", "auroc", "rouge_l", "radgraph", "chair")
_POINTS_ON_A_CURVE = 500
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A "$" in a name is text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "medvcd",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


def plots(arms: Sequence[Arm]) -> Iterator[tuple[str, bytes]]:
    """Plots for the arms of one model. One with nothing to show is left out."""
    captions = {
        _values: "Each method in per cent, with 95% intervals.",
        _differences: "Points of difference from plain decoding, with 95% intervals.",
        _risk_coverage: "Risk and coverage: errors among the answers given with most confidence.",
    }
    for draw, caption in captions.items():
        image = io.BytesIO()
        with rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser draws the letters.
            if figure := draw(arms):
                figure.savefig(image, format="svg", metadata=_NO_METADATA)
        if image.tell():
            yield caption, image.getvalue()


def _values(arms: Sequence[Arm]) -> Figure | None:
    return _intervals({_name(arm): arm.estimates for arm in arms})


def _differences(arms: Sequence[Arm]) -> Figure | None:
    return _intervals({_name(arm): arm.comparison.differences for arm in arms if arm.comparison})


def _intervals(rows: Mapping[str, Mapping[str, Estimate]]) -> Figure | None:
    metrics = [name for name in _HEADLINES if any(name in row for row in rows.values())]
    if not metrics:
        return None
    figure = Figure(figsize=(10, 1 + 0.45 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_title(LABELS[metric], fontsize="medium")
        for position, row in enumerate(rows.values()):
            if found := row.get(metric):
                axes.plot(100 * found.value, position, "o", color="C0")
                if found.low is not None and found.high is not None:
                    axes.hlines(position, 100 * found.low, 100 * found.high, color="C0")
    panels[0].set_yticks(range(len(rows)), list(rows))
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    return figure


def _risk_coverage(arms: Sequence[Arm]) -> Figure | None:
    scored = [arm for arm in arms if any(mark.confidence is not None for mark in arm.marks)]
    if not scored:
        return None
    figure = Figure(figsize=(10, max(3.6, 0.35 * len(scored))), layout="constrained")
    axes = figure.subplots()
    for position, arm in enumerate(scored):
        # An unparsed reply is the first to be withheld, however sure its tokens were.
        confidence = [(mark.confidence or 0) if mark.answer else -1 for mark in arm.marks]
        _, coverage, risk = risk_coverage(confidence, [mark.correct for mark in arm.marks])
        shown = slice(None, None, -max(1, len(risk) // _POINTS_ON_A_CURVE))
        line = ("-", "--", ":")[position // 10 % 3]  # There are ten colours.
        axes.plot(100 * coverage[shown], 100 * risk[shown], ("o" if len(risk) < 30 else "") + line)
    axes.set(xlabel="Closed questions answered (%)", ylabel="Wrong among them (%)", xlim=(0, 101))
    axes.set_ylim(bottom=0)
    figure.legend(
        list(axes.lines), [_name(arm) for arm in scored], loc="outside right upper", frameon=False
    )
    return figure


def _name(arm: Arm) -> str:
    return fill(one_line(arm.first.method), 36)
