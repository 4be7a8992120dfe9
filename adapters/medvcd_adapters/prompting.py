"""What the prompters of different checkpoints have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from medvcd_sdk.errors import OptionError


def left_pad(rows: Sequence[Sequence[int]], pad_id: int) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask` for rows of token ids."""
    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    ones = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id, padding_side="left"),
        "attention_mask": pad_sequence(ones, batch_first=True, padding_side="left"),
    }


def processor_settings(given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The defaults, overridden by the caller's `processor_kwargs`, which may name no others."""
    if unknown := sorted(given.keys() - defaults.keys()):
        raise OptionError(
            f"Unknown processor_kwargs: {', '.join(unknown)}. "
            f"This model takes {', '.join(defaults) or 'none'}."
        )
    return {**defaults, **given}
