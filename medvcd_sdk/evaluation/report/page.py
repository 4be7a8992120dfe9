"""report.html: one page that asks no network for anything."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from medvcd_sdk.evaluation.report.answers import Marked
from medvcd_sdk.evaluation.report.comparison import Study
from medvcd_sdk.evaluation.report.documents import Chapter
from medvcd_sdk.evaluation.report.labels import number
from medvcd_sdk.evaluation.report.pictures import Pictures
from medvcd_sdk.evaluation.report.plots import Plot
from medvcd_sdk.evaluation.report.tables import LEGEND


def page(
    headline: str,
    chapters: Sequence[Chapter],
    notes: Sequence[str],
    plots: Mapping[Study, list[Plot]],
    answers: Mapping[Study, list[Marked]],
    pictures: Pictures,
) -> str:
    """The tables and plots as HTML, and the items as data that page.js shows a few at a time."""
    template, style, script = (
        files("medvcd_sdk.evaluation.report").joinpath(f"page.{ending}").read_text("utf-8")
        for ending in ("html", "css", "js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = _base64
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    studies = [_study(study, marked, pictures) for study, marked in answers.items()]
    return environment.from_string(template).render(
        headline=headline,
        chapters=chapters,
        notes=notes,
        picture_notes=pictures.notes,
        plots=plots,
        legend=LEGEND,
        data={"studies": studies, "pictures": pictures.addresses},
        style=style,
        script=script,
        script_digest=_base64(sha256(script.encode()).digest()),
    )


def _base64(content: bytes) -> str:
    return b64encode(content).decode()


def _study(study: Study, answers: Sequence[Marked], pictures: Pictures) -> dict[str, Any]:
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
