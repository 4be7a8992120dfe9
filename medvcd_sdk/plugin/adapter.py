"""The contract for telling the engine where a model keeps its image and its attention."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AttentionInterface

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.method import Need

Inputs = Mapping[str, Any]
Attend = Callable[..., tuple[Tensor, None]]
"""(query, key, value, mask, scaling=) to (output, None), shaped as in transformers' interface."""

_TAP = "medvcd_tap"


def _tapped(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.medvcd_attend(*args, **kwargs)


@cache
def _uses_attention_interface(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@cache
def _takes_cache(kind: type[nn.Module]) -> bool:
    return not {"cache", "cache_params"}.isdisjoint(inspect.signature(kind.forward).parameters)


@dataclass(frozen=True)
class Site:
    """An attention module of the decoder."""

    module: nn.Module
    layer: int
    cross: bool = False


class Adapter(ABC):
    """Locates things in one model. For a transformers decoder, only two methods need writing.

    `model` is a private twin of the user's, made for one call, so an adapter may hook it freely.
    """

    name: ClassVar[str]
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
    )
    """The arguments that are (batch, tokens, ...), which the engine pads, cuts and extends."""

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
        if need is Need.IMAGE_IN_PROMPT and self.image_in_cross_attention:
            return "its image enters through cross-attention"
        if need is Need.REWIND and self.mixers:
            return "its recurrent layers cannot be rewound"
        if need in (Need.ATTENTION, Need.HISTORY, Need.CONTRAST_ROW) and not self.sites:
            return "its decoder does not use transformers' attention interface"
        return None

    @cached_property
    def decoder(self) -> Any:
        """The text decoder, without the vision tower."""
        decoder = self.model
        while hasattr(decoder, "get_decoder") and decoder.get_decoder() is not decoder:
            decoder = decoder.get_decoder()
        return decoder

    @cached_property
    def layers(self) -> Sequence[nn.Module]:
        """The decoder's layers in order. Each takes and returns hidden states first."""
        stacks = [m for m in self.decoder.modules() if isinstance(m, nn.ModuleList)]
        cached = [s for s in stacks if any(_takes_cache(type(layer)) for layer in s)]
        if not cached:
            raise UnsupportedError(
                f"{type(self.model).__name__} has no decoder layers that take a `cache`. "
                "Give its adapter a `layers` property."
            )
        return list(max(cached, key=len))

    @cached_property
    def sites(self) -> Sequence[Site]:
        """Every attention module of the decoder."""
        depth = {id(m): index for index, layer in enumerate(self.layers) for m in layer.modules()}
        return [
            Site(
                module,
                depth.get(id(module), getattr(module, "layer_idx", None) or 0),
                getattr(module, "is_cross_attention", False)
                or any(word in path.lower() for word in ("cross_at", "encoder_at", "encdec")),
            )
            for path, module in self.decoder.named_modules()
            if _uses_attention_interface(type(module))
        ]

    @cached_property
    def mixers(self) -> Sequence[nn.Module]:
        """The modules that mix tokens without attention: convolutions and recurrences."""
        attention = {id(site.module) for site in self.sites}

        def within(module: nn.Module) -> list[nn.Module]:
            if id(module) in attention:
                return []
            if _takes_cache(type(module)) and attention.isdisjoint(map(id, module.modules())):
                return [module]
            return [mixer for child in module.children() for mixer in within(child)]

        return [m for layer in self.layers for child in layer.children() for m in within(child)]

    @property
    def image_in_cross_attention(self) -> bool:
        return any(site.cross for site in self.sites)

    def tap(self, module: Any, attend: Attend) -> None:
        """Make an attention module compute its attention with `attend`."""
        AttentionInterface.register(_TAP, _tapped)
        module.config = copy(module.config)
        # The public setter would also reach into sub-configs, which the user's model shares.
        module.config._attn_implementation_internal = _TAP
        module.medvcd_attend = attend

    def pixels(self, inputs: Inputs) -> list[Tensor]:
        """Views into `inputs`, one for each image or tile, without any padding."""
        raise UnsupportedError(f"Adapter {self.name!r} does not say where the pixels are.")

    def class_attention(self, inputs: Inputs) -> Tensor:
        """The vision tower's last class-token attention on each visual token: (batch, tokens)."""
        raise UnsupportedError(f"Adapter {self.name!r} exposes no class-token attention.")
