"""Compiles a function of tensors ahead of time, and keeps the result for later processes."""

import hashlib
import inspect
import json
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
from torch import Tensor
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from medvcd_sdk.engine.encodings import content_key
from medvcd_sdk.engine.graphs import FreeDims, Function, Piece, cut, trace
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need

Runner = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {"cpp.enable_floating_point_contract_flag": "fast", "cpp.max_horizontal_fusion_size": 8}
# Making a layer's hundred temporary tensors would take a tenth of its time, on one core.
_CPU_OPTIONS = {"aot_inductor.allow_stack_allocation": True}
# Tracing sets process-wide flags in torch.
_TRACING = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("MEDVCD_CACHE") or user_cache_path("medvcd")) / "compiled"


@cache
def _source_digest(cls: type) -> bytes:
    """Remembered for each class, so one that is defined anew is looked at anew."""
    try:
        return hashlib.sha256(inspect.getsource(sys.modules[cls.__module__]).encode()).digest()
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
    classes = {cls for kind in set(map(type, objects)) for cls in kind.__mro__[:-1]}
    return [_engine_digest(), *sorted(set(map(_source_digest, classes)))]


def _hardware(device: torch.device) -> str:
    host = f"{torch.__version__} {sorted(torch.cpu.get_capabilities().items())}"
    if device.type == "cuda":
        return f"{host} {device} {torch.cuda.get_device_name(device)}"
    return f"{host} {torch.get_num_threads()}"


class Compiler:
    def __init__(self) -> None:
        self._runners: dict[str, Runner] = {}
        self.seconds = 0.0
        """Spent so far on compiling, or on loading what an earlier process compiled."""

    @staticmethod
    def check(adapter: Adapter, method: Method) -> None:
        model = adapter.model
        # The vision tower is not part of a step.
        stepped = {*adapter.decoder.modules(), *adapter.head.modules()}
        stepped |= {m for m in model.modules() if adapter.decoder in m.children()} - {model}
        hooks = [
            hook
            for module in stepped
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not getattr(hook, "__module__", "").startswith("transformers.")
        ]
        hooks += [m for m in stepped if "forward" in vars(m) and not hasattr(m, "_hf_hook")]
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
            "compiling would freeze the hooks on its decoder or head": hooks,
        }
        for reason, holds in refused.items():
            if holds:
                raise UnsupportedError(
                    f"{type(model).__name__} cannot be compiled: {reason}. Use compile=False."
                )

    def runner(
        self, key: bytes, function: Function, tensors: list[Tensor], free: Sequence[FreeDims]
    ) -> Runner:
        """Compiled `function`. `key` must cover everything that it depends on but `tensors`."""
        device = tensors[0].device
        layout = [
            (t.dtype, [dims.get(d, size) for d, size in enumerate(t.shape)], dims or t.stride())
            for t, dims in zip(tensors, free, strict=True)
        ]
        name = content_key(key, repr(layout), _hardware(device)).hex()
        with _TRACING:
            if name not in self._runners:
                start, path = time.perf_counter(), cache_folder() / f"{name}.json"
                if not path.is_file():
                    _build(path, function, tensors, free)
                self._runners[name] = _load(path, device)
                self.seconds += time.perf_counter() - start
        return self._runners[name]


def _build(path: Path, function: Function, tensors: list[Tensor], free: Sequence[FreeDims]) -> None:
    """Write the step's plan: its pieces, each compiled once, and what each reads."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        pieces, results = cut(trace(function, tensors, free))
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            calls = [(_compile(piece, Path(scratch)), piece.reads) for piece in pieces]
            Path(scratch, path.name).write_text(json.dumps({"calls": calls, "results": results}))
            Path(scratch, path.name).replace(path)
    except Exception as error:
        raise UnsupportedError(
            f"The decoding step did not compile ({type(error).__name__}). Compiling needs a C++ "
            f"compiler, a writable {path.parent} (set MEDVCD_CACHE) and a step that does not "
            "branch on tensor values. Use compile=False."
        ) from error


def _plain(sizes: Sequence[Any], replace: Callable[[Any], Any]) -> list[Any]:
    return [replace(size) if isinstance(size, torch.SymInt) else size for size in sizes]


def export(piece: Piece) -> Any:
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


def _compile(piece: Piece, scratch: Path) -> str:
    """The name of the piece's compiled file, which is a digest of its content."""
    from torch._inductor import aoti_compile_and_package

    layout = [
        (t.dtype, _plain(t.shape, lambda _: None), _plain(t.stride(), lambda _: None))
        for t in piece.examples
    ]
    code = [
        (n.op == "get_attr" or str(n.target), n.args, n.kwargs) for n in piece.graph.graph.nodes
    ]
    constants = list(piece.graph.buffers())
    device = piece.examples[0].device
    options = _OPTIONS | (_CPU_OPTIONS if device.type == "cpu" else {})
    name = content_key(repr((code, layout, options)), constants, _hardware(device)).hex() + ".pt2"
    if not (scratch.parent / name).is_file():
        built = scratch / name
        aoti_compile_and_package(export(piece), package_path=str(built), inductor_configs=options)
        built.replace(scratch.parent / name)
    return name


def _load(path: Path, device: torch.device) -> Runner:
    try:
        plan = json.loads(path.read_bytes())
        # Single-threaded, so that a CUDA graph can capture them.
        pieces = {
            name: torch._C._aoti.AOTIModelPackageLoader(
                str(path.with_name(name)),
                "model",
                True,
                1,
                -1 if device.index is None else device.index,
            )
            for name in {name for name, _ in plan["calls"]}
        }
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{path.parent} is damaged. Delete it to compile anew.") from error
    lock = threading.Lock()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        with lock:
            for name, reads in plan["calls"]:
                results = pieces[name].run([tensors[index] for index in reads])
                # A result from the stack comes in a buffer that the piece's next run overwrites.
                tensors += map(torch.clone, results) if device.type == "cpu" else results
        return [tensors[index] for index in plan["results"]]

    return run
