"""Finds a checkpoint's small files as transformers does."""

from transformers.utils import cached_file


def optional_file(place: str, name: str, revision: str | None) -> str | None:
    """The path of a file of a folder or a Hub repository, or None if it has none of that name."""
    path: str | None = cached_file(
        place, name, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return path
