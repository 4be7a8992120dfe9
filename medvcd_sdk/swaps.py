"""Puts values in place for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Place = tuple[Any, str]
"""A mapping, and the name under which it holds a value."""

_ABSENT = object()


@contextmanager
def temporarily_set(swaps: Sequence[tuple[Place, Any]]) -> Iterator[None]:
    """Give each place its value, and afterwards restore what it held."""
    before = [holder.get(name, _ABSENT) for (holder, name), _ in swaps]
    try:
        for (holder, name), value in swaps:
            holder[name] = value
        yield
    finally:
        for ((holder, name), _), value in zip(swaps, before, strict=True):
            if value is _ABSENT:
                holder.pop(name, None)
            else:
                holder[name] = value
