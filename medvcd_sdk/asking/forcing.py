"""Teacher forcing: has the model write given tokens, so that its scores for them can be read."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor


def teacher_forcing(tokens_at: Callable[[int], Sequence[int]], steps: int) -> dict[str, Any]:
    """Settings for one call of `ask`, which then runs for `steps` new tokens.

    `tokens_at(step)` gives the token that each row must write at that step. The method steers as
    usual, and `on_step` and an Answer's `probabilities` have its scores from before the forcing.
    """
    step = count()

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        only, tokens = torch.full_like(scores, -torch.inf), tokens_at(next(step))
        only[range(len(tokens)), tokens] = 0
        return only

    return {
        "max_new_tokens": steps,
        "min_new_tokens": None,
        "num_beams": 1,
        "eos_token_id": None,
        "stop_strings": None,
        "seed": 0,  # Keeps earlier answers out of its drafts, and these tokens out of later ones.
        "logits_processor": [force],
    }
