"""What a returned cache carries, so that a later call on it equals a fresh run."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.engine.caches import can_rewind, length_of
from medvcd_sdk.engine.memory import Memory
from medvcd_sdk.engine.tokens import media_of, prompt_ids, real_tokens
from medvcd_sdk.errors import InputError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Method, Need


@dataclass(frozen=True)
class Carry:
    """The prompt up to its last token: the part of the cache that no method has steered."""

    ids: Tensor
    real: Tensor
    media: dict[str, Any]
    residue: dict[tuple[str, str], Tensor]
    history: list[Memory] | None
    embeddings: Tensor | None
    causal: bool
    """False if prompt tokens saw later ones, so that more text would change them."""

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def take(self, rows: Tensor) -> "Carry":
        def take(tensor: Tensor) -> Tensor:
            return tensor[rows.to(tensor.device)]

        return replace(
            self,
            ids=take(self.ids),
            real=take(self.real),
            residue={
                name: take(value) if value.shape[:1] == self.ids.shape[:1] else value
                for name, value in self.residue.items()
            },
            history=self.history and [memory.take(rows) for memory in self.history],
            embeddings=None if self.embeddings is None else take(self.embeddings),
        )

    def serves(self, method: Method, ids: Tensor, real: Tensor) -> bool:
        needs = method.needs
        pools = Need.CONTRAST_ROW in needs and method.contrast_row().stop_layer == 0
        return (
            self.causal
            and Need.BRANCH not in needs
            and (Need.HISTORY not in needs or self.history is not None)
            and (not pools or self.embeddings is not None)
            and ids.shape[1] > self.length
            and torch.equal(ids[:, : self.length], self.ids)
            and torch.equal(real[:, : self.length], self.real)
        )


def resume(adapter: Adapter, method: Method, inputs: dict[str, Any]) -> Carry | None:
    """Prepare `inputs`, which hold a used cache, for a call.

    Either the cache is rewound to its carry, which is returned, or it is taken out of `inputs` and
    the images are put in, so that the whole conversation is read afresh.
    """
    cache, ids, real = inputs["cache"], prompt_ids(inputs), real_tokens(inputs)
    if "input_ids" in inputs and real.shape != ids.shape:
        raise InputError("With a used cache, pass the whole conversation as `input_ids`.")
    carry: Carry | None = getattr(cache, "medvcd_carry", None)
    known = carry.length if carry else length_of(cache)
    media = media_of(adapter, inputs)
    cross = adapter.image_in_cross_attention
    new_images = not cross and bool(adapter.visual_tokens(inputs)[:, known:].any())
    # InstructBLIP's `generate` embeds the whole prompt itself, and so needs the image each time.
    rereads = cross or "pixel_values" in inspect.signature(adapter.model.generate).parameters
    if carry and not rereads and can_rewind(cache) and (new_images or not media):
        rows = torch.arange(len(ids))
        resumed = carry.take(rows * len(carry.ids) // len(ids))
        if length_of(cache) >= known and resumed.serves(method, ids, real):
            cache.crop(known - length_of(cache))
            cache.reorder_cache(rows * len(cache.layers[0].keys) // len(ids))
            for (path, name), value in resumed.residue.items():
                setattr(adapter.model.get_submodule(path), name, value)
            return resumed
    # After a turn that added images the carry holds none, and the placeholders would read as words.
    lost = carry and not carry.media and not cross and adapter.visual_tokens(inputs).any()
    if not media and carry and not (new_images or lost) and len(carry.ids) == len(ids):
        inputs.update(carry.media)
    elif not media or new_images:
        raise InputError(
            f"{method.name} cannot continue from this cache, which lacks what it needs of the "
            "earlier tokens. Pass the whole conversation and all its images, without `cache`."
        )
    del inputs["cache"]
    return None
