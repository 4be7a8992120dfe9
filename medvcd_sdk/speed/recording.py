"""Records a step's kernels as a CUDA graph, and replays that graph in later steps and calls."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.swaps import Place

# Each holds a cache of its own size on the GPU.
_MOST_KEPT = 4
_LARGEST_COPIED = 2**20


class _NoReads(TorchFunctionMode):
    """Raises before CUDA would. After CUDA's own error, the process could no longer sample."""

    READS = ("__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "tolist")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self.READS and args[0].is_cuda:
            raise RuntimeError(f"The step calls `{func.__name__}` on a tensor.")
        return func(*args, **kwargs or {})


class Recording:
    """The graphs for one shape of step, and the tensors that they read and write.

    The first `private` of those hold a call's prompt and answer.
    """

    def __init__(self, tensors: list[Tensor], private: int) -> None:
        self.tensors, self.seconds = tensors, 0.0
        self._private = tensors[:private]
        self._graphs: dict[str, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def run(self, kind: str, step: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Replay this kind of step. The first time, run `step` and then record it."""
        if kind in self._graphs:
            graph, results = self._graphs[kind]
            graph.replay()
            return results
        results, start, graph = step(), time.perf_counter(), torch.cuda.CUDAGraph()
        # The graphs take turns, and their results are copied at once, so they can share memory.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        try:
            with (
                torch.cuda.device(results[0].device),
                torch.cuda.graph(graph, pool, torch.cuda.Stream(), "thread_local"),
                _NoReads(),
            ):
                self._graphs[kind] = graph, step()  # Recording executes nothing.
        except RuntimeError as error:
            self._graphs.pop(kind, None)
            raise UnsupportedError(
                "The decoding step could not be recorded as a CUDA graph, which needs a step that "
                "does not branch on tensor values. Use compile=False."
            ) from error
        self.seconds += time.perf_counter() - start
        return results

    def wipe(self) -> None:
        """Leave nothing of a call's prompt in the tensors."""
        torch._foreach_zero_(self._private)


class Recordings:
    """A wrapper's recordings. Its calls on a GPU take turns, so one call at a time uses them."""

    def __init__(self) -> None:
        self._kept: LRUCache[Any, Recording] = LRUCache(_MOST_KEPT)

    @property
    def seconds(self) -> float:
        """Spent on recording those that are kept."""
        return sum(recording.seconds for recording in self._kept.values())

    def adopt(self, key: bytes, places: Sequence[Place], weights: Sequence[Place]) -> Recording:
        """The recording for these tensors, each of which it replaces by an equal one of its own."""
        copied, addresses = list(places), []
        for holder, name in weights:
            weight = holder[name]
            # Each call has its own copy of some small buffers, such as rotary frequencies.
            if isinstance(weight, nn.Parameter) or weight.nbytes > _LARGEST_COPIED:
                addresses.append((weight.data_ptr(), weight.dtype, weight.shape))
            else:
                copied.append((holder, name))
        tensors = [holder[name] for holder, name in copied]
        shapes = [(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors]
        identity = (key, *addresses, *shapes)
        if recording := self._kept.get(identity):
            torch._foreach_copy_(recording.tensors, tensors)
        else:
            own = [*tensors[: len(places)], *map(torch.clone, tensors[len(places) :])]
            recording = self._kept[identity] = Recording(own, len(places))
        for (holder, name), tensor in zip(copied, recording.tensors, strict=True):
            holder[name] = tensor
        return recording
