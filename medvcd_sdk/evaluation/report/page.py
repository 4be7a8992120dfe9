"""report.html: one page that asks no network for anything."""

from collections.abc import Mapping, Sequence
from typing import Any

from medvcd_sdk.evaluation.report.answers import MarkedAnswer
from medvcd_sdk.evaluation.report.comparison import DatasetComparison
from medvcd_sdk.evaluation.report.documents import Chapter
from medvcd_sdk.evaluation.report.labels import number
from medvcd_sdk.evaluation.report.pictures import Thumbnails
from medvcd_sdk.evaluation.report.plots import Plot
from medvcd_sdk.evaluation.report.tables import LEGEND, terms_in
from medvcd_sdk.pages.templates import templates


def page(
    headline: str,
    chapters: Sequence[Chapter],
    notes: Sequence[str],
    plots: Mapping[DatasetComparison, list[Plot]],
    answers: Mapping[DatasetComparison, list[MarkedAnswer]],
    pictures: Thumbnails,
) -> str:
    """The tables and plots as HTML, and the items as data that page.js shows a few at a time."""
    studies = [_study(study, marked, pictures) for study, marked in answers.items()]
    template = templates(__package__).get_template("page.html")
    return template.render(
        headline=headline,
        chapters=chapters,
        notes=notes,
        picture_notes=pictures.notes,
        plots=plots,
        legend=LEGEND,
        terms=terms_in(table for chapter in chapters for table in chapter.tables),
        data={"studies": studies, "pictures": pictures.addresses},
    )


def _study(
    study: DatasetComparison, answers: Sequence[MarkedAnswer], pictures: Thumbnails
) -> dict[str, Any]:
    places = {arm: place for place, arm in enumerate(study.arms)}
    seeded = len({each.record.seed for each in answers}) > 1
    shown = [metric for metric in study.mains if study.abouts[metric].section == "open"]
    items: dict[tuple[str, ...], dict[str, Any]] = {}
    for each in answers:
        it = each.record
        # Two answer files can use one id for different items.
        if (key := (it.id, it.kind, it.gold, it.image)) not in items:
            items[key] = {
                "id": it.id,
                "image": it.image,
                "pictures": pictures.of(it),
                "question": it.question,
                "options": it.options,
                "gold": it.gold,
                "groups": {"kind": it.kind.replace("_", "/")} | each.groups,
                "answers": [],
            }
        facts = [f"seed {it.seed}"] * seeded + ["abstained"] * it.abstained
        if each.read_as and each.read_as.lower() != it.reply.strip(" .\n").lower():
            facts.append(f"read as {each.read_as}")
        if it.confidence is not None:
            facts.append(f"confidence {it.confidence:.0%}")
        facts += [
            f"{study.abouts[metric].label} {number(study.abouts[metric], each.values[metric])}"
            for metric in shown
            if metric in each.values
        ]
        items[key]["answers"].append(
            (places[each.arm], it.error or it.reply, each.result, each.outcome, " · ".join(facts))
        )
    condition = study.arms[0].first.condition
    return {
        "title": study.title,
        "arms": [study.name(arm) for arm in study.arms],
        "caveat": ""
        if condition == "clean"
        else f"Images are shown as they were before {condition}.",
        "items": list(items.values()),
    }
