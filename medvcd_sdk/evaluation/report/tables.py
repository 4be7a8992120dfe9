"""The report's tables as plain text, which each format then escapes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from medvcd_sdk.evaluation.metrics.closed import majority_accuracy
from medvcd_sdk.evaluation.report import labels
from medvcd_sdk.evaluation.report.comparison import Arm
from medvcd_sdk.evaluation.report.labels import LABELS, NO_VALUE, number, with_interval
from medvcd_sdk.evaluation.scoring import Section, cost

LEGEND = (
    "Figures are per cent, except S_h (0 to 5) and costs. Lower is better for CHAIR and S_h. "
    "Brackets are 95% bootstrap intervals with whole images resampled, paired for differences "
    "and not corrected for multiple comparisons. Seeds are pooled. A method's control is plain "
    "decoding with the same model and search. The best yes-bias is the constant that, added to "
    "plain decoding's yes scores, does best on these very items."
)
DIFFERENCE = "vs plain"
_METRIC_TABLES = {
    "Closed metrics": labels.CLOSED,
    "Open answers and reports": labels.TEXT,
    "Clinical metrics": labels.CLINICAL,
    "By MedHEval's rules": labels.MEDHEVAL,
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(arms: Sequence[Arm]) -> list[Table]:
    rows = {
        "Closed questions": [_summary(arm) for arm in arms if arm.marks],
        **{title: list(_metric_rows(arms, names)) for title, names in _METRIC_TABLES.items()},
        "Against the best yes-bias": [row for arm in arms if (row := _bias(arm))],
        "Changed answers and cost": [_changes_and_cost(arm) for arm in arms],
    }
    return [_table(title, found) for title, found in rows.items() if found]


def cautions(arms: Sequence[Arm]) -> Iterator[str]:
    """What a reader must know before trusting a row."""
    for arm in arms:
        name = f"{arm.first.model}, {arm.first.method}"
        if arm.comparison is None:
            if arm.first.family not in ("plain", ""):
                yield f"{name}: there is no plain decoding under the same search to compare with."
            continue
        if arm.flagged:
            gained = " and ".join(LABELS[metric] for metric in arm.flagged)
            shift = number("yes_rate", arm.comparison.differences["yes_rate"].value, "+")
            yield (
                f"{name}: a yes-rate shift can explain the gain in {gained}. A constant bias on "
                f"plain decoding gives at least half of it. The yes-rate moved by {shift} points."
            )
        if arm.comparison.paired < len(arm.records):
            yield (
                f"{name}: differences use the {arm.comparison.paired} of {len(arm.records)} "
                "answers that plain decoding has too."
            )


def _table(title: str, rows: list[dict[str, str]]) -> Table:
    """Columns that are empty in every row are dropped."""
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    header = [name for name in names if any(row.get(name) for row in rows)]
    return Table(title, header, [[row.get(name, "") for name in header] for row in rows])


def _identity(arm: Arm, section: Section | None = None) -> dict[str, str]:
    search = "" if arm.first.search == "greedy" else arm.first.search
    size = arm.counts[section]["n"] if section else len(arm.records)
    return {"Model": arm.first.model, "Method": arm.first.method, "Search": search, "n": str(size)}


def _summary(arm: Arm) -> dict[str, str]:
    gain = arm.comparison.differences.get("accuracy") if arm.comparison else None
    yes_rate = arm.estimates.get("yes_rate")
    verdict = ""
    if gain:
        clear = "gain" if gain.value > 0 else "loss"
        verdict = clear if gain.excludes_zero else "no clear change"
    return _identity(arm, "closed") | {
        "Accuracy": with_interval("accuracy", arm.estimates["accuracy"]),
        DIFFERENCE: with_interval("accuracy", gain, "+") if gain else "",
        "Yes-rate": number("yes_rate", yes_rate.value) if yes_rate else "",
        "Majority": number("accuracy", majority_accuracy(arm.marks)),
        "Unparsed": str(arm.counts["closed"]["unparsed"]),
        "Time vs plain": _time_ratio(arm),
        "Verdict": verdict + ("; yes-rate shift" if "accuracy" in arm.flagged else ""),
    }


def _metric_rows(arms: Sequence[Arm], names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    shown = [name for name in names if any(name in arm.estimates for arm in arms)]
    for arm in arms:
        values = {name: arm.estimates[name].value for name in shown if name in arm.estimates}
        if not values:
            continue
        section: Section = (
            "closed" if "accuracy" in values or "medheval_accuracy" in values else "open"
        )
        yield _identity(arm, section) | {names[key]: number(key, values.get(key)) for key in shown}
        if arm.comparison:
            gains = arm.comparison.differences
            cells = {names[name]: with_interval(name, gains.get(name), "+") for name in shown}
            yield {"Method": DIFFERENCE} | cells


def _bias(arm: Arm) -> dict[str, str]:
    cells = {}
    for metric, bias in (arm.comparison.yes_bias if arm.comparison else {}).items():
        cells[f"Biased plain: {LABELS[metric]}"] = number(metric, bias.value)
        cells[f"Method's lead: {LABELS[metric]}"] = with_interval(metric, bias.lead, "+")
    explained = ", ".join(LABELS[metric] for metric in arm.flagged)
    return _identity(arm, "closed") | cells | {"Gain explained": explained} if cells else {}


def _changes_and_cost(arm: Arm) -> dict[str, str]:
    row = _identity(arm) | {"Failed": str(sum(each["failed"] for each in arm.counts.values()))}
    if arm.comparison:
        outcomes = Counter(change.outcome for change in arm.comparison.changes)
        row["Changed"] = str(outcomes.total())
        if arm.marks:
            row |= {"Fixed": str(outcomes["fixed"]), "Broken": str(outcomes["broken"])}
    spent = cost(arm.records)
    columns = {
        "seconds": "Seconds each",
        "new_tokens": "Tokens each",
        "tokens_per_second": "Tokens/s",
    }
    row |= {label: f"{spent[key]:.2f}" if spent else NO_VALUE for key, label in columns.items()}
    return row | {"Time vs plain": _time_ratio(arm)}


def _time_ratio(arm: Arm) -> str:
    ratio = arm.comparison.time_ratio if arm.comparison else None
    return f"{ratio:.2f}x" if ratio else ""
