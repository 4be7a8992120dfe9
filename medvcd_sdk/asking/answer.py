"""What goes into `ask`, and what comes out."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from medvcd_sdk import notebook
from medvcd_sdk.asking.messages import Exchange, read_messages, read_template
from medvcd_sdk.claims import Change, Claim
from medvcd_sdk.claims.listing import change_row, claim_lists, claim_row, note_on
from medvcd_sdk.errors import InputError
from medvcd_sdk.prompts import Choices, Messages, Template

if TYPE_CHECKING:
    from medvcd_sdk.images import Shown

StopReason = Literal["end", "length", "stop_string", "stopped", "choice", "error"]
MOST_CHOICES = 1000


@dataclass(frozen=True, repr=False)
class Question:
    """One question of a batch, with what `ask` takes for it. Its `repr` shows no patient data."""

    image: Any
    """Anything that `read_image` takes, a list of such, or None."""
    text: str
    choices: Choices | None = None
    examples: Sequence[Exchange] = ()
    """Few-shot (image, question, answer) turns that come first."""
    _: KW_ONLY
    system: str | None = None
    """The system prompt."""
    history: Sequence[Exchange] = ()
    """The (image, question, answer) turns of this conversation so far."""
    template: Template | None = None
    """The prompt, with {question} and any {options}. By default that of the question's kind."""
    allow_blank: bool = False
    """A blank image, or an empty list of images, is meant."""

    def __post_init__(self) -> None:
        for name, turns in (("examples", self.examples), ("history", self.history)):
            if not isinstance(turns, list | tuple) or not all(
                isinstance(turn, list | tuple) and len(turn) == 3 and isinstance(turn[2], str)
                for turn in turns
            ):
                raise InputError(f"`{name}` must be a list of (image, question, answer) tuples.")
        if not all(answer for _, _, answer in self.examples):
            raise InputError("Each of the `examples` needs its answer.")
        if not isinstance(self.system, str | None):
            raise InputError("`system` must be a string.")
        if not isinstance(self.template, str | None):
            chat = read_template(self.template)
            examples = [*chat.earlier, *self.examples]
            vars(self).update(
                template=chat.text, system=self.system or chat.system, examples=examples
            )

    @classmethod
    def from_messages(cls, messages: Messages, image: Any = None, **fields: Any) -> Self:
        """The last of `messages`, with the rest as its system prompt and history.

        `image` fills the image parts that name none, or else joins the last message.
        """
        chat = read_messages(messages, image)
        if chat.system and fields.get("system"):
            raise InputError("There is a system prompt in `system` and in `messages`. Keep one.")
        fields["system"] = chat.system or fields.get("system")
        return cls(chat.image, chat.text, history=chat.earlier, **fields)

    @property
    def images_by_turn(self) -> list[Any]:
        """The `image` of each turn: the examples', the history's, and its own."""
        return [*(turn[0] for turn in (*self.examples, *self.history)), self.image]


def as_question(given: Any) -> Question:
    """A Question as it is, or one made from an (image, text) pair or from messages."""
    if isinstance(given, Question):
        return given
    if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
        return Question.from_messages(given)
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise InputError(
            "Each question of a batch is an (image, text) pair, a list of messages or a Question."
        )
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
    shown: "Sequence[Shown]" = field(default=(), repr=False)
    """For each study in the question, which of its slices the model saw."""
    prompt_tokens: int | None = field(default=None, repr=False)
    """The length of the prompt of a free reply, its images included."""
    alternatives: Sequence[Sequence[tuple[str, float]]] = field(default=(), repr=False)
    """With `top_logprobs`, the likeliest (token, probability) pairs at each token's place."""
    claims: Sequence[Claim] = field(default=(), repr=False)
    """What the text says of the image, each with its `support`, if the method checks claims."""
    vetoed: Sequence[Claim] = field(default=(), repr=False)
    """What the model began to say and the method withheld, for lack of support."""
    findings: Mapping[str, float] | None = field(default=None, repr=False)
    """Under a calibration, the probability of each finding that it can judge on this image."""
    changes: Sequence[Change] = field(default=(), repr=False)
    """Each finding that the calibration left out of the text, added to it or corrected."""
    draft: str | None = field(default=None, repr=False)
    """The text before those changes. The tokens and their probabilities are this text's."""

    def __str__(self) -> str:
        return self.text

    def claim_lists(self) -> dict[str, list[tuple[str, str]]]:
        """Under a heading each, the (figure, words) of its claims, vetoes and changes."""
        lists = claim_lists(self.claims) | {
            "Withheld, though any may be true": list(map(claim_row, self.vetoed)),
            "Changes, with each finding's probability": list(map(change_row, self.changes)),
        }
        return {title: rows for title, rows in lists.items() if rows}

    @property
    def note(self) -> str | None:
        """If a claim is not calibrated, what that means and how to calibrate."""
        return note_on(self.claims)

    def _repr_html_(self) -> str:
        shares = (self.choices or {}).items()
        fit = 1 if self.fit is None else self.fit
        cut = "; cut short by max_new_tokens" * (self.stop_reason == "length")
        about = self.error or f"{self.method}; confidence {self.confidence:.2f}{cut}"
        return notebook.output(
            notebook.paragraph(self.text),
            notebook.table(["Choice", "Confidence"], [[c, f"{p * fit:.1%}"] for c, p in shares]),
            *(notebook.table(["", title], rows) for title, rows in self.claim_lists().items()),
            *(notebook.paragraph(each, small=True) for each in [self.note] if each),
            *(notebook.paragraph(f"Shown: {each}", small=True) for each in self.shown),
            notebook.paragraph(about, small=True),
        )
