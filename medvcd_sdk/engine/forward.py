"""One forward pass of the model, with the method's hooks on its layers."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.attention import SteeredAttention
from medvcd_sdk.engine.packed import PackedPass
from medvcd_sdk.engine.passes import Pass, PromptPass
from medvcd_sdk.engine.tokens import map_tokens
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.hf.routing import use_dense_masks
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, Method, Need, Shortcut, States, Step

Args = tuple[Any, ...]


def _repeat_last(value: Tensor) -> Tensor:
    return torch.cat([value, value[:, -1:]], 1)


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


def on_output(module: nn.Module, edit: Callable[[Tensor], Tensor]) -> None:
    """Put what `edit` makes of them in place of the hidden states that leave `module`."""
    module.register_forward_hook(lambda _, __, output: _edit_first(output, edit))


def _without_contrast_row(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent state can neither hide the image nor fork, so the row copies its token."""
    hidden = args[0] if args else kwargs["hidden_states"]

    def cut(value: Any) -> Any:
        per_token = isinstance(value, Tensor) and value.ndim > 1
        return value[:, :-1] if per_token and value.shape[1] >= hidden.shape[1] else value

    output = forward(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
    return _edit_first(output, _repeat_last)


class PassResult(NamedTuple):
    """The results of one forward pass."""

    output: Any
    """The model's own."""
    step: Step
    embeddings: Tensor | None
    """Of a prompt so far, unless the model keeps several residual streams."""


@dataclass
class _Running:
    """What the hooks on the layers share during one pass."""

    now: Pass
    rows: int
    positioned: bool
    """Whether the model was given its positions."""
    early_states: list[Tensor] = field(default_factory=list)
    stopped_state: Tensor | None = None
    embeddings: Tensor | None = None
    studied: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict)


class SteeredModel:
    """Hooks `generator`, part of a weight-sharing copy, and runs its forward passes."""

    def __init__(
        self,
        adapter: Adapter,
        method: Method,
        generator: Any,
        attention: SteeredAttention | None,
        studied: Mapping[str, Tensor],
    ) -> None:
        layers = adapter.layers if method.needs else []
        self.adapter, self.method, self.generator = adapter, method, generator
        self.attention = attention
        self.contrast_row = attention.contrast_row if attention else None
        self.prefix = "decoder_" if generator.config.is_encoder_decoder else ""
        """Of the names of the decoder's arguments."""
        self._forward = generator.forward
        # Where `generate` leaves positions to the model, rotary ones must be spelt out for the row.
        text = generator.config.get_text_config(decoder=True)
        self._takes_positions = bool(getattr(text, "rope_parameters", None)) and (
            f"{self.prefix}position_ids" in inspect.signature(self._forward).parameters
        )
        self._running = _Running(Pass(slot=0, length=0), 0, False)
        if attention:
            use_dense_masks(adapter.model, adapter.decoder)
            for index, site in enumerate(adapter.sites):
                adapter.tap(site.module, partial(self._attend, index))
            _on_input(adapter.layers[0], self._enter)
            attention.state.carry(studied)
        if Need.HIDDEN_STATES in method.needs:
            for index, layer in enumerate(layers):
                edited = adapter.part(index, "MLP") if method.edits_mlp else layer
                on_output(edited, partial(self._edit_states, index))
        if self.contrast_row:
            for mixer in adapter.mixers:
                mixer.forward = partial(_without_contrast_row, mixer.forward)
            self._stop_early(self.contrast_row.stop_layer)
            if self.contrast_row.shortcut:
                self._take_shortcut(self.contrast_row.shortcut)
        if Need.EARLY_LOGITS in method.needs:
            for index in sorted(method.early_layers(len(layers))):
                _on_input(layers[index], lambda h: self._running.early_states.append(self._own(h)))

    def tokens(self, inputs: Kwargs) -> Any:
        """The ids or embeddings among `forward`'s arguments."""
        ids = inputs.get(f"{self.prefix}input_ids")
        return inputs[f"{self.prefix}inputs_embeds"] if ids is None else ids

    def run(self, inputs: Kwargs, now: Pass, index: Tensor) -> PassResult:
        """One forward pass. The cache keeps its contrast row."""
        needs = self.method.needs
        if self.contrast_row:
            inputs = self._with_contrast_row(inputs, now)
        if isinstance(now, PromptPass) and needs & {Need.HISTORY, Need.PROMPT_ATTENTION}:
            inputs = self.adapter.reading_every_token(inputs)
        output, running = self._forward_as(now, inputs)
        wide = torch.promote_types(output.logits.dtype, torch.float32)
        early = None
        if running.early_states:
            early = torch.stack(
                [h.to(running.early_states[-1].device) for h in running.early_states], 1
            )
            early = self.adapter.final_norm(early) if self.method.norms_early_logits else early
            early = self.adapter.head(early).to(output.logits.device, wide)
        contrast = output.logits[:, -1].to(wide) if self.contrast_row else None
        step = Step(index, self._own(output.logits).to(wide), contrast, early)
        return PassResult(output, step, running.embeddings)

    def run_packed(self, inputs: Kwargs, now: PackedPass) -> Tensor:
        """A packed pass's logits, and then its contrast rows': (1 or 2, tokens, vocabulary)."""
        # The attention makes its own mask. One of four dimensions keeps the model from making any.
        changes: Kwargs = {"attention_mask": now.real[:1, None, None]}
        changes |= {"logits_to_keep": 0} if "logits_to_keep" in inputs else {}
        names = set(self.adapter.per_token_inputs) - {"attention_mask"}
        inputs = map_tokens(inputs, names, lambda value: torch.cat([value] * now.queries, 1))
        logits = self._forward_as(now, inputs | changes)[0].logits
        return torch.unflatten(logits[0], 0, (now.queries, -1))

    def _forward_as(self, now: Pass, inputs: Kwargs) -> tuple[Any, _Running]:
        positioned = inputs.get(f"{self.prefix}position_ids") is not None
        running = self._running = _Running(now, self.tokens(inputs).shape[0], positioned)
        try:
            output = self._forward(**inputs)
        finally:
            self._running = _Running(Pass(slot=0, length=0), 0, False)
        if self.method.needs & ATTENTION_NEEDS and not now.notes.sites_run:
            raise UnsupportedError(
                "The model ran without calling its attention modules, so the method cannot apply. "
                "Undo whatever replaced their `forward`."
            )
        return output, running

    def _attend(self, site: int, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        assert self.attention
        return self.attention.attend(self._running.now, site, *args, **kwargs)

    def _own(self, hidden: Tensor) -> Tensor:
        return hidden[:, -2 if self.contrast_row else -1]

    def _enter(self, hidden: Tensor) -> Tensor | None:
        running, now = self._running, self._running.now
        if isinstance(now, PromptPass) and hidden.ndim == 3:
            new, old = hidden[..., : now.real.shape[1], :], now.earlier_embeddings
            running.embeddings = new if old is None else torch.cat([old, new], -2)
        if self.contrast_row and self.contrast_row.stop_layer == 0:
            running.stopped_state = self._pool(hidden)
        if self.contrast_row and not running.positioned:
            # Such a model counts positions itself, and put the contrast row one too far.
            return _replace_last(hidden, hidden[..., -2:-1, :])
        return None

    def _edit_states(self, layer: int, hidden: Tensor) -> Tensor:
        assert self.attention
        if hidden.ndim == 2:  # OPT's MLP takes the tokens of all rows as one list.
            by_row = torch.unflatten(hidden, 0, (self._running.rows, -1))
            return self._edit_states(layer, by_row).flatten(0, 1)
        studied, device = self._running.studied, hidden.device
        if device not in studied:
            studied[device] = {
                name: t.to(device) for name, t in self.attention.state.carried().items()
            }
        edited = self.method.edit_states(States(layer, hidden, studied[device]))
        return (
            hidden
            if edited is hidden
            else self.attention.state.where_active(edited.to(hidden), hidden)
        )

    def _pool(self, hidden: Tensor) -> Tensor:
        """The running mean of the embeddings that the contrast row may see."""
        assert self.attention
        if (embeddings := self._running.embeddings) is not None:
            seen = self.attention.state.seen_by_contrast()[:, None, : embeddings.shape[1]]
            seen = seen.to(hidden.device, torch.promote_types(hidden.dtype, torch.float32))
            total, count = seen @ embeddings.to(seen.dtype), seen.sum(-1, keepdim=True)
            self.attention.state.carry({"pooled": total, "pooled count": count})
            return total / count
        carried = self.attention.state.carried()
        return carried["pooled"].add_(hidden[:, :1]) / carried["pooled count"].add_(1)

    def _stop_early(self, stop_layer: int | None) -> None:
        """Swap the row's early state in after the last layer; the model's own head reads it."""
        layers = self.adapter.layers
        if stop_layer is None or stop_layer == len(layers):
            return

        def capture(hidden: Tensor) -> None:
            self._running.stopped_state = hidden[..., -1:, :].clone()

        def swap(hidden: Tensor) -> Tensor:
            assert self._running.stopped_state is not None
            return _replace_last(hidden, self._running.stopped_state)

        if stop_layer:
            _on_input(layers[stop_layer], capture)
        on_output(layers[-1], swap)

    def _take_shortcut(self, shortcut: Shortcut) -> None:
        last, sites = len(self.adapter.layers) - 1, {s.layer: s.module for s in self.adapter.sites}
        norm = self.adapter.part(last, "input norm")

        def capture(output: Tensor) -> Tensor:
            self._running.stopped_state = output[..., -1:, :]
            return output

        def swap(output: Tensor) -> Tensor:
            assert self._running.stopped_state is not None
            return _replace_last(output, norm(self._running.stopped_state.to(output)))

        on_output(sites[shortcut.layer], capture)
        _on_input(
            self.adapter.layers[last],
            lambda hidden: _replace_last(hidden, shortcut.residual * hidden[..., -2:-1, :]),
        )
        on_output(sites[last], swap)

    def _with_contrast_row(self, inputs: Kwargs, now: Pass) -> Kwargs:
        positions = f"{self.prefix}position_ids"
        if self._takes_positions and inputs.get(positions) is None:
            tokens = self.tokens(inputs)
            back = torch.arange(1 - tokens.shape[1], 1, device=tokens.device)
            inputs = {**inputs, positions: (now.slot + back).unsqueeze(0)}
        names = [self.prefix + name for name in self.adapter.per_token_inputs]
        inputs = map_tokens(inputs, names, _repeat_last)
        if inputs.get("logits_to_keep"):
            inputs["logits_to_keep"] = 2
        return inputs


@dataclass(frozen=True)
class Prefilled:
    """A prompt that has been read. All but `last_attention` has a row for each beam or sample."""

    model: SteeredModel
    cache: Any
    output: Any
    """The model's own."""
    step: Step
    active: Tensor | None
    last_attention: list[Tensor]
