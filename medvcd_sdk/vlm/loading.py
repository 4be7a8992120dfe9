import os
from typing import Any

import torch

from medvcd_sdk.engine.wrapped import AdapterSpec, wrap
from medvcd_sdk.errors import OptionError
from medvcd_sdk.plugin.dual import DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, LoadOptions
from medvcd_sdk.plugin.registry import MethodSpec, find_loader, make_method, read_settings, unknown
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import CACHE_BYTES, VLM

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _check_placement(device_map: Any) -> None:
    if isinstance(device_map, str) and device_map not in _STRATEGIES:
        try:
            torch.empty(0, device=device_map)
        except (RuntimeError, AssertionError) as error:
            raise OptionError(
                f"device_map={device_map!r} is no device of this machine. Try 'cpu' or 'auto'."
            ) from error


def load(
    source: str | os.PathLike[str],
    method: MethodSpec = "medvcd",
    *,
    compile: bool = False,
    dtype: str | torch.dtype | None = None,
    device_map: Any = None,
    revision: str | None = None,
    adapter: AdapterSpec = None,
    processor_kwargs: dict[str, Any] | None = None,
    model_kwargs: dict[str, Any] | None = None,
    parts: dict[str, str] | None = None,
    cache_bytes: int = CACHE_BYTES,
    **options: Any,
) -> VLM:
    """Load a checkpoint from a folder or the Hub, with its processor and prompt template.

    By default it goes on the GPUs in its own dtype or, without any, on the CPU in float32. `parts`
    names weights that the checkpoint lacks, such as {"base": folder}. `options` are the method's.
    """
    chosen = make_method(method, **options)
    if device_map is None:
        device_map = "auto" if torch.cuda.is_available() else "cpu"
    _check_placement(device_map)
    if not isinstance(source, str | os.PathLike):
        raise OptionError("`load` takes a Hub id or a folder. For a model object, use `wrap`.")
    if dtype is None:
        dtype = "float32" if device_map == "cpu" else "auto"
    if (dtype_name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if (model_kwargs or {}).get("trust_remote_code"):
        raise OptionError("`load` runs no remote code. Load the model yourself, and `wrap` it.")
    checkpoint = Checkpoint(os.fspath(source), revision)
    loader = find_loader(checkpoint)
    for part in parts or {}:
        if part not in loader.parts:
            raise unknown(f"part of {loader.name}:", part, loader.parts)
    placement = {"dtype": getattr(torch, dtype_name, "auto"), "device_map": device_map}
    model, prompter = loader.load(
        checkpoint,
        LoadOptions(
            placement | (model_kwargs or {}),
            dict(processor_kwargs or {}),
            {name: os.fspath(place) for name, place in (parts or {}).items()},
        ),
    )
    dual = isinstance(prompter, DualPrompter)
    chosen = chosen if dual else chosen.with_tokenizer(prompter.tokenizer)
    wrapped = wrap(model, chosen, adapter=adapter, compile=compile)
    kind = DualVLM if dual else VLM
    return kind(wrapped, prompter, read_settings(method).get("threshold"), cache_bytes)
