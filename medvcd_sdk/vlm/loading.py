"""`load`: from a checkpoint to a model that answers."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import utils

from medvcd_sdk.calibration import read_calibration
from medvcd_sdk.claims import read_synonyms
from medvcd_sdk.engine.wrapped import AdapterSpec, wrap
from medvcd_sdk.errors import MedVCDError, OptionError, UnsupportedError
from medvcd_sdk.plugin.dual import DualPrompter
from medvcd_sdk.plugin.loader import Checkpoint, LoadOptions
from medvcd_sdk.plugin.registry import MethodSpec, find_loader, make_method, unknown
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.endings import complete_end_tokens
from medvcd_sdk.vlm.lora import Lora
from medvcd_sdk.vlm.model import CACHE_BYTES, VLM
from medvcd_sdk.vlm.placement import each_part, import_bitsandbytes, placement, quantisation
from medvcd_sdk.vlm.thinking import unprompted_thought
from medvcd_sdk.vlm.tuned import Tuned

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
    draft: bool = True,
    dtype: str | torch.dtype | None = None,
    bits: int | None = None,
    lora: str | os.PathLike[str] | None = None,
    device_map: Any = None,
    revision: str | None = None,
    adapter: AdapterSpec = None,
    processor_kwargs: dict[str, Any] | None = None,
    model_kwargs: dict[str, Any] | None = None,
    parts: dict[str, str] | None = None,
    cache_bytes: int = CACHE_BYTES,
    synonyms: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    **options: Any,
) -> VLM:
    """Load a checkpoint from a folder or the Hub, with its processor and prompt template.

    By default it keeps the checkpoint's precision, on the GPUs or else the CPU. `bits` quantises
    the decoder to 8 or 4 bits, and `lora` names an adapter to put on it. `parts` names weights that
    the checkpoint lacks, such as {"base": folder}. `synonyms` is a file of further names for
    findings, and `calibration` one from `medvcd calibrate`. `compile` and `draft` are as in
    `wrap`, and `options` are the method's.

    `processor_kwargs` go to the image processor or the chat template, and `revision` and
    `model_kwargs` to `from_pretrained`. `cache_bytes` bounds the remembered image encodings and
    prompt prefixes. 0 keeps none, and also turns `draft` off.
    """
    names = None if synonyms is None else read_synonyms(synonyms)
    fitted = None if calibration is None else read_calibration(calibration)
    chosen = make_method(method, **options)
    if not isinstance(source, str | os.PathLike):
        raise OptionError("`load` takes a Hub id or a folder. For a model object, use `wrap`.")
    _refuse_remote_code(model_kwargs or {})
    wanted = LoadOptions(
        placement(dtype, device_map, compile) | (model_kwargs or {}),
        dict(processor_kwargs or {}),
        {name: os.fspath(place) for name, place in (parts or {}).items()},
    )
    checkpoint = Checkpoint(os.fspath(source), revision)
    loader = find_loader(checkpoint)
    for part in wanted.parts:
        if part not in loader.parts:
            raise unknown(f"part of {loader.name}:", part, loader.parts)
    saved = {} if Path(checkpoint.place).is_file() else checkpoint.config
    quantised = "quantization_config" in saved | wanted.model_kwargs
    if quantised or bits or lora:  # transformers or PEFT would import it.
        import_bitsandbytes()
    if bits is not None:
        if quantised:
            raise OptionError("The checkpoint or `model_kwargs` quantises already. Drop `bits`.")
        wanted.model_kwargs["quantization_config"] = quantisation(bits)
    try:
        tuned = None if lora is None else Lora.read(os.fspath(lora))
        model, prompter = loader.load(checkpoint, wanted)
    except ImportError as error:
        raise UnsupportedError(f"Loading this model needs another package. {error}") from error
    except (TypeError, ValueError) as error:
        if not model_kwargs or isinstance(error, MedVCDError):
            raise
        raise OptionError(f"The model does not load with these `model_kwargs`: {error}") from error
    dual = isinstance(prompter, DualPrompter)
    if bits is not None and dual:
        raise OptionError("`bits` quantises a decoder, and a dual encoder has none. Leave it out.")
    if bits == 4:
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):  # float32 unless told, and "auto" was yet unknown.
                layer.compute_dtype = model.dtype
    if tuned:
        tuned.apply(model, loader.renames)
    if not dual:
        prompter.unprompted_thought = unprompted_thought(model, prompter)
        chosen = chosen.with_prompter(prompter)
        complete_end_tokens(model.generation_config, prompter)
    wrapped = wrap(
        model, chosen, adapter=adapter, compile=compile, draft=draft and cache_bytes != 0
    )
    kind = DualVLM if dual else VLM
    return kind(wrapped, prompter, Tuned.read(method), cache_bytes, names, fitted)


def _refuse_remote_code(model_kwargs: dict[str, Any]) -> None:
    kernels = list(map(str, each_part(model_kwargs.get("attn_implementation"))))
    if any(map(model_kwargs.get, _REMOTE_CODE)) or any("/" in kernel for kernel in kernels):
        raise OptionError("`load` runs no remote code. Load the model yourself, and `wrap` it.")
    # In place of a flash attention that is missing, transformers fetches a kernel from the Hub.
    for kernel, is_installed in _FLASH_IS_INSTALLED.items():
        if kernel in kernels and not is_installed():
            raise UnsupportedError(
                f"{kernel} needs a GPU and its flash-attn package. Install that, or leave "
                "`attn_implementation` out."
            )
