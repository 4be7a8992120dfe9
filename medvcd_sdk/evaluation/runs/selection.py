"""Which items of a dataset a run uses: the split by patient, the seeded subset and the limit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medvcd_sdk.errors import InputError, OptionError, StorageError
from medvcd_sdk.evaluation.contents import content_digest, json_digest
from medvcd_sdk.evaluation.datasets.reading import read_items
from medvcd_sdk.evaluation.items import Item, seed_from
from medvcd_sdk.evaluation.runs.config import Dataset

if TYPE_CHECKING:
    from PIL.Image import Image

    from medvcd_sdk.asking.studies import Fit
    from medvcd_sdk.images import Shown


class MissingImagesError(InputError):
    """Its message names rows only, since a file name can identify a patient. See `paths`."""

    def __init__(self, message: str, paths: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.paths = paths


@dataclass(frozen=True)
class Selection:
    """The items of one dataset that a run asks, and what their images held when it began."""

    dataset: Dataset
    items: list[Item]
    digests: Mapping[Path | bytes, str]  # Of each image's content.

    @property
    def images(self) -> set[str]:
        """The digests of the images in use."""
        return {self.digests[source] for item in self.items for source in item.sources}

    def read_images(self, item: Item, fit: "Fit") -> "tuple[list[Image], tuple[Shown, ...]]":
        """The item's images as the dataset's settings show them, and which slices those are."""
        from medvcd_sdk.asking.pictures import named, slices_apart
        from medvcd_sdk.asking.studies import Studies, slices_shown, unread
        from medvcd_sdk.images import check_images, is_blank, read_image

        dataset, studies = self.dataset, Studies(fit, self.dataset.slices)
        reading = dataset.model_dump(include={"frame", "overlays"})
        reading["window"] = dataset.window or None
        with self.unchanged(item):
            sources = [unread(each, dataset.series, **reading) for each in item.sources]
            if dataset.frame is None:
                sources = [studies.read(each, len(sources)) for each in sources]
            check_images(slices_apart(sources))
            read = [
                [named(read_image(each, **reading), each)]
                if isinstance(each, Path | bytes)
                else each
                for each in sources
            ]
        if any(all(map(is_blank, each)) for each in read):
            raise InputError("The image is blank. Check the file, and any window.")
        return [image for each in read for image in each], slices_shown(sources)

    @contextmanager
    def unchanged(self, item: Item) -> Iterator[None]:
        """Around a read of the item's images: a StorageError if they are not those of the start."""
        try:
            yield
        finally:  # After a failure too, which is no fault of the item if its file was replaced.
            try:
                same = all(content_digest(each) == self.digests[each] for each in item.sources)
            except OSError as error:
                raise StorageError(f"The image cannot be read: {error.strerror}.") from None
            if not same:
                raise StorageError("The image has changed since the run began. Restore it.")

    def images_digest(self) -> str:
        """One digest of every item's images, in order."""
        return json_digest(
            [[self.digests[source] for source in item.sources] for item in self.items]
        )

    def items_digest(self) -> str:
        """The same wherever the file lies, and however it is saved."""
        fields = ("id", "image", "question", "gold", "kind", "options", "category")
        return json_digest([[getattr(item, name) for name in fields] for item in self.items])


class _Digests(dict[Path | bytes, str]):
    """Reads each image once, and only if it is needed."""

    def __missing__(self, source: Path | bytes) -> str:
        try:
            return self.setdefault(source, content_digest(source))
        except OSError as error:
            raise MissingImagesError(
                f"An image cannot be opened: {error.strerror}.", [Path(str(source))]
            ) from None


def select(dataset: Dataset, by_patient: bool = True) -> Selection:
    """Read a dataset, choose its items and check that their images are there.

    Without `by_patient`, parts go by each item's first image, as in runs of earlier releases.
    """
    items = read_items(
        dataset.data,
        dataset.images,
        name=dataset.name,
        columns=dataset.columns,
        where=dataset.where,
        max_images=dataset.max_images,
    )
    digests = _Digests()
    if dataset.skip_missing:
        items = [item for item in items if _has_images(item)]
    if dataset.part != "all":
        _require_images(items, dataset)
        keys = [digests[item.sources[0]] for item in items]
        if by_patient:
            keys = _patients(items, dataset, digests)
        parts = (_part(key, dataset) for key in keys)
        items = [item for item, part in zip(items, parts, strict=True) if part == dataset.part]
    if dataset.subset is not None:
        drawn = sorted(items, key=lambda item: seed_from("subset", dataset.split_seed, item.image))
        chosen = {item.id for item in drawn[: dataset.subset]}
        items = [item for item in items if item.id in chosen]
    items = items[: dataset.limit]
    if not items:
        raise InputError(
            f"No item of {dataset.name} is left to run. Check --images, --part and --dev-share."
        )
    _require_images(items, dataset)
    return Selection(dataset, items, {s: digests[s] for item in items for s in item.sources})


def check_same_part(selection: Selection, folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuse to resume a run, given its manifest's `settings`, if its part was split by image."""
    dataset = selection.dataset
    begun = settings.get("datasets", {}).get(dataset.name, {}).get("data_sha256")
    if dataset.part == "all" or begun in (None, selection.items_digest()):
        return
    with suppress(InputError):  # Then the settings differ too, which has a message of its own.
        if begun == select(dataset, by_patient=False).items_digest():
            raise OptionError(
                f"Cannot resume {folder}: the release that began it split {dataset.name} by image, "
                "which could put one patient in both dev and test. Parts now go by patient, and "
                "hold other items. The folder still scores and reports as it is. Choose another "
                "--out, and tune again."
            )


def _patients(items: list[Item], dataset: Dataset, digests: _Digests) -> list[str]:
    from medvcd_sdk.evaluation.patients import patients_of

    keys = patients_of(items, dataset.columns.get("patient"), digests.__getitem__)
    if len(set(keys)) == 1 and len({digests[item.sources[0]] for item in items}) > 1:
        raise InputError(
            f"{dataset.name} cannot be split into dev and test: its ids, DICOM tags or shared "
            "images make it all one patient's. If anonymising gave everyone one id, name a column "
            "that tells them apart: --column patient=NAME."
        )
    return keys


def _part(key: str, dataset: Dataset) -> str:
    is_dev = seed_from("part", dataset.split_seed, key) / 2**63 < dataset.dev_share
    return "dev" if is_dev else "test"


def _has_images(item: Item) -> bool:
    return bool(item.sources) and all(map(_exists, item.sources))


def _exists(source: Path | bytes) -> bool:
    try:
        return isinstance(source, bytes) or source.is_file() or source.is_dir()
    except OSError:  # Too long to be a name, or in a closed folder.
        return False


def _require_images(items: list[Item], dataset: Dataset) -> None:
    if lacking := [item for item in items if not _has_images(item)]:
        paths = {s for item in lacking for s in item.sources if isinstance(s, Path)}
        own = dataset.data if dataset.data.is_dir() else dataset.data.parent
        raise MissingImagesError(
            f"Images are missing from {dataset.images or own} for {len(lacking)} "
            f"of {len(items)} items, first at {lacking[0].where}. Correct --images, or leave "
            "those items out with --skip-missing.",
            sorted(path for path in paths if not _exists(path)),
        )
