"""One forward pass of the model, with the contrast row riding along."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from medvcd_sdk.engine.tap import Pass, Tap
from medvcd_sdk.engine.tokens import map_tokens
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need, Step

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _repeat_last(value: Tensor, dim: int = 1) -> Tensor:
    return torch.cat([value, value.narrow(dim, -1, 1)], dim)


def _replace_last(hidden: Tensor, last: Tensor) -> Tensor:
    return torch.cat([hidden[..., :-1, :], last.to(hidden)], -2)


def _edit_first(output: Any, edit: Callable[[Tensor], Tensor]) -> Any:
    return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)


def _on_input(module: nn.Module, edit: Callable[[Tensor], Tensor | None]) -> None:
    """Show `edit` the hidden states that enter `module`, and use what it returns."""

    def hook(_: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        edited = edit(args[0] if args else kwargs["hidden_states"])
        if edited is None:
            return None
        return (
            ((edited, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": edited})
        )

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _without_contrast_row(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent state can neither hide the image nor fork, so the row copies its token."""
    hidden = args[0] if args else kwargs["hidden_states"]

    def cut(value: Any) -> Any:
        per_token = isinstance(value, Tensor) and value.ndim > 1
        return value[:, :-1] if per_token and value.shape[1] >= hidden.shape[1] else value

    output = forward(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
    return _edit_first(output, _repeat_last)


def _use_dense_masks(adapter: Adapter) -> None:
    """Flash and flex kernels get no plain mask, which is where the tap learns who sees whom."""
    kernel = getattr(getattr(adapter.decoder, "config", None), "_attn_implementation", None)
    if kernel in (None, "eager", "sdpa"):
        return
    copies: dict[int, Any] = {}
    within = {id(module) for module in adapter.decoder.modules()}
    for module in adapter.model.modules():
        around = any(part is adapter.decoder for part in module.modules())
        config = vars(module).get("config")
        if (around or id(module) in within) and isinstance(config, PreTrainedConfig):
            config = deepcopy(config, copies)
            config._attn_implementation_internal = "sdpa"
            module.config = config


class Stepper:
    def __init__(self, adapter: Adapter, method: Method, generator: Any, tap: Tap | None) -> None:
        self.adapter, self.generator, self.tap = adapter, generator, tap
        self.forward = generator.forward
        self.row = tap.row if tap else None
        self.prefix = "decoder_" if generator.config.is_encoder_decoder else ""
        self.embeddings: Tensor | None = None
        """Of the prompt so far, unless the model keeps several residual streams."""
        self._early: list[Tensor] = []
        self._stopped: Tensor
        self._now: Pass
        # Where `generate` leaves positions to the model, rotary ones must be spelt out for the row.
        text = generator.config.get_text_config(decoder=True)
        self._takes_positions = bool(getattr(text, "rope_parameters", None)) and (
            f"{self.prefix}position_ids" in inspect.signature(self.forward).parameters
        )
        self._positioned = False
        # Gemma 4 spares its last layers the prompt, unless the logits to keep are named by index.
        self._skips_prompt = bool(tap and tap.keeps_history) and (
            "logits_to_keep" in inspect.signature(adapter.decoder.forward).parameters
        )
        if tap:
            _use_dense_masks(adapter)
            tap.install(adapter)
            _on_input(adapter.layers[0], self._enter)
        if self.row:
            for mixer in adapter.mixers:
                mixer.forward = partial(_without_contrast_row, mixer.forward)
            self._stop_early(self.row.stop_layer)
        if Need.EARLY_LOGITS in method.needs:
            for layer in sorted(method.early_layers(len(adapter.layers))):
                _on_input(
                    adapter.layers[layer], lambda hidden: self._early.append(self._own(hidden))
                )

    def _own(self, hidden: Tensor) -> Tensor:
        return hidden[:, -2 if self.row else -1]

    def _enter(self, hidden: Tensor) -> Tensor | None:
        if self._now.real is not None and hidden.ndim == 3:
            new = hidden[..., : self._now.real.shape[1], :]
            old = self.embeddings
            self.embeddings = new if old is None else torch.cat([old, new], -2)
        if self.row and self.row.stop_layer == 0:
            self._stopped = self._pool(hidden)
        if self.row and not self._positioned:
            # Such a model counts positions itself, and put the contrast row one too far.
            return _replace_last(hidden, hidden[..., -2:-1, :])
        return None

    def _pool(self, hidden: Tensor) -> Tensor:
        """The running mean of the embeddings that the contrast row may see."""
        assert self.tap is not None
        shared = self.tap.shared
        if self._now.real is None:
            shared.other["pooled"].add_(hidden[:, :1])
            shared.other["pooled_count"].add_(1)
        else:
            assert self.embeddings is not None
            seen = (shared.per_key["real"] & ~shared.per_key["hidden"]).to(hidden.device)
            seen = seen[:, None, : self.embeddings.shape[1]]
            seen = seen.to(torch.promote_types(hidden.dtype, torch.float32))
            shared.other["pooled"] = seen @ self.embeddings.to(seen.dtype)
            shared.other["pooled_count"] = seen.sum(-1, keepdim=True)
        return shared.other["pooled"] / shared.other["pooled_count"]

    def _stop_early(self, stop_layer: int | None) -> None:
        """Swap the row's early state in after the last layer; the model's own head reads it."""
        layers = self.adapter.layers
        if stop_layer is None or stop_layer == len(layers):
            return

        def capture(hidden: Tensor) -> None:
            self._stopped = hidden[..., -1:, :].clone()

        def swap(_: nn.Module, args: Args, output: Any) -> Any:
            return _edit_first(output, lambda hidden: _replace_last(hidden, self._stopped))

        if stop_layer:
            _on_input(layers[stop_layer], capture)
        layers[-1].register_forward_hook(swap)

    def _with_contrast_row(self, inputs: Kwargs) -> Kwargs:
        positions = f"{self.prefix}position_ids"
        if self._takes_positions and inputs.get(positions) is None:
            tokens = self.tokens(inputs)
            back = torch.arange(1 - tokens.shape[1], 1, device=tokens.device)
            inputs = {**inputs, positions: (self._now.slot.to(back.device) + back).unsqueeze(0)}
        self._positioned = inputs.get(positions) is not None
        names = [self.prefix + name for name in self.adapter.per_token_inputs]
        inputs = map_tokens(inputs, names, _repeat_last)
        if inputs.get("logits_to_keep"):
            inputs["logits_to_keep"] = 2
        return inputs

    def tokens(self, inputs: Kwargs) -> Any:
        ids = inputs.get(f"{self.prefix}input_ids")
        return inputs[f"{self.prefix}inputs_embeds"] if ids is None else ids

    def run(self, inputs: Kwargs, now: Pass, index: Tensor) -> tuple[Any, Step]:
        """The model's output, and the newest token's logits. The cache keeps the contrast row."""
        self._now, self._early = now, []
        if self.tap:
            self.tap.now = now
        if self.row:
            inputs = self._with_contrast_row(inputs)
        if now.real is not None and self._skips_prompt and (kept := inputs.get("logits_to_keep")):
            inputs = {**inputs, "logits_to_keep": torch.arange(-kept, 0)}
        output = self.forward(**inputs)
        if self.tap and self.tap.sites and not now.taps:
            raise UnsupportedError(
                "The model ran without calling its attention modules, so the method cannot apply. "
                "Undo whatever replaced their `forward`."
            )
        wide = torch.promote_types(output.logits.dtype, torch.float32)
        early = None
        if self._early:
            head = self.adapter.head
            early = head(torch.stack([h.to(self._early[-1].device) for h in self._early], 1))
            early = early.to(output.logits.device, wide)
        contrast = output.logits[:, -1].to(wide) if self.row else None
        return output, Step(index, self._own(output.logits).to(wide), contrast, early)
