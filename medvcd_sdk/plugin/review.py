"""The contract for a method that checks an answer while it is written, and takes words back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from medvcd_sdk.claims import Claim


class SideQuestion(NamedTuple):
    """A text that the model reads straight after a prompt's last visual token, and a reply."""

    row: int
    """The row of the batch whose image it is about."""
    tokens: Sequence[int]
    """The rest of a whole prompt, up to where the reply starts."""
    reply: Sequence[int]
    """The tokens whose log-probability is wanted."""
    blind: bool = False
    """Whether to hide the visual tokens from it."""


@dataclass(frozen=True)
class Examination:
    """What a reviewer may ask of the call."""

    ask: Callable[[Sequence[SideQuestion]], Sequence[float]]
    """The unsteered log-probability of each question's reply, from one pass on the image's cached
    prefix. What a row's questions start with alike is read once. The answer never sees them."""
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
    falls: Sequence[float]
    """How far each token's log-probability falls in the method's contrast; 0 if it has none."""
    most: int
    """The most tokens that it may have."""


class Verdict(NamedTuple):
    """What becomes of a draft."""

    settled: int
    """How many tokens may now reach the caller."""
    veto: int | None = None
    """The index of a token to take back, with all after it. It is not chosen there again."""
    banned: Sequence[int] = ()
    """Further tokens that may not be chosen at that index."""
    dictated: Sequence[int] = ()
    """Tokens to write from that index on, whatever was banned there, as in undoing a veto."""


class Reviewer(ABC):
    """Reviews the answers of one call. Tokens reach streamers only once it has settled them."""

    spared: Container[int] = ()
    """Rows that are not reviewed, such as answers to a choice. `on_review` may set it. Nor is a
    row without an image."""

    @abstractmethod
    def review(self, drafts: Sequence[Draft], step: int) -> Sequence[Verdict]:
        """A verdict on each draft that has grown by a token. `step` counts the model's passes.

        A row equals its solo run if its verdict depends on its own draft and on `step` alone.
        """

    def finish(self, drafts: Sequence[Draft]) -> None:  # noqa: B027
        """See the answers as the search left them. Side questions can still be asked."""

    def findings(self, row: int) -> tuple[Sequence[Claim], Sequence[Claim]]:
        """The `claims` and `vetoed` of a row's Answer, with spans in the decoded tokens."""
        return (), ()
