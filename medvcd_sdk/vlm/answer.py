"""What goes into `ask`, and what comes out."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from medvcd_sdk.errors import InputError
from medvcd_sdk.prompts import Choices

if TYPE_CHECKING:
    from medvcd_sdk.claims import Claim

StopReason = Literal["end", "length", "stop_string", "stopped", "choice", "error"]
MOST_CHOICES = 1000


@dataclass(frozen=True, repr=False)
class Question:
    """One question of a batch, with what `ask` takes for it. Its `repr` shows no patient data."""

    image: Any
    """Anything that `read_image` takes, a list of such, or None."""
    text: str
    choices: Choices | None = None
    examples: Sequence[tuple[Any, str, str]] = ()
    """Few-shot (image, question, answer) turns that come first."""
    _: KW_ONLY
    template: str | None = None
    """The prompt, with {question} and any {options}. By default that of the question's kind."""
    allow_blank: bool = False
    """A blank image, or an empty list of images, is meant."""

    def __post_init__(self) -> None:
        if not isinstance(self.examples, list | tuple) or not all(
            isinstance(shot, list | tuple) and len(shot) == 3 and shot[2] for shot in self.examples
        ):
            raise InputError("`examples` must be a list of (image, question, answer) tuples.")


def as_question(given: Any) -> Question:
    """A Question as it is, or one made from an (image, text) pair."""
    if isinstance(given, Question):
        return given
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise InputError("Each question of a batch is an (image, text) pair, or a Question.")
    return Question(*given)


def check_choices(choices: Choices) -> None:
    """Refuse too few or too many choices, and any that is no text or repeats another."""
    if (
        isinstance(choices, str)
        or not isinstance(choices, Sized)
        or not 2 <= len(choices) <= MOST_CHOICES
    ):
        raise InputError(f"`choices` must be a list of 2 to {MOST_CHOICES} strings.")
    texts = [*choices, *(choices.values() if isinstance(choices, Mapping) else ())]
    if not all(isinstance(each, str) and each.strip() for each in texts):
        raise InputError("Each choice must be a string that is not blank.")
    if len({choice.strip().casefold() for choice in choices}) < len(choices):
        raise InputError("Two choices differ only in case or spacing. Keep one of them.")


@dataclass(frozen=True)
class Answer:
    """A model's answer, and how sure it was. `str` is the text; `repr` shows no patient data."""

    text: str = field(repr=False)
    method: str
    """The method that applied: "plain" for a question without an image."""
    stop_reason: StopReason
    """"length" means that `max_new_tokens` cut the reply short."""
    token_ids: Sequence[int] = field(default=(), repr=False)
    tokens: Sequence[str] = field(default=(), repr=False)
    probabilities: Sequence[float] = field(default=(), repr=False)
    """Of each token under the method, before the cutoff and any temperature."""
    image_dependence: Sequence[float] | None = field(default=None, repr=False)
    """How far each token's log-probability falls in the method's full-depth contrast, if any."""
    choices: Mapping[str, float] | None = field(default=None, repr=False)
    """The probability of each choice, given that the answer is one of them."""
    confidence: float = 0.0
    """For a choice, its probability times `fit`. For other text, its tokens' geometric mean."""
    abstained: bool = False
    fit: float | None = field(default=None, repr=False)
    """The probability that the answer is one of the choices at all."""
    error: str | None = None
    """In a batch, why this question has no answer."""
    claims: "Sequence[Claim]" = field(default=(), repr=False)
    """What the text says of the image, each with its `support`, if the method checks claims."""
    vetoed: "Sequence[Claim]" = field(default=(), repr=False)
    """What the model began to say and the method withheld, for lack of support."""

    def __str__(self) -> str:
        return self.text
