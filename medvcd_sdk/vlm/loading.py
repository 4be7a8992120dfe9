"""`load`: from a checkpoint to a model that answers."""

import os
from typing import Any

import torch
from transformers import utils

from medvcd_sdk.engine.wrapped import AdapterSpec, wrap
from medvcd_sdk.errors import MedVCDError, OptionError, UnsupportedError
from medvcd_sdk.plugin.dual import DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, LoadOptions
from medvcd_sdk.plugin.registry import MethodSpec, find_loader, make_method, read_settings, unknown
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.model import CACHE_BYTES, VLM

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_FLASH_IS_INSTALLED = {
    "flash_attention_2": utils.is_flash_attn_2_available,
    "flash_attention_3": utils.is_flash_attn_3_available,
    "flash_attention_4": utils.is_flash_attn_4_available,
}
_REMOTE_CODE = ("trust_remote_code", "use_kernels", "kernel_config", "allow_all_kernels")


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
    if not isinstance(source, str | os.PathLike):
        raise OptionError("`load` takes a Hub id or a folder. For a model object, use `wrap`.")
    _refuse_remote_code(model_kwargs or {})
    wanted = LoadOptions(
        _placement(dtype, device_map) | (model_kwargs or {}),
        dict(processor_kwargs or {}),
        {name: os.fspath(place) for name, place in (parts or {}).items()},
    )
    checkpoint = Checkpoint(os.fspath(source), revision)
    loader = find_loader(checkpoint)
    for part in wanted.parts:
        if part not in loader.parts:
            raise unknown(f"part of {loader.name}:", part, loader.parts)
    try:
        model, prompter = loader.load(checkpoint, wanted)
    except ImportError as error:
        raise UnsupportedError(f"Loading this model needs another package. {error}") from error
    except (TypeError, ValueError) as error:
        if not model_kwargs or isinstance(error, MedVCDError):
            raise
        raise OptionError(f"The model does not load with these `model_kwargs`: {error}") from error
    dual = isinstance(prompter, DualPrompter)
    chosen = chosen if dual else chosen.with_tokenizer(prompter.tokenizer)
    wrapped = wrap(model, chosen, adapter=adapter, compile=compile)
    kind = DualVLM if dual else VLM
    return kind(wrapped, prompter, read_settings(method).get("threshold"), cache_bytes)


def _placement(dtype: str | torch.dtype | None, device_map: Any) -> dict[str, Any]:
    if device_map is None:
        device_map = "auto" if torch.cuda.is_available() else "cpu"
    for place in _each(device_map):
        if place not in (*_STRATEGIES, "disk"):
            _check_device(place)
    if dtype is None:
        dtype = "float32" if str(device_map) == "cpu" else "auto"
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    return {"dtype": getattr(torch, name, "auto"), "device_map": device_map}


def _each(setting: Any) -> list[Any]:
    """The values of a setting that is given once, or for each part of the model."""
    return list(setting.values()) if isinstance(setting, dict) else [setting]


def _check_device(place: Any) -> None:
    try:
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OptionError(
            f"device_map has {place!r}, which is no device of this machine. Try 'cpu' or 'auto'."
        ) from error


def _refuse_remote_code(model_kwargs: dict[str, Any]) -> None:
    kernels = list(map(str, _each(model_kwargs.get("attn_implementation"))))
    if any(map(model_kwargs.get, _REMOTE_CODE)) or any("/" in kernel for kernel in kernels):
        raise OptionError("`load` runs no remote code. Load the model yourself, and `wrap` it.")
    # In place of a flash attention that is missing, transformers fetches a kernel from the Hub.
    for kernel, is_installed in _FLASH_IS_INSTALLED.items():
        if kernel in kernels and not is_installed():
            raise UnsupportedError(
                f"{kernel} needs a GPU and its flash-attn package. Install that, or leave "
                "`attn_implementation` out."
            )
