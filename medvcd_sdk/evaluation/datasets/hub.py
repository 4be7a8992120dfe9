"""Datasets of the `datasets` library: on the Hub by name, or in a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.[A-Za-z][A-Za-z0-9]{1,6}")
_SAVED = ("state.json", "dataset_dict.json")  # What `save_to_disk` writes.


def is_dataset(path: Path) -> bool:
    """Whether `path` is a folder or a Hub id, with or without ":split" or ":config:split".

    A mistyped file name, or a name under a folder that is here, is never sent to the Hub.
    """
    source, _ = _parts(path)
    if path.is_file() or source.exists():
        return source.is_dir() and not path.is_file()
    name = _HUB_ID.fullmatch(source.as_posix())
    return bool(name and not _FILE_NAME.fullmatch(source.name) and not Path(name[1]).exists())


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of one split: by default "test", or the only one. Images stay undecoded."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{path} is a folder or a Hub id, which needs medvcd-sdk's 'datasets' extra: "
            "pip install '.[datasets]'. Or name a data file."
        ) from None
    try:
        rows, inside = _split(datasets, path), folder_of(path).resolve()
        labels = {
            column: feature.names
            for column, feature in (rows.features or {}).items()
            if isinstance(feature, datasets.ClassLabel)
        }
        for batch in rows.with_format("arrow").iter(batch_size=64):
            for row in batch.to_pylist():
                for column, names in labels.items():
                    row[column] = None if row[column] in (None, -1) else names[row[column]]
                yield {column: _portable(cell, inside) for column, cell in row.items()}
    except InputError:
        raise
    except Exception as error:  # From the network, the files, or any of the library's parsers.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the dataset {path} ({type(error).__name__}: {cause}). Name a data file, "
            "a dataset's folder, or a Hub id as owner/name:config:split."
        ) from None


def folder_of(path: Path) -> Path:
    """Where the image paths of a data file or a dataset's folder start from."""
    source, _ = _parts(path)
    return source if source.is_dir() else path.parent


def _portable(cell: Any, folder: Path) -> Any:
    """An image's path from the dataset's folder, so that a run can resume after that has moved."""
    if isinstance(cell, dict) and Path(cell.get("path") or "").is_relative_to(folder):
        return cell | {"path": Path(cell["path"]).relative_to(folder).as_posix()}
    return cell


def _parts(path: Path) -> tuple[Path, list[str]]:
    name, *choices = path.name.split(":")
    return (path.parent / name, choices) if choices and not path.exists() else (path, [])


def _split(datasets: Any, path: Path) -> Any:
    source, choices = _parts(path)
    config = choices[0] if len(choices) > 1 else None
    if any((source / name).is_file() for name in _SAVED):
        splits = datasets.load_from_disk(str(source))
    elif source.is_dir():  # Streamed, so that no copy of it is left in the library's cache.
        splits = datasets.load_dataset(str(source.resolve()), config, streaming=True)
    elif choices:
        return datasets.load_dataset(source.as_posix(), config, split=choices[-1])
    else:
        splits = datasets.load_dataset(source.as_posix())
    if not isinstance(splits, dict):
        return splits
    split = choices[-1] if choices else next(iter(splits)) if len(splits) == 1 else "test"
    if split not in splits:
        raise InputError(
            f"{source} has no split {split!r}. Name one of {', '.join(splits)}, as in "
            f"{source}:{next(iter(splits))}."
        )
    return splits[split]
