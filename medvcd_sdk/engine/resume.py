"""What a returned cache knows of its prompt, so that a later call on it equals a fresh run."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.engine.memory import Memory, take_rows
from medvcd_sdk.engine.tokens import media_of, prompt_ids, real_tokens
from medvcd_sdk.errors import InputError
from medvcd_sdk.hf.caches import can_rewind, length_of
from medvcd_sdk.hf.loop import Kwargs
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need

# An attribute, so that it survives `copy.deepcopy` of the cache.
_ATTRIBUTE = "medvcd_prompt_state"
STEERS_PROMPT = frozenset({Need.PROMPT_ATTENTION, Need.HIDDEN_STATES})
READS_AFRESH = STEERS_PROMPT | {Need.BRANCH}
"""A method with any of these needs cannot start from an earlier call's cache."""


@dataclass(frozen=True)
class PromptState:
    """The prompt up to its last token: the part of the cache that decoding has not steered."""

    ids: Tensor
    real: Tensor
    media: Kwargs
    """The arguments that describe its images."""
    left_on_model: dict[tuple[str, str], Tensor]
    """The tensors that reading it set on the model, by module and name."""
    history: list[Memory] | None
    embeddings: Tensor | None
    reusable: bool
    """False if its tokens saw later ones or were steered, so that another call's would differ."""

    @property
    def length(self) -> int:
        """Its number of tokens, padding included."""
        return self.ids.shape[1]

    def take(self, rows: Tensor) -> "PromptState":
        """The state of these rows."""

        def take(tensor: Tensor) -> Tensor:
            return tensor[rows.to(tensor.device)]

        return replace(
            self,
            ids=take(self.ids),
            real=take(self.real),
            left_on_model={
                name: take(value) if value.shape[:1] == self.ids.shape[:1] else value
                for name, value in self.left_on_model.items()
            },
            history=self.history and take_rows(self.history, rows),
            embeddings=None if self.embeddings is None else take(self.embeddings),
        )

    def can_resume(self, method: Method, ids: Tensor, real: Tensor) -> bool:
        """Whether the prompt `ids` continues this one, and this holds all that `method` needs."""
        needs = method.needs
        pools = Need.CONTRAST_ROW in needs and method.contrast_row().stop_layer == 0
        return (
            self.reusable
            and needs.isdisjoint(READS_AFRESH)
            and (Need.HISTORY not in needs or self.history is not None)
            and (not pools or self.embeddings is not None)
            and ids.shape[1] > self.length
            and torch.equal(ids[:, : self.length], self.ids)
            and torch.equal(real[:, : self.length], self.real)
        )


def state_of(cache: Any) -> PromptState | None:
    """What a call left on `cache`, if one did."""
    return getattr(cache, _ATTRIBUTE, None)


def remember(cache: Any, state: PromptState) -> None:
    """Leave `state` on `cache` for a later call."""
    setattr(cache, _ATTRIBUTE, state)


def plan_resuming(
    adapter: Adapter, method: Method, inputs: Kwargs
) -> tuple[Kwargs, PromptState | None]:
    """How to answer `inputs`, which hold a used cache.

    Either they stay, with the state to rewind the cache to, or the cache is taken out and the
    images are put in, so that the whole conversation is read afresh.
    """
    cache, ids, real = inputs["cache"], prompt_ids(inputs), real_tokens(inputs)
    if "input_ids" in inputs and real.shape != ids.shape:
        raise InputError("With a used cache, pass the whole conversation as `input_ids`.")
    state = state_of(cache)
    known = state.length if state else length_of(cache)
    media = media_of(adapter, inputs)
    cross = adapter.image_in_cross_attention
    new_images = not cross and bool(adapter.visual_tokens(inputs)[:, known:].any())
    rereads = cross or adapter.takes_pixels_each_call
    if state and not rereads and can_rewind(cache) and (new_images or not media):
        resumed = state.take(torch.arange(len(ids)) * len(state.ids) // len(ids))
        if length_of(cache) >= known and resumed.can_resume(method, ids, real):
            return inputs, resumed
    # After a turn that added images the state holds none, and the placeholders would read as words.
    lost = state and not state.media and not cross and adapter.visual_tokens(inputs).any()
    if not media and state and not (new_images or lost) and len(state.ids) == len(ids):
        inputs = inputs | state.media
    elif not media or new_images:
        raise InputError(
            f"{method.name} cannot continue from this cache, which lacks what it needs of the "
            "earlier tokens. Pass the whole conversation and all its images, without `cache`."
        )
    return {name: value for name, value in inputs.items() if name != "cache"}, None


def rewind(adapter: Adapter, cache: Any, state: PromptState) -> None:
    """Put the cache and the call's copy of the model back as they were in `state`."""
    cache.crop(state.length - length_of(cache))
    cache.reorder_cache(torch.arange(len(state.ids)) * len(cache.layers[0].keys) // len(state.ids))
    for (path, name), value in state.left_on_model.items():
        setattr(adapter.model.get_submodule(path), name, value)
