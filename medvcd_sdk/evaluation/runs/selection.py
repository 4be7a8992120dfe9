"""Which items of a dataset a run uses: the split by image, the seeded subset and the limit."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import TYPE_CHECKING

from medvcd_sdk.errors import InputError, StorageError
from medvcd_sdk.evaluation.datasets.reading import read_items
from medvcd_sdk.evaluation.items import Item, seed_from
from medvcd_sdk.evaluation.runs.config import Dataset

if TYPE_CHECKING:
    from PIL.Image import Image

    from medvcd_sdk.images import Shown
    from medvcd_sdk.vlm.studies import Fit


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
        from medvcd_sdk.images import check_images, is_blank, read_image
        from medvcd_sdk.vlm.pictures import slices_apart
        from medvcd_sdk.vlm.studies import Studies, slices_shown, unread

        dataset, studies = self.dataset, Studies(fit, self.dataset.slices)
        reading = dataset.model_dump(include={"frame", "overlays"})
        reading["window"] = dataset.window or None
        with self.unchanged(item):
            sources = [unread(each, dataset.series, **reading) for each in item.sources]
            if dataset.frame is None:
                sources = [studies.read(each, len(sources)) for each in sources]
            check_images(slices_apart(sources))
            read = [
                [read_image(each, **reading)] if isinstance(each, Path | bytes) else each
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
                same = all(_content(each) == self.digests[each] for each in item.sources)
            except OSError as error:
                raise StorageError(f"The image cannot be read: {error.strerror}.") from None
            if not same:
                raise StorageError("The image has changed since the run began. Restore it.")

    def images_digest(self) -> str:
        """One digest of every item's images, in order."""
        return _digest([[self.digests[source] for source in item.sources] for item in self.items])

    def items_digest(self) -> str:
        """The same wherever the file lies, and however it is saved."""
        fields = ("id", "image", "question", "gold", "kind", "options", "category")
        return _digest([[getattr(item, name) for name in fields] for item in self.items])


class _Digests(dict[Path | bytes, str]):
    """Reads each image once, and only if it is needed."""

    def __missing__(self, source: Path | bytes) -> str:
        try:
            return self.setdefault(source, _content(source))
        except OSError as error:
            raise MissingImagesError(
                f"An image cannot be opened: {error.strerror}.", [Path(str(source))]
            ) from None


def _content(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return sha256(source).hexdigest()[:16]
    if source.is_dir() or source.name.upper() == "DICOMDIR":
        return _digest(sorted(map(_file_content, _files_of(source))))[:16]
    return _file_content(source)


def _files_of(study: Path) -> list[Path]:
    from medvcd_sdk.images.folders import files_listed, files_under

    if study.is_dir():  # Less what a file browser leaves behind.
        return [f for f in files_under(study) if not f.name.startswith((".", "Thumbs.db"))]
    with study.open("rb") as file:
        return files_listed(file, study.parent)


def _file_content(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, sha256).hexdigest()[:16]


def select(dataset: Dataset) -> Selection:
    """Read a dataset, choose its items and check that their images are there."""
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
        # By content, so that a copy under another name, or in another dataset, falls alike.
        _require_images(items, dataset)
        items = [item for item in items if _part(digests[item.sources[0]], dataset) == dataset.part]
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


def _part(digest: str, dataset: Dataset) -> str:
    return (
        "dev"
        if seed_from("part", dataset.split_seed, digest) / 2**63 < dataset.dev_share
        else "test"
    )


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


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()
