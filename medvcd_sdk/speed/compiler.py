"""Compiles a function of tensors ahead of time, and keeps the result for later processes."""

import hashlib
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.files import DiskCache
from medvcd_sdk.hf.copying import hooks_on
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need
from medvcd_sdk.speed.graphs import FreeDims, Function, Piece, cut, trace
from medvcd_sdk.speed.recording import Recordings
from medvcd_sdk.store import content_key

Runner = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.max_horizontal_fusion_size": 8,
    # Making a layer's hundred temporary tensors would take a tenth of its time, on one core.
    "aot_inductor.allow_stack_allocation": True,
}
_OWN_PACKAGES = ("medvcd_sdk", "medvcd_adapters")
_VERSIONED = ("torch", "transformers", "abc", "typing")
# Tracing sets process-wide flags in torch.
_TRACING = threading.Lock()


@cache
def _package_digest(package: str) -> bytes:
    if package in _VERSIONED:
        return f"{torch.__version__} {transformers.__version__} {sys.version}".encode()
    files = sorted(Path(str(sys.modules[package].__file__)).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


@cache
def _class_digest(cls: type) -> bytes:
    """Remembered for each class, so one that is defined anew is looked at anew."""
    package = cls.__module__.partition(".")[0]
    # Other code may import anything, so each process traces it again. Pieces that come out the
    # same are still not compiled again.
    return _package_digest(package) if package in _OWN_PACKAGES + _VERSIONED else os.urandom(32)


def code_digests(objects: Iterable[object]) -> list[bytes]:
    """Changes whenever the classes of these objects, or the code that traces them, may have."""
    classes = {cls for kind in set(map(type, objects)) for cls in kind.__mro__[:-1]}
    return sorted(set(map(_class_digest, classes)))


def _hardware() -> str:
    capabilities = sorted(torch.cpu.get_capabilities().items())
    return f"{torch.__version__} {capabilities} {torch.get_num_threads()}"


class _Step(NamedTuple):
    """A compiled step: the pieces that it calls, the tensors that each reads, and their code."""

    calls: Sequence[tuple[str, Sequence[int]]]
    results: Sequence[int]
    packages: dict[str, bytes]


def why_not_static(adapter: Adapter, method: Method) -> str | None:
    """Why the steps of this model and method cannot run on a static cache, if they cannot."""
    model = adapter.model
    # The vision tower is not part of a step.
    stepped = {*adapter.decoder.modules(), *adapter.head.modules()}
    stepped |= {m for m in model.modules() if adapter.decoder in m.children()} - {model}
    hooks = [
        hook
        for module in stepped
        for hook in hooks_on(module).values()
        if not getattr(hook, "__module__", "").startswith("transformers.")
    ]
    hooks += [m for m in stepped if "forward" in vars(m) and not hasattr(m, "_hf_hook")]
    devices = {weight.device for weight in adapter.decoder.parameters()}
    kinds = {device.type for device in devices}
    refused = {
        f"{method.name} has a decoding loop of its own": method.search(),
        "it is an encoder-decoder": model.config.is_encoder_decoder,
        "it has recurrent or compressed layers": any(
            type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
            for layer in DynamicCache(config=model.config).layers
        ),
        "its image's keys take the place of cache layers": adapter.image_cache_layers,
        str(adapter.lacks(Need.ATTENTION)): adapter.lacks(Need.ATTENTION),
        "it is split over devices, or offloaded": len(devices) > 1 or "meta" in kinds,
        "it is on neither a CPU nor a CUDA GPU": kinds - {"cpu", "cuda"},
        "compiling would freeze the hooks on its decoder or head": hooks,
    }
    return next((reason for reason, holds in refused.items() if holds), None)


class Compiler:
    """What a wrapper has compiled for a CPU, or recorded on a GPU."""

    def __init__(self) -> None:
        self.recordings = Recordings()
        self._runners: dict[str, Runner] = {}
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """Spent so far on recording, compiling, or loading what an earlier process compiled."""
        return self._seconds + self.recordings.seconds

    @staticmethod
    def check(adapter: Adapter, method: Method) -> None:
        """Refuse a model or method whose steps cannot be compiled."""
        reason = why_not_static(adapter, method)
        # Before it, AOTInductor writes invalid C++ for the step.
        if next(adapter.decoder.parameters()).is_cpu and torch.__version__ < "2.14":
            reason = reason or "on a CPU that needs torch 2.14"
        if reason:
            raise UnsupportedError(
                f"{type(adapter.model).__name__} cannot be compiled: {reason}. Use compile=False."
            )

    def runner(
        self, key: bytes, function: Function, tensors: list[Tensor], free: Sequence[FreeDims]
    ) -> Runner:
        """Compiled `function`. `key` must cover everything that it depends on but `tensors`."""
        layout = [
            (t.dtype, [dims.get(d, size) for d, size in enumerate(t.shape)], dims or t.stride())
            for t, dims in zip(tensors, free, strict=True)
        ]
        name = content_key(key, repr(layout), _hardware()).hex()
        with _TRACING:
            if name not in self._runners:
                start, disk = time.perf_counter(), DiskCache("compiled")
                plan = f"{name}.json"
                step = _read(disk, plan) or _build(disk, plan, function, tensors, free)
                self._runners[name] = _load(step)
                self._seconds += time.perf_counter() - start
        return self._runners[name]


def _read(disk: DiskCache, name: str) -> _Step | None:
    """The stored step, unless any part of it must be built again."""
    if not (stored := disk.read(name)):
        return None
    plan = json.loads(stored)
    names = {piece for piece, _ in plan["calls"]}
    packages = {piece: package for piece in names if (package := disk.read(piece))}
    return _Step(**plan, packages=packages) if packages.keys() == names else None


def _build(
    disk: DiskCache, name: str, function: Function, tensors: list[Tensor], free: Sequence[FreeDims]
) -> _Step:
    """Trace the step, compile the pieces that `disk` lacks, and store it."""
    try:
        pieces, results = cut(trace(function, tensors, free))
        calls = [(_name_of(piece), piece.reads) for piece in pieces]
        distinct = {key: piece for (key, _), piece in zip(calls, pieces, strict=True)}
        packages = {key: disk.read(key) or _compile(disk, key, distinct[key]) for key in distinct}
        disk.write(name, json.dumps({"calls": calls, "results": results}).encode())
    except Exception as error:
        raise UnsupportedError(
            f"The decoding step did not compile ({type(error).__name__}). Compiling needs a C++ "
            f"compiler, a writable {disk.folder} (set MEDVCD_CACHE) and a step that does not "
            "branch on tensor values. Use compile=False."
        ) from error
    return _Step(calls, results, packages)


def _plain(sizes: Sequence[Any], replace: Callable[[Any], Any]) -> list[Any]:
    return [replace(size) if isinstance(size, torch.SymInt) else size for size in sizes]


def export(piece: Piece) -> Any:
    """The piece in the form that the compiler takes."""
    examples = tuple(
        torch.empty_strided(
            *(_plain(sizes, lambda size: size.node.hint) for sizes in (t.shape, t.stride())),
            dtype=t.dtype,
            device=t.device,
        )
        for t in piece.examples
    )
    shapes = [
        {d: torch.export.Dim.DYNAMIC for d, size in enumerate(t.shape) if not isinstance(size, int)}
        for t in piece.examples
    ]
    return torch.export.export(piece.graph, examples, dynamic_shapes=shapes)


def _name_of(piece: Piece) -> str:
    """A digest of all that decides its machine code."""
    layout = [
        (t.dtype, _plain(t.shape, lambda _: None), _plain(t.stride(), lambda _: None))
        for t in piece.examples
    ]
    code = [
        (n.op == "get_attr" or str(n.target), n.args, n.kwargs) for n in piece.graph.graph.nodes
    ]
    constants = list(piece.graph.buffers())
    return content_key(repr((code, layout, _OPTIONS)), constants, _hardware()).hex() + ".pt2"


def _compile(disk: DiskCache, name: str, piece: Piece) -> bytes:
    """The piece's machine code, which is also stored."""
    from torch._inductor import aoti_compile_and_package

    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, name)
        aoti_compile_and_package(
            export(piece), package_path=str(built), inductor_configs=dict(_OPTIONS)
        )
        package = built.read_bytes()
    disk.write(name, package)
    return package


def _open(package: bytes) -> Any:
    """Loads from a private copy, so that the bytes that run are those that were checked."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "piece.pt2")).write_bytes(package)
            # The public loader checks every argument at every run, which takes longer than a layer.
            return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1)
    except (OSError, RuntimeError) as error:
        raise UnsupportedError(
            "The compiled code did not load. It needs room in a temporary folder from which "
            "programs may run, and the system libraries that it was built with. Empty the cache "
            "to compile anew, or use compile=False."
        ) from error


def _load(step: _Step) -> Runner:
    calls, outputs = step.calls, step.results
    pieces = {name: _open(package) for name, package in step.packages.items()}
    lock = threading.Lock()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        with lock:
            for name, reads in calls:
                results = pieces[name].run([tensors[index] for index in reads])
                # A result from the stack comes in a buffer that the piece's next run overwrites.
                tensors += map(torch.clone, results)
        return [tensors[index] for index in outputs]

    return run
