"""Writes files whole or not at all, and closed to users outside the owner's group.

The umask still applies, so `umask 007` lets a group share a folder and `umask 077` shuts it out.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from medvcd_sdk.errors import InputError, UnsupportedError


def private_opener(path: str | os.PathLike[str], flags: int, mode: int = 0o660) -> int:
    """An `opener` for the built-in `open`: a file that it creates is closed to other users."""
    return os.open(path, flags, mode)


def make_private_folder(folder: Path) -> None:
    """Create `folder`, closed to other users, unless it exists."""
    folder.mkdir(0o770, parents=True, exist_ok=True)


def replace_file(path: Path, content: bytes, mode: int = 0o660) -> None:
    """Put `content` at `path`. If that fails, what was there before is left whole."""
    with replacing(path, mode) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, mode: int = 0o660) -> Iterator[BinaryIO]:
    """`replace_file` for content that is written a piece at a time."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:  # A pipe or a device, such as /dev/stdout, is not replaced.
            yield file
        return
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb", opener=partial(private_opener, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o770)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_format(number: object, latest: int, what: str) -> None:
    """Refuse a file that a later release wrote, in a format that this one does not know."""
    if number not in range(1, latest + 1):
        raise InputError(
            f"This {what} has format {number!r}, and this release reads up to {latest}. "
            "Upgrade medvcd-sdk."
        )


class DiskCache:
    """A folder of the user's cache. It gives back only what this user or root stored, intact."""

    def __init__(self, name: str) -> None:
        root = Path(os.environ.get("MEDVCD_CACHE") or user_cache_path("medvcd"))
        self.folder = root.expanduser() / name
        fix = "Set MEDVCD_CACHE to a folder of your own"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            trusted = _is_trusted(self.folder.stat())
        except OSError as error:
            raise UnsupportedError(f"Cannot use {self.folder}: {error.strerror}. {fix}.") from None
        if not trusted:
            raise UnsupportedError(
                f"Other users can write to the cache {self.folder}, so it is not used. {fix} or, "
                "if this one is yours, close it with `chmod 700`."
            )

    def read(self, name: str) -> bytes | None:
        """The entry, or None if it is absent, damaged or open to another user's changes."""
        try:
            with (self.folder / name).open("rb") as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(sha256().digest_size), file.read()
        except OSError:
            return None
        return content if checksum == _checksum(name, content) else None

    def write(self, name: str, content: bytes) -> None:
        """Store an entry, in place of any other of that name."""
        (self.folder / name).unlink(missing_ok=True)  # Or it would pass on its permissions.
        replace_file(self.folder / name, _checksum(name, content) + content, 0o600)


def _checksum(name: str, content: bytes) -> bytes:
    return sha256(f"{name}\n".encode() + content).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows has access lists in place of these bits.
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
