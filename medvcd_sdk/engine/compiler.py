"""Compiles a function of tensors ahead of time, and keeps the result for later processes."""

import hashlib
import inspect
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from platformdirs import user_cache_path
from torch import Tensor, nn
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need

Function = Callable[..., Sequence[Tensor]]
Runner = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    # The wrapper is thousands of calls in a row, which optimising only makes slow to build.
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
_KEPT_ON_DISK = 64
# Tracing sets process-wide flags in torch.
_TRACING = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("MEDVCD_CACHE") or user_cache_path("medvcd")) / "compiled"


@cache
def _source_digest(module: str) -> bytes:
    try:
        return hashlib.sha256(inspect.getsource(sys.modules[module]).encode()).digest()
    except (OSError, TypeError):
        # Code from a notebook cannot be compared, so its graph serves this process alone.
        return os.urandom(32)


@cache
def _engine_digest() -> bytes:
    package = Path(__file__).parents[1]
    files = sorted(path for part in ("engine", "ops") for path in (package / part).glob("*.py"))
    versions = f"{torch.__version__} {transformers.__version__} {sys.version}".encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, files)])).digest()


def code_digests(objects: Iterable[object]) -> list[bytes]:
    """Changes whenever the classes of these objects, or the code that traces them, may have."""
    modules = {cls.__module__ for one in objects for cls in type(one).__mro__[:-1]}
    return [_engine_digest(), *map(_source_digest, sorted(modules))]


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{sorted(torch.cpu.get_capabilities().items())} {torch.get_num_threads()}"


class _Graph(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(self.function(tensors))


def trace(function: Function, tensors: list[Tensor], free: list[set[int]]) -> Any:
    """One graph, in which the `free` dimensions of each tensor may have any size.

    Export has no graph breaks: a step that read a tensor's value on the host would fail here.
    """
    shapes = [dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in free]
    return torch.export.export(_Graph(function), (tensors,), dynamic_shapes=[shapes], strict=False)


class Compiler:
    def __init__(self) -> None:
        self._runners: dict[str, Runner] = {}
        self.seconds = 0.0
        """Spent so far on compiling, or on loading what an earlier process compiled."""

    @staticmethod
    def check(adapter: Adapter, method: Method) -> None:
        model = adapter.model
        hooks = [
            hook
            for module in adapter.decoder.modules()
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not getattr(hook, "__module__", "").startswith("transformers.")
        ]
        devices = {weight.device for weight in adapter.decoder.parameters()}
        refused = {
            f"{method.name} has a decoding loop of its own": method.search(),
            "it is an encoder-decoder": model.config.is_encoder_decoder,
            "it has recurrent or compressed layers": any(
                type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
                for layer in DynamicCache(config=model.config).layers
            ),
            "its image's keys take the place of cache layers": {s.layer for s in adapter.sites}
            - {s.layer for s in adapter.sites if not s.cross},
            str(adapter.lacks(Need.ATTENTION)): adapter.lacks(Need.ATTENTION),
            "it is split over devices, or offloaded": len(devices) > 1
            or any(device.type == "meta" for device in devices),
            "compiling would freeze the hooks on its decoder": hooks,
        }
        for reason, holds in refused.items():
            if holds:
                raise UnsupportedError(
                    f"{type(model).__name__} cannot be compiled: {reason}. Use compile=False."
                )

    def runner(
        self, key: bytes, function: Function, tensors: list[Tensor], free: list[set[int]]
    ) -> Runner:
        """Compiled `function`. `key` must cover everything that it depends on but `tensors`."""
        device = tensors[0].device
        layout = [
            (t.dtype, [None if d in dims else size for d, size in enumerate(t.shape)])
            + (() if dims else t.stride())
            for t, dims in zip(tensors, free, strict=True)
        ]
        name = hashlib.sha256(key + f"{layout} {_hardware(device)}".encode()).hexdigest()
        with _TRACING:
            if name not in self._runners:
                start, path = time.perf_counter(), cache_folder() / f"{name}.pt2"
                if not path.is_file():
                    _build(path, function, tensors, free)
                self._runners[name] = _load(path, device)
                self.seconds += time.perf_counter() - start
        return self._runners[name]


def _build(path: Path, function: Function, tensors: list[Tensor], free: list[set[int]]) -> None:
    from torch._inductor import aoti_compile_and_package

    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            program = trace(function, tensors, free)
            aoti_compile_and_package(
                program, package_path=str(built), inductor_configs={**_OPTIONS}
            )
            built.replace(path)
    except Exception as error:
        raise UnsupportedError(
            f"The decoding step did not compile ({type(error).__name__}). Compiling needs a C++ "
            f"compiler, a writable {path.parent} (set MEDVCD_CACHE) and a step that does not "
            "branch on tensor values. Use compile=False."
        ) from error
    for old in sorted(path.parent.glob("*.pt2"), key=os.path.getmtime)[:-_KEPT_ON_DISK]:
        old.unlink(missing_ok=True)


def _load(path: Path, device: torch.device) -> Runner:
    from torch._inductor import aoti_load_package

    try:
        # Single-threaded, so that a CUDA graph can capture it.
        loader = aoti_load_package(path, True, -1 if device.index is None else device.index).loader
    except RuntimeError as error:
        raise UnsupportedError(f"{path} is damaged. Delete it, and it is compiled anew.") from error
    lock = threading.Lock()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        with lock:
            return list(loader.run(tensors))

    return run
