"""The last logits processor of every call: the plausibility cutoff, and the check for NaN."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, RepetitionPenaltyLogitsProcessor

from medvcd_sdk.errors import NumericalError
from medvcd_sdk.ops.contrast import plausible
from medvcd_sdk.plugin.method import Step


class Cutoff(LogitsProcessor):
    def __init__(self, plausibility: float, dtype: torch.dtype) -> None:
        self.plausibility, self.dtype = plausibility, dtype
        self.beams = False
        self.active: Tensor | None = None
        self.step: Step
        self.scored: Tensor

    def arrange(self, processors: list[Any]) -> list[Any]:
        """A repetition penalty scales the contrasted scores, so it must follow the cutoff."""
        if self.plausibility:
            place = processors.index(self) + 1
            processors[:place] = sorted(
                processors[:place], key=lambda p: isinstance(p, RepetitionPenaltyLogitsProcessor)
            )
        return processors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._check_finite()
        if not self.plausibility:
            return scores
        scored = self.scored.to(scores)
        if self.beams:
            scored = scored.log_softmax(-1)
        # Judge the model's own logits with the caller's bans and biases applied to them, so that
        # the best allowed token always remains.
        logits = self.step.logits.to(scores)
        judged = (logits + (scores - scored)).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        keep = plausible(judged, self.plausibility)
        if self.active is not None:
            keep |= ~self.active.to(keep.device).unsqueeze(1)
        if self.beams:
            # Beams add log-probabilities up, which dropped tokens must not go on weighing down.
            counted = scored.where(keep | plausible(logits, self.plausibility), -torch.inf)
            # This is `logsumexp`, in a third of its time.
            mass = counted.amax(-1, keepdim=True) - counted.log_softmax(-1).amax(-1, keepdim=True)
            scores = scores - mass
        return scores.where(keep, -torch.inf)

    def _check_finite(self) -> None:
        parts = (self.step.logits, self.step.contrast, self.scored)
        if torch.stack([part.amax(-1) for part in parts if part is not None]).isfinite().all():
            return
        remedy = (
            "Load the model with dtype='bfloat16' or 'float32'; float16 is too narrow for it."
            if self.dtype == torch.float16
            else "Check the weights and the pixel values for NaN, or load with dtype='float32'."
        )
        raise NumericalError(f"The logits overflowed or are NaN in {self.dtype}. {remedy}")
