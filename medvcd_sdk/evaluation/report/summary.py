"""Scores as text for a terminal."""

from medvcd_sdk.evaluation.metrics.statistics import Estimate
from medvcd_sdk.evaluation.report.documents import one_line
from medvcd_sdk.evaluation.report.labels import LABELS, number, with_interval
from medvcd_sdk.evaluation.scoring import SECTIONS, Scores


def summary(scores: Scores) -> str:
    lines = []
    for arm in scores.to_json()["arms"]:
        setting = [arm["dataset"], arm["condition"], arm["search"], f"seed {arm['seed']}"]
        name = f"{arm['model']}, {arm['method']}"
        lines += ["", one_line(f"{name} ({', '.join(setting)})" if arm["dataset"] else name)]
        for section in (section for section in SECTIONS if arm[section]["n"]):
            block = arm[section]
            counts = (f"{key} {value}" for key, value in block.items() if isinstance(value, int))
            lines.append(f"  {section}: {', '.join(counts).replace('_', ' ')}")
            for metric, value in block.items():
                if metric in LABELS:
                    found = None if value is None else Estimate(value, *block["ci95"][metric])
                    lines.append(f"    {LABELS[metric]:<22}{with_interval(metric, found)}")
            if majority := block.get("majority_accuracy"):
                lines.append(f"    {'Majority answer':<22}{number('accuracy', majority)}")
    return "\n".join(["Per cent (S_h: 0 to 5), with 95% intervals.", *lines])
