"""Finds a checkpoint's small files as transformers does."""

from transformers.utils import cached_file

WITHOUT_HUB_KERNELS = {"use_kernels": False}
"""For every model's `from_pretrained`, which on a GPU would download kernels and run them."""


def optional_file(place: str, name: str, revision: str | None) -> str | None:
    """The path of a file of a folder or a Hub repository, or None if it has none of that name."""
    path: str | None = cached_file(
        place, name, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return path
