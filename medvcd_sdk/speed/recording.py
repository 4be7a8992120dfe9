"""Records a step's kernels as a CUDA graph, and replays that graph in later steps and calls."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.swaps import Place

Results = TypeVar("Results")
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


def _record(
    work: Callable[[], Results], pool: Any, stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Results]:
    """The graph of `work`, which is not executed, and the tensors that a replay will fill."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, "thread_local")
            try:
                with _NoReads():
                    return graph, work()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        raise UnsupportedError(
            "The decoding step could not be recorded as a CUDA graph, which needs a step that "
            "does not branch on tensor values. Use compile=False."
        ) from error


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
        results, start = step(), time.perf_counter()
        torch.cuda.empty_cache()  # A graph cannot use the memory that torch has set aside.
        # The graphs take turns, and their results are copied at once, so they can share memory.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        self._graphs[kind] = _record(step, pool, torch.cuda.Stream(results[0].device))
        self.seconds += time.perf_counter() - start
        return results

    def wipe(self) -> None:
        """Leave nothing of a call's prompt in the tensors."""
        torch._foreach_zero_(self._private)


class Recordings:
    """A wrapper's recordings. Its calls on a GPU take turns, so one call at a time uses them."""

    def __init__(self) -> None:
        self._kept: LRUCache[Any, Recording] = LRUCache(_MOST_KEPT)
        self._last: dict[torch.device, tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = {}

    def record_for_one_call(
        self, work: Callable[[], Results], device: torch.device
    ) -> tuple[torch.cuda.CUDAGraph, Results]:
        """A graph in the memory of the last such one, which must be on the same stream for that."""
        last, stream = self._last.get(device) or (None, torch.cuda.Stream(device))
        graph, results = _record(work, last and last.pool(), stream)
        self._last[device] = graph, stream
        return graph, results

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
