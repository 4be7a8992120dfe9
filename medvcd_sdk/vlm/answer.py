"""What goes into `ask`, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from medvcd_sdk.errors import InputError

StopReason = Literal["end", "length", "stop_string", "stopped", "choice"]


@dataclass(frozen=True, repr=False)
class Question:
    image: Any
    """Anything that `read_image` takes, a list of such, or None."""
    text: str
    choices: Sequence[str] | None = None
    examples: Sequence[tuple[Any, str, str]] = ()
    """Few-shot (image, question, answer) turns that come first."""

    def __post_init__(self) -> None:
        if not isinstance(self.examples, list | tuple) or not all(
            isinstance(shot, list | tuple) and len(shot) == 3 and shot[2] for shot in self.examples
        ):
            raise InputError("`examples` must be a list of (image, question, answer) tuples.")


def as_question(given: Any) -> Question:
    if isinstance(given, Question):
        return given
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise InputError("Each question of a batch is an (image, text) pair, or a Question.")
    return Question(*given)


@dataclass(frozen=True)
class Answer:
    """Its `repr` shows no text, which may be patient data; `str` is the text."""

    text: str = field(repr=False)
    method: str
    """The method that applied: "plain" for a question without an image."""
    stop_reason: StopReason
    token_ids: Sequence[int] = field(default=(), repr=False)
    tokens: Sequence[str] = field(default=(), repr=False)
    probabilities: Sequence[float] = field(default=(), repr=False)
    """Of each token under the method, before the cutoff and any temperature."""
    image_dependence: Sequence[float] | None = field(default=None, repr=False)
    """How far each token's log-probability falls in the method's full-depth contrast, if any."""
    choices: Mapping[str, float] | None = field(default=None, repr=False)
    """The probability of each choice, given that the answer is one of them."""
    confidence: float = 0.0
    """The best choice's probability or, without choices, the tokens' geometric mean."""
    abstained: bool = False

    def __str__(self) -> str:
        return self.text
