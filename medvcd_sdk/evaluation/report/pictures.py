"""Finding the images that a run was shown, and copying their pixels alone for the page."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from medvcd_sdk.errors import InputError, MedVCDError
from medvcd_sdk.evaluation.items import Item, Record, grouped
from medvcd_sdk.evaluation.runs.config import Dataset
from medvcd_sdk.evaluation.runs.folder import read_manifest
from medvcd_sdk.evaluation.runs.selection import select
from medvcd_sdk.evaluation.scores import Scores
from medvcd_sdk.images import is_study, read_image, read_study
from medvcd_sdk.pages.templates import data_url

FOLDER = "report-images"
MOST_EMBEDDED = 500  # About 20 MB of page. More go into FOLDER, and load as they are shown.
_SIDE = 640
_READERS = 2  # Each may hold a whole large image.
_Key = tuple[str, str, str]  # A dataset's name, an item's id and its image's name.


class _View(NamedTuple):
    source: Path | bytes
    window: str | None = None
    frame: int | None = None
    overlays: bool | None = None
    study: tuple[int, int] | None = None  # Its series, and how many of the slices were shown.


_Views = dict[_Key, list[_View]]


@dataclass
class Thumbnails:
    """The page's images, and notes on those that are absent or unconfirmed."""

    addresses: list[str] = field(default_factory=list)  # Each is a data URL or one of `files`.
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    places: dict[_Key, list[int]] = field(default_factory=dict)

    def of(self, record: Record) -> list[int]:
        """Where this answer's images are in `addresses`."""
        return self.places.get(key_of(record), [])


def find_pictures(scores: Scores, images: Path | None = None) -> Thumbnails:
    """Read each item's images. `images` is their folder, if it has moved or no run records it."""
    views, notes = find_views(scores.records, scores.paths, images, scores.items)
    pictures = Thumbnails(notes=notes)
    wanted = dict.fromkeys(key_of(record) for record in scores.records if record.image)
    distinct = list(dict.fromkeys(view for key in wanted for view in views.get(key, [])))
    with ThreadPoolExecutor(_READERS) as pool:
        copies = {
            v: jpeg for v, jpeg in zip(distinct, pool.map(_copy, distinct), strict=True) if jpeg
        }
    for jpeg in copies.values():
        if len(copies) > MOST_EMBEDDED:
            # Named by content, so that an earlier page never shows another item's image.
            pictures.addresses.append(f"{FOLDER}/{sha256(jpeg).hexdigest()[:20]}.jpg")
            pictures.files[pictures.addresses[-1]] = jpeg
        else:
            pictures.addresses.append(data_url(jpeg, "image/jpeg"))
    places = {view: place for place, view in enumerate(copies)}
    for key in wanted:
        pictures.places[key] = [places[view] for view in views.get(key, []) if view in places]
    if lacking := sum(not found for found in pictures.places.values()):
        pictures.notes.append(
            f"No image is shown for {lacking:,} of {len(wanted):,} items. If the images are "
            "elsewhere, name their folder with --images."
        )
    pictures.notes = list(dict.fromkeys(pictures.notes))
    return pictures


def find_views(
    records: Sequence[Record], runs: Iterable[Path], images: Path | None, items: Iterable[Item] = ()
) -> tuple[_Views, list[str]]:
    """Each answer's image files and how they were read, by its `key_of`; and notes on doubts."""
    if images and not images.is_dir():
        raise InputError(f"{images} is not a folder. Correct --images.")
    datasets, notes = grouped(records, lambda record: record.dataset), []
    views: _Views = _named(records, images) if images else _of_items(items)
    for folder in filter(Path.is_dir, runs):
        manifest = read_manifest(folder)
        for name in sorted(datasets.keys() & manifest.get("settings", {}).get("datasets", {})):
            found, note = _of_run(folder, manifest, name, datasets[name], images)
            views |= found
            notes += [f"{name}: {note}"] if note else []
    for key, record in {key_of(each): each for each in records if each.shown}.items():
        views[key] = _with_slices(views.get(key, []), record)
    return views, notes


def _of_run(
    folder: Path,
    manifest: Mapping[str, Any],
    name: str,
    records: Sequence[Record],
    images: Path | None,
) -> tuple[_Views, str]:
    try:
        settings, places = (manifest[table]["datasets"][name] for table in ("settings", "sources"))
        digest, size = settings["images_sha256"], settings["items"]
        candidates = list(_candidates(folder, name, places, settings, images))
    except (KeyError, TypeError, ValueError):  # The scores need none of this, so they go ahead.
        return {}, "" if images else "the manifest does not say where the images are."
    has_changed = False
    # An earlier release split by image. Only the digest tells which split a run had.
    splits = (True,) if settings.get("part", "all") == "all" else (True, False)
    for dataset, by_patient in product(candidates, splits):
        with suppress(MedVCDError):
            selection = select(dataset, by_patient)
            if selection.images_digest() == digest:
                return _of_items(selection.items, *_reading(dataset)), ""
            has_changed |= len(selection.items) == size
    if has_changed:
        note = "the images are not those that the run was shown, so they are left out."
        return {key_of(record): [] for record in records}, note
    for dataset in candidates:
        views = _named(records, dataset.images or dataset.data.parent, *_reading(dataset))
        if any(_exists(view.source) for each in views.values() for view in each):
            return views, (
                "the data file or some images have gone or changed. Each item's first image was "
                "found by its name, and cannot be confirmed as the one that the model saw."
            )
    return {}, ""


def _candidates(
    folder: Path,
    name: str,
    places: Mapping[str, Any],
    settings: Mapping[str, Any],
    moved: Path | None,
) -> Iterator[Dataset]:
    """The dataset as the run had it, in each place where its files may now be."""
    options = {key: value for key, value in settings.items() if key in Dataset.model_fields}
    # A path as it was typed starts where the run did: here, or else somewhere above its folder.
    starts = (Path(), *folder.resolve().parents)
    found = (
        at
        for key in ("data", "images")
        if places[key]
        for at in starts
        if _exists(at / places[key])
    )
    start = next(found, Path())
    data, images = start / places["data"], places["images"] and start / places["images"]
    tried = [(data, images)]
    if moved:
        tried = [*product([data, moved / data.name, moved.parent / data.name], [moved]), *tried]
    for data, images in dict.fromkeys(tried):
        yield Dataset.model_validate(options | {"name": name, "data": data, "images": images})


def _reading(dataset: Dataset) -> tuple[str | None, int | None, bool | None]:
    return dataset.window, dataset.frame, dataset.overlays


def _of_items(items: Iterable[Item], *reading: Any) -> _Views:
    return {key_of(item): [_View(each, *reading) for each in item.sources] for item in items}


def _named(records: Iterable[Record], folder: Path, *reading: Any) -> _Views:
    keys = {key_of(record) for record in records if record.image}
    return {key: [_View(folder / key[-1], *reading)] for key in keys}


def _with_slices(views: Sequence[_View], record: Record) -> list[_View]:
    shown = ((each["series"], len(each["indices"])) for each in record.shown)
    return [v._replace(study=next(shown, None)) if is_study(v.source) else v for v in views]


def key_of(item: Item | Record) -> _Key:
    """What the answers to one item share."""
    return item.dataset, item.id, item.image


def _exists(source: Path | bytes) -> bool:
    return os.path.exists(source)  # noqa: PTH110  # Path's own raises in a closed folder.


def _copy(view: _View) -> bytes | None:
    """None if the pixels cannot be read."""
    reading: dict[str, Any] = {"window": view.window or None, "overlays": view.overlays}
    try:
        if view.study:
            series, slices = view.study
            reading |= {"series": series, "slices": slices, "allow_gaps": True}  # As it was run.
            return as_jpeg(read_study(view.source, **reading))
        return as_jpeg(read_image(view.source, frame=view.frame, **reading))
    except MedVCDError:
        return None


def as_jpeg(shown: Image.Image | Sequence[Image.Image], side: int = _SIDE) -> bytes:
    """An image or a study's slices, at most `side` pixels a side, with no tag or other metadata."""
    image = shown.copy() if isinstance(shown, Image.Image) else _sheet(shown)
    image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return file.getvalue()


def _sheet(slices: Sequence[Image.Image]) -> Image.Image:
    """A study's slices in rows, as on a film."""
    columns, (width, height) = ceil(len(slices) ** 0.5), slices[0].size
    sheet = Image.new("RGB", (columns * width, ceil(len(slices) / columns) * height))
    for place, image in enumerate(slices):
        sheet.paste(image, (place % columns * width, place // columns * height))
    return sheet
