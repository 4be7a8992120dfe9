"""Scores as text for a terminal, and as a table for a notebook."""

from collections.abc import Iterator, Mapping
from typing import Any

from medvcd_sdk import notebook
from medvcd_sdk.evaluation.items import grouped
from medvcd_sdk.evaluation.metrics.metric import Figure
from medvcd_sdk.evaluation.metrics.statistics import Estimate
from medvcd_sdk.evaluation.plugins import figures
from medvcd_sdk.evaluation.report.comparison import main_metrics
from medvcd_sdk.evaluation.report.labels import number, one_line, units, with_interval
from medvcd_sdk.evaluation.scores import ARM_FIELDS, SECTIONS, Scores


def summary(scores: Scores) -> str:
    """Each arm's figures, then its main figures in each group of a breakdown."""
    abouts, lines = figures(), []
    shown: dict[str, Figure] = {}
    datasets = grouped(scores.records, lambda record: record.dataset)
    mains = {name: main_metrics(scores, records) for name, records in datasets.items()}
    for arm in scores.to_json()["arms"]:
        setting = [arm["dataset"], arm["condition"], arm["search"], f"seed {arm['seed']}"]
        name = f"{arm['model']}, {arm['method']}"
        lines += ["", one_line(f"{name} ({', '.join(setting)})" if arm["dataset"] else name)]
        for section in (section for section in SECTIONS if arm[section]["n"]):
            block = arm[section]
            counts = (f"{key} {value}" for key, value in block.items() if isinstance(value, int))
            lines.append(f"  {section}: {', '.join(counts).replace('_', ' ')}")
            found = {metric: about for metric, about in abouts.items() if metric in block}
            lines += [_line(about.label, _value(block, key, about)) for key, about in found.items()]
            shown |= found
            if majority := block.get("majority_accuracy"):
                lines.append(_line("Majority answer", number(abouts["accuracy"], majority)))
        for column, groups in arm.get("by", {}).items():
            for metric in mains[arm["dataset"]]:
                if rows := list(_groups(groups, metric, abouts[metric])):
                    lines += [f"  {abouts[metric].label} by {one_line(column)}", *rows]
    return "\n".join([f"{units(shown.values())}, with 95% intervals.", *lines])


def summary_html(scores: Scores) -> str:
    """A row for each arm, with the main figures."""
    arms, datasets = scores.to_json()["arms"], grouped(scores.records, lambda each: each.dataset)
    mains = {m: figures()[m] for own in datasets.values() for m in main_metrics(scores, own)}
    names = [f for f in ARM_FIELDS if f == "method" or len({arm[f] for arm in arms}) > 1]
    rows = [
        [
            *(str(arm[name]) for name in names),
            str(sum(arm[section]["n"] for section in SECTIONS)),
            *(_value({m: None} | arm[about.section], m, about) for m, about in mains.items()),
        ]
        for arm in arms
    ]
    header = [*map(str.capitalize, names), "Answers", *(about.label for about in mains.values())]
    notes = [f"{units(mains.values())}, with 95% intervals.", *scores.remarks]
    return notebook.output(
        notebook.table(header, rows), *(notebook.paragraph(note, small=True) for note in notes)
    )


def _groups(groups: Mapping[str, Any], metric: str, about: Figure) -> Iterator[str]:
    for value, blocks in groups.items():
        if metric in (block := blocks[about.section]) and block["n"]:
            yield _line(one_line(value), f"{_value(block, metric, about)}, n {block['n']}")


def _value(block: Mapping[str, Any], metric: str, about: Figure) -> str:
    value = block[metric]
    return with_interval(about, None if value is None else Estimate(value, *block["ci95"][metric]))


def _line(label: str, value: str) -> str:
    return f"    {label:<21} {value}"
