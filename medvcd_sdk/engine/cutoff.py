"""The plausibility cutoff, which follows the caller's logits processors, and the check for NaN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from medvcd_sdk.errors import NumericalError
from medvcd_sdk.ops.contrast import plausible
from medvcd_sdk.plugin.method import Step


class Scored(NamedTuple):
    """A step, and what the method made of it."""

    step: Step
    logits: Tensor

    def finite(self) -> Tensor:
        """Whether no row overflowed or is NaN: a bool with no dimensions."""
        parts = (self.step.logits, self.step.contrast, self.logits)
        return torch.stack([p.amax(-1) for p in parts if p is not None]).isfinite().all()


def around_cutoff(processors: Sequence[Any], plausibility: float) -> tuple[list[Any], list[Any]]:
    """Those before it and after it. A repetition penalty scales the contrasted scores: after."""
    late = [
        p for p in processors if plausibility and isinstance(p, RepetitionPenaltyLogitsProcessor)
    ]
    return [p for p in processors if p not in late], late


def cut_off(
    scores: Tensor,
    latest: Scored,
    plausibility: float,
    active: Tensor | None = None,
    *,
    beams: bool = False,
) -> Tensor:
    """`scores`, which processors made of `latest`, less the `active` rows' implausible tokens."""
    if not plausibility:
        return scores
    scored = latest.logits.to(scores)
    if beams:
        scored = scored.log_softmax(-1)
    # Judge the model's own logits with the caller's bans and biases applied to them, so that
    # the best allowed token always remains.
    logits = latest.step.logits.to(scores)
    judged = (logits + (scores - scored)).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    keep = plausible(judged, plausibility)
    if active is not None:
        keep |= ~active.to(keep.device).unsqueeze(1)
    if beams:
        # Beams add log-probabilities up, which dropped tokens must not go on weighing down.
        counted = scored.where(keep | plausible(logits, plausibility), -torch.inf)
        # This is `logsumexp`, in a third of its time.
        mass = counted.amax(-1, keepdim=True) - counted.log_softmax(-1).amax(-1, keepdim=True)
        scores = scores - mass
    return scores.where(keep, -torch.inf)


def refuse_unless(finite: Tensor, dtype: torch.dtype) -> None:
    """Raise NumericalError unless `finite`. On a GPU this waits for the device."""
    if finite:
        return
    remedy = (
        "Load the model with dtype='bfloat16' or 'float32'; float16 is too narrow for it."
        if dtype == torch.float16
        else "Check the weights and the pixel values for NaN, or load with dtype='float32'."
    )
    raise NumericalError(f"The logits overflowed or are NaN in {dtype}. {remedy}")
