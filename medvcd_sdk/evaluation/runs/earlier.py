"""Whether a run that an earlier release began can go on, with one kind of answer in each score."""

import io
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.evaluation.runs.editions import EDITION, AnswerTraits, Pixels, changes_between
from medvcd_sdk.evaluation.runs.folder import Run
from medvcd_sdk.evaluation.runs.jobs import UnitJob
from medvcd_sdk.evaluation.runs.plan import RunPlan
from medvcd_sdk.images.raster import FORMATS

_EIGHT_BIT_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")


def check_comparable(folder: Path, plan: RunPlan, run: Run, thinker: str | None = None) -> None:
    """Refuse if the answers that any worker has yet to give would differ in kind from the run's.

    `thinker` names a model that thinks before it replies, which shows only once it has loaded.
    """
    if run.edition == EDITION or not (pending := list(_pending(plan, run))):
        return
    items = {(item.dataset, item.id): item for each in plan.selections for item in each.items}
    pixels_of = cache(_pixels)
    references = list(map(pixels_of, plan.retriever.sources)) if plan.retriever else []
    retrieved = max(references, default=Pixels.EIGHT_BIT)

    def case(edition: int, model: str, family: str, item: Item) -> AnswerTraits:
        pixels = max(map(pixels_of, item.sources))
        pixels = max(pixels, retrieved) if family.endswith("+retrieval") else pixels
        return AnswerTraits(
            edition, family, bool(item.choices) or item.closed, pixels, model == thinker
        )

    cases = {case(EDITION, *each) for each in pending} | {
        case(run.editions[record.key], record.model, record.family, item)
        for record in run.records
        if (item := items.get((record.dataset, record.id)))
    }
    for change in changes_between(cases):
        if not change.slight:
            raise OptionError(
                f"Cannot resume {folder}: an earlier release {change.before}, so one score would "
                "mix two kinds of answer. The folder still scores and reports as it is. Choose "
                "another --out, or finish it with that release."
            )


def _pending(plan: RunPlan, run: Run) -> Iterable[tuple[str, str, Item]]:
    for unit in plan.units():
        for model in plan.experiment.models:
            for arm, item in UnitJob(plan, model.name, unit, run.editions).pending():
                yield model.name, arm.family, item


def _pixels(source: Path | bytes) -> Pixels:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            if file.read(132)[128:] == b"DICM":  # Its preamble may be a TIFF file's.
                return Pixels.MEDICAL
            image = Image.open(file, formats=FORMATS)
    except (OSError, Image.DecompressionBombError):
        return Pixels.MEDICAL
    deep = ";16" in str(image.tile)  # Pillow opens 16-bit colour as plain RGB.
    plain = image.format in _EIGHT_BIT_FORMATS and not deep
    return Pixels.EIGHT_BIT if plain else Pixels.OTHER_RASTER
