"""Whether a run that release 0.1.0 began can go on, without two kinds of answer in one score."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.items import Item, Record
from medvcd_sdk.evaluation.runs.plan import Plan

_EIGHT_BIT_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")


def check_comparable(
    folder: Path, plan: Plan, earlier: Sequence[Record], pending: Iterable[Item]
) -> None:
    """Refuse to answer `pending` if that release's answers would now come out differently."""
    keys = {(record.dataset, record.id) for record in earlier if not record.error}
    done = [
        item for each in plan.selections for item in each.items if (item.dataset, item.id) in keys
    ]
    if not done:
        return
    sources = {source for item in done for source in item.sources}
    if any(map(_is_closed, done)) and any(map(_is_closed, pending)):
        cause = "asked and weighed closed questions in another way"
    elif not all(
        map(_is_eight_bit, sources.union(plan.retriever.sources if plan.retriever else ()))
    ):
        cause = "may have shown DICOM, TIFF and 16-bit images with other pixels"
    else:
        return
    raise OptionError(
        f"Cannot resume {folder}: the release that began it {cause}, so one score would mix two "
        "kinds of answer. The folder still scores and reports as it is. Choose another --out, or "
        "finish it with that release."
    )


def _is_closed(item: Item) -> bool:
    return bool(item.choices) or item.closed


def _is_eight_bit(source: Path | bytes) -> bool:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(file, formats=_EIGHT_BIT_FORMATS) as image:
            return ";16" not in str(image.tile)  # Pillow opens 16-bit colour as plain RGB.
    except (OSError, Image.DecompressionBombError):
        return False
