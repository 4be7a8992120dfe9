"""The contract for a method that checks an answer while it is written, and takes words back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


class SideQuestion(NamedTuple):
    """A text that the model reads straight after a prompt's last visual token."""

    row: int
    """The row of the batch whose image it is about."""
    tokens: Sequence[int]
    """The rest of a whole prompt, up to where the model's answer starts."""
    blind: bool = False
    """Whether to hide the visual tokens from it."""


@dataclass(frozen=True)
class Examination:
    """What a reviewer may ask of the call."""

    ask: Callable[[Sequence[SideQuestion]], Tensor]
    """The unsteered logits of the token after each question, from one pass on the image's cached
    prefix: (questions, vocabulary). The answer being written never sees them."""
    visual_tokens: Callable[[Mapping[str, Any]], Tensor]
    """The adapter's method of that name."""


class Draft(NamedTuple):
    """One row's answer so far."""

    row: int
    tokens: Sequence[int]
    settled: int
    """How many of them a verdict has released. They can no longer be taken back."""
    ended: bool
    """Whether the last of them ends the answer. Without a veto, all are then released."""


class Verdict(NamedTuple):
    """What becomes of a draft."""

    settled: int
    """How many tokens may now reach the caller."""
    veto: int | None = None
    """The index of a token to take back, with all after it. It is not chosen there again."""
    banned: Sequence[int] = ()
    """Further tokens that may not be chosen at that index."""


class Reviewer(ABC):
    """Reviews the answers of one call. Tokens reach streamers only once it has settled them."""

    @abstractmethod
    def review(self, drafts: Sequence[Draft], step: int) -> Sequence[Verdict]:
        """A verdict on each draft that has grown by a token. `step` counts the model's passes.

        A row equals its solo run if its verdict depends on its own draft and on `step` alone.
        """
