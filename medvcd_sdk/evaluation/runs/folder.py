"""Reading a run folder: `manifest.json` and `answers*.jsonl`. It needs no model and no torch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError, MedVCDError
from medvcd_sdk.evaluation.items import Record, check_format

MANIFEST = "manifest.json"
ANSWERS = "answers*.jsonl"
_TABLES = ("settings", "sources", "loaded")
_MOST_LEVELS = 32  # Of nesting in a manifest. A usual one has 6.
# Some folders of format 1 record a failure of storage as if it were an answer.
_STORAGE_FAILURES = (
    "InputError: The image file does not exist.",
    "InputError: The image file cannot be opened:",
)


class UnfinishedError(MedVCDError):
    """Storage or memory failed for some items. The rest are answered, and a resume asks these."""


@dataclass(frozen=True)
class Run:
    """What a run folder holds."""

    manifest: dict[str, Any]
    records: list[Record]  # Sorted by key, so the number of workers leaves no trace.

    @property
    def missing(self) -> int:
        """How many answers an unfinished run still lacks."""
        return max(0, int(self.manifest["expected_answers"]) - len(self.records))


def read_run(folder: str | Path) -> Run:
    """The manifest and every worker's answers. The run may be unfinished, or under way."""
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    records: dict[tuple[Any, ...], Record] = {}
    for record in _read_records(folder):
        if not str(record.error).startswith(_STORAGE_FAILURES):
            records.setdefault(record.key, record)
    return Run(manifest, [records[key] for key in sorted(records)])


def read_manifest(folder: Path) -> dict[str, Any]:
    """The settings that a run was made under, in a format that this release reads."""
    try:
        blank: dict[str, Any] = {name: {} for name in _TABLES} | {"versions": []}
        manifest: dict[str, Any] = blank | json.loads((folder / MANIFEST).read_bytes())
        number, whole = manifest["format"], isinstance(manifest["expected_answers"], int)
        whole &= all(type(manifest[name]) is type(blank[name]) for name in blank)
    except OSError as error:
        raise InputError(f"{folder} is not a run folder. {MANIFEST}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        whole = False
    if not whole or _deeper_than(_MOST_LEVELS, manifest):
        raise InputError(f"{folder / MANIFEST} is damaged, or is not a run's manifest.")
    check_format(number)
    return manifest


def _deeper_than(levels: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_deeper_than(levels - 1, each) for each in inner)


def changes(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Each difference between two manifests' settings, in words."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{name} was {old!r}, now {new!r}"
        return
    for key in old | new:
        before, after, path = old.get(key), new.get(key), f"{name}.{key}".lstrip(".")
        if before is None and isinstance(after, dict):
            yield f"{path} is new"
        elif after is None and isinstance(before, dict):
            yield f"{path} is gone"
        else:
            yield from changes(before, after, path)


def _read_records(folder: Path) -> Iterator[Record]:
    for path in sorted(folder.glob(ANSWERS)):
        try:
            with path.open("rb") as file:
                yield from _parse_records(file, path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _parse_records(lines: Iterable[bytes], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield Record.from_json(json.loads(line))
        except InputError:
            raise
        except (ValueError, TypeError, AttributeError, RecursionError):
            if not line.endswith(b"\n"):
                break  # A write that was cut short, or is still under way.
            raise InputError(
                f"{path}, line {number} is damaged. Delete that line, and resume the run to "
                "answer its item again."
            ) from None
