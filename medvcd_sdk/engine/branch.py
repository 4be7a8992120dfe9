"""A changed prompt with its own cache, decoded as extra rows of the same batch."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from medvcd_sdk.engine.tokens import keep_tokens, media_of, real_tokens
from medvcd_sdk.errors import InputError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.method import Branch

# Arguments of a decoder that hold a row for each visual token. Qwen3-VL and Granite, for instance,
# feed the image in again after their first layers.
_IMAGE_FEATURES = ("deepstack_visual_embeds", "deepstack_features", "image_embeds")


def branch_inputs(adapter: Adapter, branch: Branch, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make `adapter.model`, a fresh twin, read the branch's prompt."""
    media = media_of(adapter, inputs)
    if branch.distort:
        if "mm_encoder_outputs" in media:
            raise InputError("This method changes the pixels. Pass them, not `mm_encoder_outputs`.")
        inputs = inputs | {name: value.clone() for name, value in media.items()}
        views = adapter.pixels(inputs)
        if not views and adapter.visual_tokens(inputs).any():
            raise InputError(
                "This method changes the pixels, and found none. Pass them as a tensor."
            )
        for pixels in views:
            pixels.copy_(branch.distort(pixels))
    if branch.blank is not None:
        _blank(adapter, adapter.visual_tokens(inputs), branch.blank)
    if branch.without_image:
        taken = inspect.signature(adapter.model.generate).parameters.get("pixel_values")
        if taken and taken.default is taken.empty:
            # BLIP's own `generate` insists on pixels, but with no placeholders they go nowhere.
            media = {}
        keep = real_tokens(inputs) & ~adapter.visual_tokens(inputs)
        width = int(keep.sum(1).max())
        inputs = keep_tokens(adapter, inputs, keep)
        inputs = {
            name: value[:, -width:] if name in adapter.per_token_inputs else value
            for name, value in inputs.items()
            if name not in media and name != "position_ids" and value is not None
        }
        # The masked slots must not hold image placeholders either.
        ids = inputs["input_ids"]
        inputs["input_ids"] = ids.where(inputs["attention_mask"].bool(), ids[:, -1:])
    return inputs


def _blank(adapter: Adapter, visual: Tensor, blank: Tensor) -> None:
    def zeroed(where: Tensor, states: Tensor) -> Tensor:
        return states.masked_fill(where.to(states.device).view(*states.shape[:-1], 1), 0)

    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = [name for name in _IMAGE_FEATURES if kwargs.get(name) is not None]
        for name in given:
            kwargs[name] = tree_map(partial(zeroed, blank[visual]), kwargs[name])
        if kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = zeroed(blank, kwargs["inputs_embeds"])
        elif not given:
            # Chameleon's decoder embeds the image itself.
            adapter.layers[0].register_forward_pre_hook(
                lambda _, args: (zeroed(blank, args[0]), *args[1:])
            )
        return args, kwargs

    adapter.decoder.register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(frozen=True)
class BranchRows:
    inputs: dict[str, Any]
    """The branch's own arguments for the first decoding step."""
    prompt_length: int
    """Of the branch's prompt, which may be shorter than the call's."""
    prefix: str

    def join(self, inputs: dict[str, Any], step: int, length: int) -> dict[str, Any]:
        """One step's arguments for both halves of the batch; the cache will hold `length`."""
        ids = inputs[f"{self.prefix}input_ids"]
        mask, positions = f"{self.prefix}attention_mask", f"{self.prefix}position_ids"

        def stack(mine: Any, theirs: Any) -> Any:
            if not isinstance(mine, Tensor) or not mine.ndim or len(mine) % len(ids):
                return mine
            if isinstance(theirs, Tensor) and theirs.shape == mine.shape:
                return torch.cat([mine, theirs])
            # Idefics hands back the image features of the last step, which are joined already.
            return torch.cat([mine, mine]) if len(mine) == len(ids) else mine

        joined = {
            name: tree_map(stack, value, self.inputs[name])
            if name == "encoder_outputs"
            else stack(value, None if name.endswith("_ids") else self.inputs.get(name))
            for name, value in inputs.items()
        }
        missing = length - step - self.prompt_length
        if (mine := inputs.get(positions)) is not None:
            theirs = self.inputs[positions][..., -1:].to(mine.device) + step - 1
            joined[positions] = torch.cat([mine, theirs.expand_as(mine)], -2)
        elif missing:
            if positions not in inputs:
                raise UnsupportedError(
                    "This model counts positions itself, so a prompt without the image cannot "
                    "share its batch. Choose a method that keeps the prompt's length."
                )
            # The model would count positions from the cache, where the branch is padded.
            last = torch.full_like(ids, length - 1)
            joined[positions] = torch.cat([last, last - missing])
        mine, theirs = inputs.get(mask), self.inputs.get(mask)
        if missing or mine is not None or theirs is not None:
            ones = ids.new_ones(len(ids), length)
            theirs = (ones if theirs is None else theirs.to(ones))[:, : self.prompt_length]
            theirs = pad(pad(theirs, (missing, 0)), (0, step), value=1)
            joined[mask] = torch.cat([ones if mine is None else mine.to(ones), theirs])
        return joined
