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

from medvcd_sdk.errors import UnsupportedError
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


def cache_folder() -> Path:
    """Where compiled code is kept."""
    return Path(os.environ.get("MEDVCD_CACHE") or user_cache_path("medvcd")) / "compiled"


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
            # Before it, AOTInductor writes invalid C++ for the step.
            "on a CPU that needs torch 2.14": "cpu" in kinds and torch.__version__ < "2.14",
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
        layout = [
            (t.dtype, [dims.get(d, size) for d, size in enumerate(t.shape)], dims or t.stride())
            for t, dims in zip(tensors, free, strict=True)
        ]
        name = content_key(key, repr(layout), _hardware()).hex()
        with _TRACING:
            if name not in self._runners:
                start, path = time.perf_counter(), cache_folder() / f"{name}.json"
                if not path.is_file():
                    _build(path, function, tensors, free)
                self._runners[name] = _load(path)
                self._seconds += time.perf_counter() - start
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
    name = content_key(repr((code, layout, _OPTIONS)), constants, _hardware()).hex() + ".pt2"
    if not (scratch.parent / name).is_file():
        built = scratch / name
        aoti_compile_and_package(
            export(piece), package_path=str(built), inductor_configs=dict(_OPTIONS)
        )
        built.replace(scratch.parent / name)
    return name


def _load(path: Path) -> Runner:
    try:
        plan = json.loads(path.read_bytes())
        # The public loader checks every argument at every run, which takes longer than a layer.
        pieces = {
            name: torch._C._aoti.AOTIModelPackageLoader(
                str(path.with_name(name)),
                "model",
                True,
                1,
                -1,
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
                tensors += map(torch.clone, results)
        return [tensors[index] for index in plan["results"]]

    return run
