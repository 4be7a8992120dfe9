"""Open an image's file, and tell a failure of the storage from a bad file."""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from medvcd_sdk.errors import InputError, StorageError
from medvcd_sdk.images.limits import DAMAGED, EMPTY, NO_PIXEL_DATA

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|(https?|ftp):/|data:)", re.IGNORECASE)
_SETTLING_SECONDS = 60
# A damaged file can ask for a position that no file has.
_NOT_THE_STORAGE = (errno.EINVAL, errno.EOVERFLOW, errno.ENAMETOOLONG)


def storage_error(error: BaseException) -> StorageError | None:
    """`error` in words that name no file, if it is a failure of the storage."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return StorageError("The image file does not exist. Check its path and its storage.")
    if isinstance(error, OSError) and error.errno and error.errno not in _NOT_THE_STORAGE:
        return StorageError(
            f"The image file cannot be read: {os.strerror(error.errno)}. "
            "Check its storage and its permissions, and try again."
        )
    return None


@contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open an image's file, so that its digest and its pixels can come from the same content.

    Raises `StorageError` if the file cannot be opened or read, if it changes before the block
    ends, or if `read_image` finds it cut short within a minute of its last change.
    """
    failure = None
    with _opened(os.fsdecode(path)) as stream:
        try:
            before = os.fstat(stream.fileno())
            try:
                yield stream
            except InputError as error:
                failure = error
            if _is_being_written(before, os.fstat(stream.fileno()), failure):
                failure = StorageError(
                    "The image file is being written, or a copy just left it empty or truncated. "
                    "Try again when it is whole."
                )
        except OSError as error:
            if not (failure := storage_error(error)):
                raise
    if failure:
        raise failure


class _Watched:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.failure: StorageError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except OSError as error:
            self.failure = storage_error(error)
            raise


@contextmanager
def watched(stream: BinaryIO) -> Iterator[BinaryIO]:
    """`stream`, with a failed read raised at the end: a decoder may take it for the file's end."""
    watcher = _Watched(stream)
    try:
        yield cast(BinaryIO, watcher)
    finally:
        if watcher.failure:
            raise watcher.failure from None


def _opened(name: str) -> BinaryIO:
    if _URL.match(name):
        raise InputError("URLs are never fetched. Pass the image's path or its bytes.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111  # Path's own raises for "~scan.dcm".
    try:
        if not path.is_dir():
            return path.open("rb")
        failure = InputError("The image path is a folder. Pass a file, or use read_study.")
    except (OSError, ValueError) as error:
        failure = storage_error(error) or InputError(
            "The image path is too long, or holds a character that no path can. "
            "Pass an image's content as bytes, not as text."
        )
    raise failure  # Outside the handler, whose error names the file.


def _is_being_written(
    before: os.stat_result, after: os.stat_result, failure: InputError | None
) -> bool:
    if not stat.S_ISREG(before.st_mode):
        return False
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        return True
    is_recent = abs(time.time() - after.st_mtime) < _SETTLING_SECONDS
    return is_recent and str(failure) in (DAMAGED, EMPTY, NO_PIXEL_DATA)
