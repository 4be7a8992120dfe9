"""The visual tokens as the decoder receives them, read without running the decoder."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from medvcd_sdk.engine.own_copy import Setup
from medvcd_sdk.engine.plan import Runtime
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.plugin.method import Need


class _Reached(Exception):
    """Ends the forward pass at the decoder's first layer."""


@torch.no_grad()
def visual_states(setup: Setup, inputs: dict[str, Any]) -> list[Tensor]:
    """For each prompt, the states of its visual tokens: (tokens, width)."""
    model = type(setup.adapter.model).__name__
    if reason := setup.adapter.lacks(Need.IMAGE_IN_PROMPT):
        raise UnsupportedError(f"The image features of {model} cannot be read: {reason}.")
    states: list[Tensor] = []

    def keep(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        states.append(args[0] if args else kwargs["hidden_states"])
        raise _Reached

    with setup.own_copy() as (copied, adapter), (setup.speed or Runtime()).tuned(adapter):
        adapter.layers[0].register_forward_pre_hook(keep, with_kwargs=True)
        with suppress(_Reached):  # By way of `generate`, whose encodings it then shares.
            copied.model.generate(**inputs, max_new_tokens=1, do_sample=False, num_beams=1)
    visual = setup.adapter.visual_tokens(inputs)
    if not states or states[0].shape[:2] != visual.shape or states[0].ndim != 3:
        raise UnsupportedError(f"The image features of {model} do not line up with its prompt.")
    return [row[mask.to(row.device)] for row, mask in zip(states[0], visual, strict=True)]
