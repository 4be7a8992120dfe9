"""The report's tables as plain text, which each format then escapes and lays out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from medvcd_sdk.evaluation.metrics.closed import majority_accuracy
from medvcd_sdk.evaluation.report.comparison import DatasetComparison, PooledArm
from medvcd_sdk.evaluation.report.labels import NO_VALUE, interval, number, with_interval
from medvcd_sdk.evaluation.scores import Section, cost

LEGEND = (
    "↓ marks a score where lower is better. Bold is the best value in its column, or among a "
    "model's rows, however small its lead. Brackets are 95% intervals in which each image counts "
    "once, paired for differences. Verdicts also allow for the number of comparisons, by Holm's "
    "rule; the intervals do not. Seeds are pooled. Each method is compared with plain decoding "
    "under the same model and search. The best yes-bias is the constant that, added to plain "
    "decoding's yes scores, does best on these very items."
)
DIFFERENCE = "vs plain"
_TERMS = {
    ("Majority",): "Majority is the accuracy of always giving the commonest answer.",
    ("Unparsed",): "Unparsed counts the replies from which no answer could be read.",
    ("Acc-A", "Acc-M", "Acc-S", "Acc-R"): (
        "Acc-A, Acc-M, Acc-S and Acc-R are the accuracy on questions about anatomy, measurements, "
        "symptoms and radiological technique."
    ),
}
_MOST_COLUMNS = 6  # Of scores: as many as fit across A4 beside the names.


@dataclass(frozen=True)
class Cell:
    """A figure or a word. A score may have an interval, and its difference from plain decoding."""

    text: str = ""
    interval: str = ""
    change: str = ""
    merit: float | None = None  # The higher, the better.
    is_best: bool = False


@dataclass(frozen=True)
class ScoreGrid:
    """A row for each arm. The first `names` columns say which."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    names: int


def tables(study: DatasetComparison, verdicts: Mapping[PooledArm, str]) -> list[ScoreGrid]:
    """All of a study's tables, with its summary first."""
    arms = study.arms
    found = [table(study, "Summary", {arm: _summary(study, arm, verdicts) for arm in arms})]
    homes = {name: (about.table, about.section) for name, about in study.abouts.items()}
    for title, section in dict.fromkeys(homes.values()):
        metrics = [name for name, home in homes.items() if home == (title, section)]
        for part, names in _in_parts(title, metrics):
            rows = {
                arm: _size(arm, section) | score_cells(study, arm, names)
                for arm in arms
                if arm.counts[section]["n"]
            }
            found.append(table(study, part, rows))
    found += _breakdowns(study)
    found.append(table(study, "Against the best yes-bias", {a: _bias(study, a) for a in arms}))
    found.append(table(study, "Changed answers and cost", {a: _changes_and_cost(a) for a in arms}))
    return [each for each in found if each.rows]


def terms_in(shown: Iterable[ScoreGrid]) -> list[str]:
    """A sentence on each of these tables' headings that does not explain itself."""
    words = {word for each in shown for heading in each.header for word in heading.split()}
    return [sentence for names, sentence in _TERMS.items() if words.intersection(names)]


def table(
    study: DatasetComparison, title: str, rows: Mapping[PooledArm, Mapping[str, Cell]]
) -> ScoreGrid:
    """Name the rows, mark each column's best value, and drop empty rows and columns."""
    cells = {arm: dict(row) for arm, row in rows.items() if row}
    columns = dict.fromkeys(n for row in sorted(cells.values(), key=len, reverse=True) for n in row)
    header = [n for n in columns if any(row.get(n, Cell()).text for row in cells.values())]
    for peers in study.contests:
        for column in header:
            _mark_best([cells[arm] for arm in peers if column in cells.get(arm, {})], column)
    fields = ["model"] * study.many_models + ["method"]
    fields += ["search"] * any(arm.first.search != "greedy" for arm in cells)
    body = [
        [Cell(getattr(arm.first, field)) for field in fields] + [row.get(n, Cell()) for n in header]
        for arm, row in cells.items()
    ]
    return ScoreGrid(title, [*map(str.capitalize, fields), *header], body, len(fields))


def score_cells(
    study: DatasetComparison, arm: PooledArm, metrics: Iterable[str]
) -> dict[str, Cell]:
    """An arm's value of each metric, under that metric's heading."""
    return {study.heading(metric): _score(study, arm, metric) for metric in metrics}


def change_cell(study: DatasetComparison, arm: PooledArm, metric: str) -> Cell:
    """An arm's difference from plain decoding, for a column of its own."""
    if not (gain := arm.comparison.differences.get(metric) if arm.comparison else None):
        return Cell()
    about = study.abouts[metric]
    return Cell(number(about, gain.value, "+"), interval(about, gain, "+"))


def cautions(study: DatasetComparison) -> Iterator[str]:
    """What a reader must know before trusting a row."""
    shifted: dict[str, list[str]] = {}
    by_control: dict[str, list[str]] = {}
    for arm in study.arms:
        name = study.name(arm)
        if arm.comparison is None:
            if arm.first.family not in ("plain", ""):
                yield f"{name}: there is no plain decoding under the same search to compare with."
            continue
        if arm.first.search != "greedy":
            by_control.setdefault(study.plain_name(arm), []).append(name)
        if arm.flagged:
            gained = " and ".join(study.abouts[metric].label for metric in arm.flagged)
            shift = change_cell(study, arm, "yes_rate").text
            shifted.setdefault(gained, []).append(f"{name} ({shift})")
        if arm.comparison.paired < len(arm.records):
            yield (
                f"{name}: differences use the {arm.comparison.paired} of {len(arm.records)} "
                "answers that plain decoding has too."
            )
    for control, names in by_control.items():
        yield f"Compared with {control}: {'; '.join(names)}."
    for gained, names in shifted.items():
        yield (
            f"{gained}: a yes-rate shift can explain the gain. A constant bias on "
            "plain decoding gives at least half of it for these methods, whose yes-rates moved by "
            f"the points in brackets: {'; '.join(names)}."
        )
    if len({frozenset(record.id for record in arm.records) for arm in study.arms}) > 1:
        yield "The rows do not all cover the same items, so the best value may be on easier ones."


def _in_parts(title: str, columns: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    parts = ceil(len(columns) / _MOST_COLUMNS)
    for part in range(parts):
        start, end = (ceil(each * len(columns) / parts) for each in (part, part + 1))
        yield title if parts == 1 else f"{title} ({part + 1} of {parts})", columns[start:end]


def _mark_best(rows: list[dict[str, Cell]], column: str) -> None:
    merits = {merit for row in rows if (merit := row[column].merit) is not None}
    for row in rows if len(merits) > 1 else []:
        row[column] = replace(row[column], is_best=row[column].merit == max(merits))


def _size(arm: PooledArm, section: Section) -> dict[str, Cell]:
    return {"n": Cell(str(arm.counts[section]["n"]))}


def _score(study: DatasetComparison, arm: PooledArm, metric: str) -> Cell:
    if not (estimate := arm.estimates.get(metric)):
        return Cell(NO_VALUE)
    about = study.abouts[metric]
    gain = arm.comparison.differences.get(metric) if arm.comparison else None
    text = number(about, estimate.value)
    return Cell(
        text,
        interval(about, estimate),
        with_interval(about, gain, "+") if gain else "",
        # As printed, so that values that read alike are marked alike.
        merit=float(text) * (-1 if about.better == "lower" else 1) if about.better else None,
    )


def _summary(
    study: DatasetComparison, arm: PooledArm, verdicts: Mapping[PooledArm, str]
) -> dict[str, Cell]:
    if study.metric not in arm.estimates:
        return {}
    section = study.about.section
    row = _size(arm, section) | {
        study.heading(study.metric): replace(_score(study, arm, study.metric), change=""),
        DIFFERENCE: change_cell(study, arm, study.metric),
    }
    if section == "closed":
        if yes_rate := arm.estimates.get("yes_rate"):
            row["Yes-rate"] = Cell(number(study.abouts["yes_rate"], yes_rate.value))
        if study.metric == "accuracy":
            row["Majority"] = Cell(number(study.about, majority_accuracy(arm.marks)))
        row["Unparsed"] = Cell(str(arm.counts[section]["unparsed"]))
    return row | {"Verdict": Cell(verdicts.get(arm, ""))}


def _breakdowns(study: DatasetComparison) -> Iterator[ScoreGrid]:
    whole = {(arm.first.model, arm.first.method): arm for arm in study.arms}
    for column, groups in study.breakdowns.items():
        for metric in study.mains:
            scored = {
                value: found
                for value, arms in groups.items()
                if (found := [arm for arm in arms if metric in arm.estimates])
            }
            for title, values in _in_parts(f"{study.heading(metric)} by {column}", list(scored)):
                rows: dict[PooledArm, dict[str, Cell]] = {arm: {} for arm in study.arms}
                for value in values:
                    size = max(
                        arm.counts[study.abouts[metric].section]["n"] for arm in scored[value]
                    )
                    for arm in scored[value]:
                        row = rows[whole[arm.first.model, arm.first.method]]
                        row[f"{value} (n = {size})"] = _score(study, arm, metric)
                yield table(study, title, rows)


def _bias(study: DatasetComparison, arm: PooledArm) -> dict[str, Cell]:
    cells = {}
    for metric, bias in (arm.comparison.yes_bias if arm.comparison else {}).items():
        about = study.abouts[metric]
        cells[f"Biased plain: {about.label}"] = Cell(number(about, bias.value))
        cells[f"Method's lead: {about.label}"] = Cell(
            number(about, bias.lead.value, "+"), interval(about, bias.lead, "+")
        )
    explained = ", ".join(study.abouts[metric].label for metric in arm.flagged)
    return cells | {"Gain explained": Cell(explained)} if cells else {}


def _changes_and_cost(arm: PooledArm) -> dict[str, Cell]:
    row = {"Failed": str(sum(each["failed"] for each in arm.counts.values()))}
    if arm.comparison:
        outcomes = Counter(change.outcome for change in arm.comparison.changes)
        row["Changed"] = str(outcomes.total())
        if arm.marks or outcomes.keys() & {"fixed", "broken"}:
            row |= {"Fixed": str(outcomes["fixed"]), "Broken": str(outcomes["broken"])}
    columns = {
        "seconds": "Seconds each",
        "new_tokens": "Tokens each",
        "tokens_per_second": "Tokens/s",
    }
    if spent := cost(arm.records):
        row |= {label: f"{spent[key]:.2f}" for key, label in columns.items()}
    if arm.comparison and arm.comparison.time_ratio:
        row["Time vs plain"] = f"{arm.comparison.time_ratio:.2f}x"
    return {label: Cell(text) for label, text in row.items()}
