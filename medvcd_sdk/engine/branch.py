"""A changed prompt with its own cache, decoded as extra rows of the same batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from medvcd_sdk.engine.tokens import keep_tokens, map_tokens, media_of, real_tokens
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.plugin.adapter import Adapter
from medvcd_sdk.plugin.geometry import Tile
from medvcd_sdk.plugin.method import Branch, Need


def branch_inputs(adapter: Adapter, branch: Branch, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make `adapter.model`, a fresh copy, read the branch's prompt."""
    media = media_of(adapter, inputs)
    need = Need.PIXELS if branch.distort or branch.distort_tile else Need.IMAGE_IN_PROMPT
    changes = (
        need is Need.PIXELS or branch.blank is not None or branch.without_image or branch.insert
    )
    if changes and (reason := adapter.lacks(need)):
        model = type(adapter.model).__name__
        raise UnsupportedError(
            f"This branch needs {need.value}, which {model} cannot supply: {reason}."
        )
    if branch.distort or branch.distort_tile:
        if "mm_encoder_outputs" in media:
            raise InputError("This method changes the pixels. Pass them, not `mm_encoder_outputs`.")
        inputs = inputs | {name: value.clone() for name, value in media.items()}
        views = adapter.pixels(inputs)
        if not views and adapter.visual_tokens(inputs).any():
            raise InputError(
                "This method changes the pixels, and found none. Pass them as a tensor."
            )
        if branch.distort:
            for pixels in views:
                pixels.copy_(branch.distort(pixels))
        if branch.distort_tile and views:
            for tile in _tiles(adapter, inputs, views):
                tile.pixels.copy_(branch.distort_tile(tile))
    if branch.blank is not None:
        adapter.blank(adapter.visual_tokens(inputs), branch.blank)
    if branch.without_image:
        if not adapter.generates_without_pixels:
            # With no placeholders, they go nowhere.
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
    return _with_inserted(adapter, inputs, branch) if branch.insert else inputs


def _tiles(adapter: Adapter, inputs: dict[str, Any], views: list[Tensor]) -> list[Tile]:
    """The adapter's tiles, if writing to their pixels changes `inputs`."""
    tiles = adapter.geometry(inputs) if views[0].ndim == 3 else []
    if [tile.pixels.data_ptr() for tile in tiles] != [view.data_ptr() for view in views]:
        raise UnsupportedError(
            "This method changes the pixels behind some tokens, which needs a processor that "
            "gives whole pictures, and as many for each prompt of a batch."
        )
    return tiles


def _with_inserted(adapter: Adapter, inputs: dict[str, Any], branch: Branch) -> dict[str, Any]:
    """The new ids go after each row's last image, and are otherwise like its last token."""
    ids, prompt = branch.insert, inputs["input_ids"]
    if max(ids) >= (size := adapter.model.config.get_text_config(decoder=True).vocab_size):
        raise OptionError(
            f"The method's text holds token {max(ids)}, past the model's {size} tokens. "
            "Take the ids from its own tokenizer."
        )
    visual, count = adapter.visual_tokens(inputs), len(ids)
    closing = torch.isin(prompt, prompt.new_tensor(branch.markers)).to(visual.device)
    visual = visual | (closing & pad(visual, (1, -1)))
    places = torch.arange(visual.shape[1] + count, device=visual.device)
    # A row without an image gets them before its last token.
    start = (places[:-count] + 1).where(visual, 0).amax(1).where(visual.any(1), visual.shape[1] - 1)
    offset = places - start.unsqueeze(1)
    new = (offset >= 0) & (offset < count)
    source = (places - count * (offset >= 0)).where(~new, -1)
    rows = torch.arange(len(visual), device=visual.device).unsqueeze(1)
    inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
    inputs = map_tokens(inputs, adapter.per_token_inputs, lambda value: value[rows, source])
    inputs["input_ids"][new] = inputs["input_ids"].new_tensor(ids).repeat(len(visual))
    return inputs


@dataclass(frozen=True)
class BranchRows:
    """Makes each step's arguments for both halves of the batch: the call's rows, then these."""

    inputs: dict[str, Any]
    """The branch's own arguments for the first decoding step."""
    own_inputs: dict[str, Any]
    """The call's, likewise."""
    prompt_lengths: tuple[int, int]
    """The call's and the branch's. In the cache, the shorter is padded on the left."""
    prefix: str

    def join(self, inputs: dict[str, Any], step: int) -> dict[str, Any]:
        """The arguments for the pass that reads new token number `step`, counted from 1."""
        ids = inputs[f"{self.prefix}input_ids"]
        mask, positions = f"{self.prefix}attention_mask", f"{self.prefix}position_ids"

        def stack(mine: Any, theirs: Any) -> Any:
            if isinstance(mine, Mapping) and isinstance(theirs, Mapping):  # An encoder's output.
                return type(mine)(**{name: stack(mine[name], theirs[name]) for name in mine})
            if not isinstance(mine, Tensor) or not mine.ndim or len(mine) % len(ids):
                return mine
            if isinstance(theirs, Tensor) and theirs.shape == mine.shape:
                return torch.cat([mine, theirs])
            # Some models hand back the image features of the last step, which are joined already.
            return torch.cat([mine, mine]) if len(mine) == len(ids) else mine

        joined = {
            name: stack(value, None if name.endswith("_ids") else self.inputs.get(name))
            for name, value in inputs.items()
        }
        own, theirs = self.prompt_lengths
        if (given := inputs.get(positions)) is not None:
            # The two prompts' positions differ by as much at every step.
            joined[positions] = torch.cat([given, given + self.shift.to(given.device)], -2)
        elif own != theirs:
            if positions not in inputs:
                raise UnsupportedError(
                    "This model counts positions itself, so a prompt of another length cannot "
                    "share its batch. Choose a method that keeps the prompt's length."
                )
            # The model would count positions from the cache, where one half is padded.
            last = torch.full_like(ids, step - 1)
            joined[positions] = torch.cat([last + own, last + theirs])
        masks = inputs.get(mask), self.inputs.get(mask)
        if own != theirs or any(each is not None for each in masks):
            ones = ids.new_ones(len(ids), max(own, theirs) + step)
            first, second = (ones if each is None else each.to(ones) for each in masks)
            # Both halves have read the same new tokens, and taken the same ones back.
            new = first[:, -step:]
            prompts = first[:, :own], second[:, :theirs]
            padded = [pad(each, (max(own, theirs) - each.shape[1], 0)) for each in prompts]
            joined[mask] = torch.cat([torch.cat(padded), new.repeat(2, 1)], 1)
        return joined

    @property
    def shift(self) -> Tensor:
        """How far the branch's positions are ahead of the call's."""
        name = f"{self.prefix}position_ids"
        shift: Tensor = self.inputs[name][..., -1:] - self.own_inputs[name][..., -1:]
        return shift
