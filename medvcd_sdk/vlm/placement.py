"""Where a model goes, and in what precision."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.plugin.registry import unknown

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# The image's path to the decoder, and the head: they are small, and rounding them costs most.
_NOT_QUANTISED = ".*(vision|visual|image|perceiver|projector|connector|lm_head).*"


def placement(dtype: str | torch.dtype | None, device_map: Any, compile: bool) -> dict[str, Any]:
    """`dtype` and `device_map` for `from_pretrained`, checked, and with their defaults."""
    if device_map is None:
        device_map = "auto" if default_device() == "cuda" else "cpu"
    if compile and device_map == "auto" and torch.cuda.is_available():
        # "auto" would split even a small model, and a compiled step runs on one device.
        device_map = f"cuda:{torch.cuda.current_device()}"
    for place in each_part(device_map):
        if place not in (*_STRATEGIES, "disk"):
            _check_device(place)
    if (name := str(dtype or "auto").removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    return {"dtype": getattr(torch, name, "auto"), "device_map": device_map}


def default_device() -> str:
    """Either "cuda" or "cpu". A GPU that torch cannot use is an error, never a silent CPU run."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add_(1)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        else:
            return "cuda"
    elif torch.cuda.device_count():  # This asks the driver's tools, and needs no working CUDA.
        cause = "its driver may be too old"
    else:
        return "cpu"
    raise UnsupportedError(
        f"This machine has a GPU that torch {torch.__version__} cannot use: {cause}. Install the "
        "build of torch for this GPU and driver or, to use the CPU, pass device_map='cpu' or set "
        "CUDA_VISIBLE_DEVICES=''."
    )


def quantisation(bits: int) -> Any:
    """bitsandbytes' settings for the decoder's linear layers: LLM.int8, or 4-bit NormalFloat."""
    if type(bits) is not int or bits not in (4, 8):
        raise OptionError(f"bits={bits!r} is neither 8 nor 4. For 16 bits, leave it out.")
    return BitsAndBytesConfig(
        load_in_8bit=bits == 8,
        load_in_4bit=bits == 4,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=[_NOT_QUANTISED],
    )


def import_bitsandbytes() -> None:
    """Import it, if it is installed, without the kernel that it fetches from the Hub on some CPUs.

    It has no switch for that. With `kernels` out of sight for the import, it uses its own.
    """
    if "bitsandbytes" in sys.modules:
        return
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def each_part(setting: Any) -> list[Any]:
    """The values of a setting that is given once, or for each part of the model."""
    return list(setting.values()) if isinstance(setting, dict) else [setting]


def _check_device(place: Any) -> None:
    try:
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OptionError(
            f"device_map has {place!r}, which is no device of this machine. Try 'cpu' or 'auto'."
        ) from error
