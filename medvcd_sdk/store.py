"""A bounded store of tensors, keyed by content."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from cachetools import LRUCache
from torch import Tensor


def map_tensors(edit: Callable[[Tensor], Any], things: Any) -> Any:
    """`things`, which may be nested in lists, tuples and mappings, with each tensor edited."""
    return recursively_apply(edit, things)


def _digest(array: Any) -> str:
    tensor = torch.as_tensor(array).detach().cpu().contiguous()
    content = hashlib.sha256(tensor.view(-1).view(torch.uint8).numpy().data)
    return f"{tensor.dtype}{tensor.shape}{content.hexdigest()}"


def content_key(*things: Any) -> bytes:
    """A digest of nested tensors and plain values, and of the precision they would be run at."""
    plain = recursively_apply(
        _digest, things, test_type=lambda value: isinstance(value, Tensor | np.ndarray)
    )
    autocast = [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]
    return hashlib.sha256(repr((plain, autocast)).encode()).digest()


def bytes_in(things: Any) -> int:
    """The size of all the tensors nested in `things`."""
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.nbytes) or tensor, things)  # type: ignore[func-returns-value]
    return sum(sizes)


class Store:
    """Holds up to `limit` bytes. The least recently used values go first. Safe across threads."""

    def __init__(self, limit: int, size_of: Callable[[Any], int] = bytes_in) -> None:
        self._values: LRUCache[Any, Any] = LRUCache(limit, lambda value: size_of(value) + 1)
        self._lock = threading.Lock()

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        """The value under `key`, which `make` supplies if it is not held."""
        with self._lock:
            if key in self._values:
                return self._values[key]
        value = make()
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
        return value

    def clear(self) -> None:
        """Forget every value."""
        with self._lock:
            self._values.clear()
