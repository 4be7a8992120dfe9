"""Encodes each image once, and notices when the model that encoded it has changed."""

from collections.abc import Callable
from copy import copy
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.hf.copying import hooks_on
from medvcd_sdk.store import Store, content_key

_SCALARS = (bool, int, float, str, list, tuple)
# transformers sets this on a vision tower that has run, which a cached image spares.
_HAS_RUN = "_output_capturing_hooks_installed"
_PER_IMAGE = ("pooler_output", "deepstack_features")


def settings_of(model: nn.Module) -> list[Any]:
    """Each module's class and plain attributes, such as whether a LoRA adapter is on."""
    return [
        (path, type(module).__qualname__, name, value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in _SCALARS or (type(value) is dict and not name.startswith("_"))
        if name != _HAS_RUN
    ]


def model_stamp(model: nn.Module) -> int:
    """Changes when the model is moved, trained, hooked or reconfigured."""
    weights = [
        (
            id(p),
            p.dtype,
            p.device,
            p.is_inference() or p._version,
            type(p) is nn.Parameter and p.data_ptr(),
        )
        for p in model.parameters()
    ]
    hooks = [key for m in model.modules() for key in hooks_on(m)]
    return hash((*weights, *hooks, repr(settings_of(model))))


def _repeats(kwargs: dict[str, Any]) -> int:
    """How many times over the arguments hold the same images."""
    tensors = [value for value in kwargs.values() if isinstance(value, Tensor) and value.ndim]
    if any(isinstance(value, list | tuple) for value in kwargs.values()) or not tensors:
        return 1
    for times in range(min(64, *map(len, tensors)), 1, -1):
        parts = [t.unflatten(0, (times, -1)) for t in tensors if len(t) % times == 0]
        if len(parts) == len(tensors) and all(torch.equal(p, p[:1].expand_as(p)) for p in parts):
            return times
    return 1


def _repeat(features: Any, times: int) -> Any:
    return torch.cat([features] * times) if isinstance(features, Tensor) else features * times


class EncodingCache(Store):
    """Remembers what `get_image_features` made of some pixels. Its owner clears it."""

    def install(self, model: Any) -> None:
        """Make `model`, a weight-sharing copy, look its images up here."""
        for owner in {model, getattr(model, "base_model", model)}:
            if encode := getattr(owner, "get_image_features", None):
                owner.get_image_features = update_wrapper(partial(self._encode, encode), encode)

    def _encode(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        times = 1 if args else _repeats(kwargs)
        once = {
            name: value[: len(value) // times]
            if isinstance(value, Tensor) and value.ndim
            else value
            for name, value in kwargs.items()
        }
        key = id(encode.__code__), content_key(args, once)
        output = copy(self.get(key, lambda: _slim(encode(*args, **once))))
        if times == 1:
            return output
        if not hasattr(output, "keys") or set(output) - {"last_hidden_state", *_PER_IMAGE}:
            return encode(**kwargs)
        output.pooler_output = _repeat(output.pooler_output, times)
        if deep := output.get("deepstack_features"):
            output.deepstack_features = [_repeat(layer, times) for layer in deep]
        return output


def _slim(output: Any) -> Any:
    """Without every layer's states, which are large and which nothing reads."""
    if not hasattr(output, "hidden_states") or "pooler_output" not in output:
        return output
    return type(output)(
        **{k: v for k, v in output.items() if k not in ("hidden_states", "attentions")}
    )
