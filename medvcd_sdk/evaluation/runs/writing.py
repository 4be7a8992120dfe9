"""Writing a run folder, so that workers can share it and any of them can die at any moment.

Each worker appends to a file of its own, and holds that file's lock while it lives. Workers
never wait for each other, beyond a brief lock on the folder.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout

from medvcd_sdk.errors import InputError, MedVCDError, OptionError
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.runs.folder import ANSWERS, MANIFEST, changes, read_manifest


@dataclass(frozen=True)
class Worker:
    rank: int = 0
    count: int = 1
    device: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        """As torchrun and accelerate describe it."""
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        values = [os.environ.get(name, default) for name, default in defaults.items()]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            raise OptionError(f"{', '.join(defaults)} are {values}; RANK counts from 0.")
        return cls(*map(int, values))


class AnswerWriter:
    def __init__(self, folder: Path, file: BinaryIO) -> None:
        self._folder, self._file = folder, file

    def append(self, records: Iterable[Record]) -> None:
        data = memoryview("".join(record.to_line() for record in records).encode())
        with writing_to(self._folder):
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())

    def record_model(self, name: str, facts: Mapping[str, Any]) -> None:
        """What is known only once a model has loaded. It too must not change within a run."""
        with writing_to(self._folder), _lock(self._folder, "folder"):
            manifest = read_manifest(self._folder)
            if name in manifest["loaded"]:
                _refuse_changes(self._folder, {name: manifest["loaded"][name]}, {name: facts})
            else:
                manifest["loaded"][name] = facts
                write_json(self._folder / MANIFEST, manifest)


@contextmanager
def open_run(folder: Path, manifest: Mapping[str, Any], worker: Worker) -> Iterator[AnswerWriter]:
    """Start the run that `manifest` describes, or join it where it stopped."""
    name = f"answers-{worker.rank}-of-{worker.count}.jsonl"
    own = _lock(folder, name)
    try:
        with writing_to(folder), _lock(folder, "folder"):
            files = list(folder.glob(ANSWERS))
            if (folder / MANIFEST).exists():
                read_manifest(folder)  # Another program's file of that name is left alone.
            elif files:
                raise InputError(f"{folder} holds answers but no {MANIFEST}. Choose another --out.")
            in_use = [path for path in files if not _mend(path, own_name=name)]
            if in_use or any(path.stat().st_size for path in files):
                _resume(folder, manifest)
            else:  # New, or a start that failed before its first answer and so binds nothing.
                write_json(folder / MANIFEST, manifest)
            own.acquire()
            file = (folder / name).open("ab", buffering=0)
        with file:
            yield AnswerWriter(folder, file)
    finally:
        own.release()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MedVCDError(
            f"Cannot write to {folder}: {error.strerror}. The answers so far are safe: once that "
            "is put right, the same command resumes."
        ) from None


def write_json(path: Path, value: object) -> None:
    """The file is whole or absent, never half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps(value, indent=2, default=str) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _lock(folder: Path, name: str) -> FileLock:
    return FileLock(folder / ".locks" / name)


def _resume(folder: Path, manifest: Mapping[str, Any]) -> None:
    saved = read_manifest(folder)
    _refuse_changes(folder, saved["settings"], manifest["settings"])
    if unseen := [each for each in manifest["versions"] if each not in saved["versions"]]:
        write_json(folder / MANIFEST, saved | {"versions": saved["versions"] + unseen})


def _refuse_changes(folder: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if found := list(changes(saved, json.loads(json.dumps(now, default=str)))):
        raise OptionError(
            f"Cannot resume {folder}: {'; '.join(found[:6])}. "
            "Restore the settings, or choose another --out."
        )


def _mend(path: Path, own_name: str) -> bool:
    """Drop a last line that a dead worker left unfinished. False if the worker is alive."""
    try:
        with _lock(path.parent, path.name).acquire(blocking=False), path.open("r+b") as file:
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
            if whole < file.tell():
                file.truncate(whole)
    except Timeout:
        # Only the other ranks of the same launch have shards that cannot overlap with ours.
        if path.name == own_name or path.name.split("-of-")[-1] != own_name.split("-of-")[-1]:
            raise InputError(
                f"Another process is still writing {path}. Wait for it, or stop it."
            ) from None
        return False
    return True
