"""The contract for telling the engine where a model keeps its image and its attention."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.routing import route_attention
from medvcd_sdk.plugin.geometry import Tile
from medvcd_sdk.plugin.inspection import (
    compresses_keys,
    has_residual_streams,
    ignored_arguments,
    private_state,
    takes_cache,
    uses_attention_interface,
)
from medvcd_sdk.plugin.method import ATTENTION_NEEDS, Need
from medvcd_sdk.store import map_tensors

Inputs = Mapping[str, Any]
Attend = Callable[..., tuple[Tensor, None]]
"""(query, key, value, mask, scaling=) to (output, None), shaped as in transformers' interface."""

_IN_PROMPT = (Need.IMAGE_IN_PROMPT, Need.PROMPT_ATTENTION, Need.REVIEW)
_FINAL_NORM = re.compile(r"(final_|embedding_)?(layer_?)?norm|ln_f")
_PARTS = {
    "MLP": ("mlp", "feed_forward", "ffn", "block_sparse_moe", "fc2"),
    "input norm": ("input_layernorm", "attention_norm", "ln_1", "self_attn_layer_norm"),
}
_CROSS = re.compile(r"cross_?at|encoder_(decoder_)?at|encdec", re.IGNORECASE)


def _seeing_ahead(
    attend: Attend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """No mask means causal to the engine, but not to this module. Only a prompt is affected."""
    if attention_mask is None and query.shape[2] > 2 and not kwargs.get("is_causal"):
        attention_mask = key.new_ones(1, 1, 1, key.shape[2], dtype=torch.bool)
    return attend(query, key, value, attention_mask, **kwargs)


@dataclass(frozen=True)
class Site:
    """An attention module of the decoder."""

    module: nn.Module
    layer: int
    cross: bool = False


class Adapter(ABC):
    """Locates things in one model. For a transformers decoder, only two methods need writing.

    `model` is a copy of the user's that shares its weights and lasts one call. Hook it freely.
    """

    name: ClassVar[str]
    """What users call it."""
    priority: ClassVar[int] = 0
    """Of the adapters that match a model, the highest wins. Built-in ones are below zero."""

    per_token_inputs: ClassVar[Sequence[str]] = (
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "position_ids",
        "token_type_ids",
        "mm_token_type_ids",
        "moe_mm_token_type_ids",
        "cross_attention_mask",
        "image_attention_mask",
        "image_embeds_position_mask",
    )
    """The arguments that are (batch, tokens, ...), which the engine pads, cuts and extends."""

    image_feature_inputs: ClassVar[Sequence[str]] = (
        "deepstack_visual_embeds",
        "deepstack_features",
        "image_embeds",
    )
    """The decoder's arguments that hold a row for each visual token. Qwen3-VL and Granite, for
    instance, feed the image in again after their first layers."""

    prompt_attributes: ClassVar[Sequence[str]] = ("rope_deltas",)
    """Tensors that reading a prompt leaves on the model, and that no decoding step reads."""

    prompt_input = "input_ids"
    """The argument without which the visual tokens cannot be found."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def matches(cls, model: Any) -> bool:
        """Whether this adapter is for `model`. Raise UnsupportedError to refuse it by cause."""

    @abstractmethod
    def visual_tokens(self, inputs: Inputs) -> Tensor:
        """Which keys carry the image, given `generate`'s arguments: (batch, keys), bool.

        The keys are the prompt's positions or, in a model with cross-attention, that attention's
        keys. There, one entry may stand for an equal run of keys, such as a whole image.
        """

    def lacks(self, need: Need) -> str | None:
        """Why the model cannot supply `need`, or None if it can."""
        if need is Need.CLASS_ATTENTION:
            return "its adapter exposes no class token that maps onto the visual tokens"
        if need is Need.PIXELS and type(self).pixels is Adapter.pixels:
            return "its adapter does not say where they are"
        if need in _IN_PROMPT and self.image_in_cross_attention:
            return "its image enters through cross-attention"
        if need in (Need.REWIND, Need.REVIEW) and self.mixers:
            return "its recurrent layers cannot be rewound"
        if need is Need.EVERY_LAYER and self.mixers:
            return "some of its layers are recurrent, and have no attention"
        config = self.model.config
        if need is Need.REVIEW and (reason := self._no_side_questions):
            return reason
        if need in (Need.EARLY_LOGITS, Need.HIDDEN_STATES) and has_residual_streams(config):
            return "its layers pass on several residual streams, which the head cannot read"
        if need in (Need.BRANCH, Need.REWIND, Need.REVIEW) and compresses_keys(config):
            return "its cache holds compressed keys, which can be neither joined nor cut"
        if need in ATTENTION_NEEDS and self._untappable:
            return self._untappable
        if config.is_encoder_decoder and self.sites and not self.image_in_cross_attention:
            return "its decoder merges cross-attention into self-attention"
        if state := self._private_state:
            return f"it carries {state} from step to step, which the engine cannot follow"
        return None

    @cached_property
    def _no_side_questions(self) -> str | None:
        if "position_ids" not in inspect.signature(self.model.forward).parameters:
            return "it counts positions itself, so no token can be taken back"
        return None

    @cached_property
    def _private_state(self) -> str | None:
        return private_state(self.model)

    @cached_property
    def _untappable(self) -> str | None:
        modules = [site.module for site in self.sites]
        if not modules:
            return "its decoder does not use transformers' attention interface"
        if ignored := ignored_arguments(modules):
            return f"its attention depends on `{ignored[0]}`, which the engine does not apply"
        if any(isinstance(part, nn.Conv1d) for module in modules for part in module.modules()):
            return "its attention convolves over the tokens, which a second row cannot share"
        return None

    @cached_property
    def decoder(self) -> Any:
        """The text decoder, without the vision tower."""
        decoder = self.model
        while hasattr(decoder, "get_decoder") and decoder.get_decoder() is not decoder:
            decoder = decoder.get_decoder()
        return decoder

    @cached_property
    def head(self) -> Any:
        """What turns the decoder's states into logits."""
        owners = (m for m in self.model.modules() if hasattr(m, "get_output_embeddings"))
        return next(head for m in owners if (head := m.get_output_embeddings()) is not None)

    @cached_property
    def final_norm(self) -> nn.Module:
        """The norm between the last layer and the head."""
        within = {id(module) for layer in self.layers for module in layer.modules()}
        for path, module in reversed(list(self.decoder.named_modules())):
            if id(module) not in within and _FINAL_NORM.fullmatch(path.rpartition(".")[2]):
                return module  # type: ignore[no-any-return]
        if hasattr(self.layers[-1], "final_layer_norm"):
            return nn.Identity()  # In BART, every layer ends with a norm of its own.
        raise UnsupportedError(
            f"{type(self.model).__name__} has no final norm under a usual name. "
            "Give its adapter a `final_norm` property."
        )

    @cached_property
    def layers(self) -> Sequence[nn.Module]:
        """The decoder's layers in order. Each takes and returns hidden states first."""
        stacks = [m for m in self.decoder.modules() if isinstance(m, nn.ModuleList)]
        cached = [s for s in stacks if any(takes_cache(layer) for layer in s)]
        if not cached:
            raise UnsupportedError(
                f"{type(self.model).__name__} has no decoder layers that take a `cache`. "
                "Give its adapter a `layers` property."
            )
        longest = max(cached, key=len)
        return list(longest)

    def part(self, layer: int, kind: Literal["MLP", "input norm"]) -> nn.Module:
        """A layer's MLP, or the norm before its attention."""
        for name, module in self.layers[layer].named_children():
            if name in _PARTS[kind]:
                return module
        raise UnsupportedError(
            f"Layer {layer} of {type(self.model).__name__} has no {kind} under a usual name. "
            "If it has one, give its adapter a `part` method."
        )

    @cached_property
    def sites(self) -> Sequence[Site]:
        """Every attention module of the decoder."""
        depth = {id(m): index for index, layer in enumerate(self.layers) for m in layer.modules()}
        found = [
            Site(
                module,
                depth.get(id(module), getattr(module, "layer_idx", None) or 0),
                getattr(module, "is_cross_attention", False) or bool(_CROSS.search(path)),
            )
            for path, module in self.decoder.named_modules()
            if uses_attention_interface(module)
        ]
        # Some decoders hold their vision tower, whose attention keeps no cache.
        return [s for s in found if s.cross or id(s.module) in depth or takes_cache(s.module)]

    @cached_property
    def mixers(self) -> Sequence[nn.Module]:
        """The modules that mix tokens without attention: convolutions and recurrences."""
        attention = {id(site.module) for site in self.sites}

        def within(module: nn.Module) -> list[nn.Module]:
            if id(module) in attention:
                return []
            if takes_cache(module) and attention.isdisjoint(map(id, module.modules())):
                return [module]
            return [mixer for child in module.children() for mixer in within(child)]

        return [m for layer in self.layers for child in layer.children() for m in within(child)]

    @property
    def image_in_cross_attention(self) -> bool:
        """Whether the text reads the image through cross-attention, not as tokens of the prompt."""
        return any(site.cross for site in self.sites)

    @property
    def image_cache_layers(self) -> set[int]:
        """The cache's layers that hold the image's keys and no text, as some of Mllama's do."""
        return {s.layer for s in self.sites} - {s.layer for s in self.sites if not s.cross}

    @property
    def takes_pixels_each_call(self) -> bool:
        """Whether `generate` embeds the whole prompt itself, as BLIP's and InstructBLIP's do."""
        return "pixel_values" in inspect.signature(self.model.generate).parameters

    @property
    def generates_without_pixels(self) -> bool:
        """False if `generate` insists on pixels even for a prompt with no place for them."""
        taken = inspect.signature(self.model.generate).parameters.get("pixel_values")
        return not taken or taken.default is not taken.empty

    def reading_every_token(self, inputs: Inputs) -> dict[str, Any]:
        """`forward`'s arguments for a prompt, such that every layer reads all of it."""
        # Gemma 4 spares its last layers the prompt, unless the logits to keep are named by index.
        kept = inputs.get("logits_to_keep")
        if kept and "logits_to_keep" in inspect.signature(self.decoder.forward).parameters:
            return {**inputs, "logits_to_keep": torch.arange(-kept, 0)}
        return dict(inputs)

    def blank(self, visual: Tensor, blank: Tensor) -> None:
        """Make the model read zeros for the `blank` ones of its `visual` tokens: (batch, keys)."""

        def zeroed(where: Tensor, states: Tensor) -> Tensor:
            return states.masked_fill(where.to(states.device).view(*states.shape[:-1], 1), 0)

        def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            given = [name for name in self.image_feature_inputs if kwargs.get(name) is not None]
            for name in given:
                kwargs[name] = map_tensors(partial(zeroed, blank[visual]), kwargs[name])
            if kwargs.get("inputs_embeds") is not None:
                kwargs["inputs_embeds"] = zeroed(blank, kwargs["inputs_embeds"])
            elif not given:
                # Chameleon's decoder embeds the image itself.
                self.layers[0].register_forward_pre_hook(
                    lambda _, args: (zeroed(blank, args[0]), *args[1:])
                )
            return args, kwargs

        self.decoder.register_forward_pre_hook(hook, with_kwargs=True)

    @property
    def ignores_padding(self) -> bool:
        """Whether the bare model's padded rows equal its solo runs. If not, `ask` never pads."""
        return True

    def tap(self, module: Any, attend: Attend) -> None:
        """Make an attention module compute its attention with `attend`."""
        ahead = not getattr(module, "is_causal", True) and any(
            site.module is module and not site.cross for site in self.sites
        )
        route_attention(module, partial(_seeing_ahead, attend) if ahead else attend)

    def pixels(self, inputs: Inputs) -> list[Tensor]:
        """Views into `inputs`, one for each image or tile, without any padding."""
        raise UnsupportedError(f"Adapter {self.name!r} does not say where the pixels are.")

    def geometry(self, inputs: Inputs) -> list[Tile]:
        """The pixels behind each visual token, for one prompt with one image."""
        raise UnsupportedError(
            f"Adapter {self.name!r} does not say which pixels each visual token stands for."
        )

    def class_attention(self, inputs: Inputs) -> Tensor:
        """The vision tower's last class-token attention on each visual token: (batch, tokens)."""
        raise UnsupportedError(f"Adapter {self.name!r} exposes no class-token attention.")
