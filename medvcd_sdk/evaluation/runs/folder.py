"""Reading a run folder: `manifest.json` and `answers*.jsonl`. It needs no model and no torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.items import Record, check_format

MANIFEST = "manifest.json"
ANSWERS = "answers*.jsonl"


@dataclass(frozen=True)
class Run:
    manifest: dict[str, Any]
    records: list[Record]  # Sorted by key, so the number of workers leaves no trace.

    @property
    def missing(self) -> int:
        """How many answers an unfinished run still lacks."""
        return max(0, int(self.manifest["expected_answers"]) - len(self.records))


def read_run(folder: str | Path) -> Run:
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    records: dict[tuple[Any, ...], Record] = {}
    for record in _read_records(folder):
        records.setdefault(record.key, record)
    return Run(manifest, [records[key] for key in sorted(records)])


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        number, _ = manifest["format"], manifest["expected_answers"]
    except OSError as error:
        raise InputError(f"{folder} is not a run folder. {MANIFEST}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / MANIFEST} is damaged, or is not a run's manifest.") from None
    check_format(number)
    return manifest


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
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield Record.from_json(json.loads(line))
                except InputError:
                    raise
                except (ValueError, TypeError, AttributeError):
                    if not line.endswith(b"\n"):
                        break  # A write that was cut short, or is still under way.
                    raise InputError(
                        f"{path}, line {number} is damaged. Delete that line, and resume the "
                        "run to answer its item again."
                    ) from None
