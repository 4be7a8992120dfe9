"""The earlier tokens and the memory that a method's `score_with_past` is given."""

import torch
from torch import Tensor

from medvcd_sdk.errors import PluginError
from medvcd_sdk.plugin.method import Method, Past, Step


class PastKeeper:
    """Keeps one call's Past in step with its rows."""

    def __init__(self, method: Method, first: Step) -> None:
        self._method = method
        self._past = Past(first.logits.new_empty(len(first.logits), 0, dtype=torch.long), {})

    def append(self, newest: Tensor) -> None:
        """Add each row's newest token: (batch, 1)."""
        tokens = self._past.tokens
        self._past = self._past._replace(tokens=torch.cat([tokens, newest.to(tokens)], 1))

    def reorder(self, rows: Tensor) -> None:
        """Continue these rows."""
        tokens, memory = self._past
        taken = {name: each[rows.to(each.device)] for name, each in memory.items()}
        self._past = Past(tokens[rows.to(tokens.device)], taken)

    def score(self, step: Step) -> Tensor:
        """The method's logits for this step."""
        scored = self._method.score_with_past(step, self._past)
        for name, kept in self._past.memory.items():
            if not isinstance(kept, Tensor) or kept.shape[:1] != step.logits.shape[:1]:
                raise PluginError(
                    f"{self._method.name} keeps {name!r} in `past.memory`, which cannot follow a "
                    "beam. Store a tensor whose first dimension is the batch."
                )
        return scored
