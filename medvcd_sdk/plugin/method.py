"""The contract for a decoding method, and what the engine shows it."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.plugin.attention import Attention as Attention
from medvcd_sdk.plugin.attention import Bias, PromptAttention, mix_with_bias
from medvcd_sdk.plugin.attention import Mix as Mix
from medvcd_sdk.plugin.geometry import Tile
from medvcd_sdk.plugin.review import Examination, Reviewer

if TYPE_CHECKING:
    from medvcd_sdk.plugin.loader import Prompter

# No setting has a use for more, and a float32 logit times this is still far from overflow.
_MOST_REAL, _MOST_WHOLE = 10**6, 2**31 - 1


class Need(Enum):
    """What a method asks of a model. One that cannot supply it is refused before any work."""

    LOGITS = "the next token's logits"
    ATTENTION = "each new token's attention"
    BIAS = "a bias on each new token's attention"
    PROMPT_ATTENTION = "the attention of the prompt's tokens"
    EVERY_LAYER = "attention in every layer"
    HISTORY = "the attention of earlier tokens"
    CONTRAST_ROW = "a contrast row"
    BRANCH = "a branch with its own cache"
    PIXELS = "the image's pixels"
    IMAGE_IN_PROMPT = "visual tokens in the decoder's prompt"
    EARLY_LOGITS = "logits from early layers"
    HIDDEN_STATES = "each layer's hidden states"
    CLASS_ATTENTION = "the vision tower's class-token attention"
    REWIND = "a cache that can be rewound"
    REVIEW = "side questions on the image's cached prefix"
    PAST = "the earlier tokens of its answer"


ATTENTION_NEEDS = frozenset(
    {Need.ATTENTION, Need.BIAS, Need.PROMPT_ATTENTION, Need.HISTORY, Need.CONTRAST_ROW}
)
"""The needs for which the engine computes the decoder's attention itself."""

HOOKS = {
    "attend": Need.ATTENTION,
    "attention_bias": Need.BIAS,
    "attend_prompt": Need.PROMPT_ATTENTION,
    "contrast_row": Need.CONTRAST_ROW,
    "branch": Need.BRANCH,
    "early_layers": Need.EARLY_LOGITS,
    "edit_states": Need.HIDDEN_STATES,
    "reviewer": Need.REVIEW,
    "score_with_past": Need.PAST,
}
"""The hooks that run only if `needs` has their need."""


class Shortcut(NamedTuple):
    """Takes the contrast row from one layer's attention straight to the last layer."""

    layer: int
    """This attention's output, through the last layer's input norm, replaces that layer's own."""
    residual: float = 1.0
    """It is added to this multiple of the newest token's state, as that enters the last layer."""


@dataclass(frozen=True)
class ContrastRow:
    """A second query for the newest token, in the same pass and on the same cache."""

    hide: Callable[[Tensor], Tensor]
    """From the visual keys, (batch, keys) bool, to those of them that the row may not see."""
    stop_layer: int | None = None
    """Read its logits after this many layers; 0 reads the mean of the embeddings it may see."""
    shortcut: Shortcut | None = None
    """Takes Need.EVERY_LAYER."""


@dataclass(frozen=True)
class Prompt:
    """The prompt, once the model has read it. Each tensor is (batch, tokens)."""

    visual: Tensor
    """Which tokens carry the image, bool."""
    attention: Sequence[Tensor]
    """With Need.ATTENTION, the last token's attention in each layer, averaged over heads."""
    class_attention: Tensor | None
    """With Need.CLASS_ATTENTION, what the vision tower's class token gave each visual token."""


@dataclass(frozen=True)
class Branch:
    """A changed prompt that rides along as extra batch rows. Make one kind of change."""

    distort: Callable[[Tensor], Tensor] | None = None
    """Applied to the normalised pixels of each image or tile: (3, height, width), or (patches,
    values) where the processor gives patches. This and the next take Need.PIXELS; the others
    take Need.IMAGE_IN_PROMPT."""
    distort_tile: Callable[[Tile], Tensor] | None = None
    """As `distort`, but it is told which pixels each token stands for. A Tile's `tokens` count the
    visual tokens of all rows in turn, so they index `tensor[prompt.visual]`."""
    blank: Tensor | None = None
    """The visual tokens whose embeddings become zero: (batch, tokens), bool."""
    without_image: bool = False
    """Leave the visual tokens out."""
    insert: Sequence[int] = ()
    """Token ids to put between the image and the text that follows it."""
    markers: Sequence[int] = ()
    """The ids of tokens that may close an image. `insert` goes after such a token."""


class Reading(NamedTuple):
    """What the unsteered model makes of a prompt's last token."""

    logits: Tensor
    """(batch, vocabulary)."""
    states: Tensor
    """The output of each layer: (batch, layers, width)."""


class States(NamedTuple):
    """The hidden states that leave one layer or, with `Method.edits_mlp`, its MLP."""

    layer: int
    hidden: Tensor
    """(batch, tokens, width): the whole prompt in the first pass, then each new token."""
    studied: Mapping[str, Tensor]
    """What `Method.study_prompt` returned, with a row for each row of `hidden`."""


@dataclass(frozen=True)
class Step:
    """What the model makes of the next token. Logits are (batch, vocabulary), float32 or wider."""

    index: Tensor
    """How many tokens have been generated; a tensor, so that a step can be compiled."""
    logits: Tensor
    """The model's own, under any steering of its attention or states."""
    contrast: Tensor | None
    """From the contrast row or the branch."""
    early: Tensor | None
    """The head applied to the states entering `early_layers`: (batch, layers, vocabulary)."""


class Past(NamedTuple):
    """Each row's answer so far. Under beam search, both fields follow their beam."""

    tokens: Tensor
    """The ids that have been generated: (batch, `Step.index`)."""
    memory: dict[str, Tensor]
    """The method's own, empty at the first step. Store batch-first tensors in it."""


@dataclass(frozen=True)
class Engine:
    """What a method's own decoding loop may ask of the call."""

    memories: Callable[[], Sequence[Mapping[str, Tensor]]]
    """Each layer's `Attention.memory`, as the last forward pass left it."""
    observe: Callable[[Step, Tensor], None]
    """To be called with each step's rows and their scores, before the logits processors."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """A decoding method: a frozen dataclass of settings that overrides a few of these hooks."""

    name: ClassVar[str]
    """What users call it."""
    generation_defaults: ClassVar[Mapping[str, Any]] = {}
    """Arguments of `generate` that apply unless the call says otherwise."""
    measures_image: ClassVar[bool] = True
    """Whether its contrast differs by what it sees of the image, and so gives image dependence."""
    decoder_depth: ClassVar[int] = 0
    """How many layers the decoder has. During a call it is set, by `at_depth`."""

    @property
    def norms_early_logits(self) -> bool:
        """Whether early states pass the decoder's final norm on their way to the head."""
        return False

    @property
    def edits_mlp(self) -> bool:
        """Whether `edit_states` is shown the output of each layer's MLP, and not the layer's."""
        return False

    @property
    def accepts_drafts(self) -> bool:
        """Whether drafted tokens may be read several at a time.

        `score` must then depend on each row's logits alone, however often it is called, and a bias
        must be zero for the keys that are not visible.
        """
        return False

    @property
    def needs(self) -> frozenset[Need]:
        """What the model must supply; by default, what the hooks that are defined take.

        Empty means that the method is off.
        """
        return frozenset({Need.LOGITS, *(HOOKS[hook] for hook in HOOKS if self.defines(hook))})

    @property
    def cutoff(self) -> float:
        """Drop tokens below this share of the best one's probability, as judged before `score`."""
        return 0.0

    def defines(self, hook: str) -> bool:
        """Whether this method's class overrides the member called `hook`."""
        return getattr(type(self), hook) is not getattr(Method, hook)

    def parts(self) -> Sequence[str]:
        """The names of the parts that these settings leave on."""
        return [self.name] if self.needs else []

    def at_depth(self, depth: int) -> Self:
        """A copy that knows its `decoder_depth`."""
        fitted = copy(self)
        vars(fitted)["decoder_depth"] = depth
        return fitted

    def with_tokenizer(self, tokenizer: Any) -> Self:
        """This method, with any settings that name words resolved to token ids."""
        return self

    def with_prompter(self, prompter: "Prompter") -> Self:
        """This method, fitted to a model's prompt template. `load` calls it."""
        return self.with_tokenizer(prompter.tokenizer)

    def check(self, depth: int, generation_config: Any) -> None:
        """Raise if the settings do not suit a decoder of `depth` layers, or this search."""

    def refreshes(self, step: int) -> bool:
        """Whether a bias is renewed, or `attend` does occasional work, after `step` new tokens."""
        return False

    @property
    def renews_together(self) -> bool:
        """Whether each refresh but the first may wait until its token has passed every layer.

        `attention_bias` then gets many layers at once, as further rows of the batch, which is far
        quicker. It must treat all layers alike, keep no memory, and return a row for each row.
        """
        return False

    def compiles_refresh(self, keys: int) -> bool:
        """Whether that work reads no tensor's values, so that a GPU can record and replay it."""
        return False

    def steers_layer(self, layer: int) -> bool:
        """Whether `attend`, `attend_prompt` and `attention_bias` act in this layer."""
        return True

    def attention_bias(self, attention: Attention) -> Bias:
        """Return what to add to one layer's attention logits until the next refresh.

        This is the quick way to steer: between refreshes no attention weight is written out.
        Called with Need.BIAS, for the first token and then whenever `refreshes` says so.
        """
        raise NotImplementedError

    def attend(self, attention: Attention) -> Mix:
        """Return what the newest token reads in one layer. Called with Need.ATTENTION.

        It then takes the place of the fused kernel. This default applies any `attention_bias`.
        """
        biased = Need.BIAS in self.needs
        return mix_with_bias(attention, self.attention_bias) if biased else Mix(attention.weights)

    def attend_prompt(self, attention: PromptAttention) -> Tensor:
        """Return new logits, shaped like `attention.logits`. Called with Need.PROMPT_ATTENTION."""
        raise NotImplementedError

    def contrast_row(self) -> ContrastRow:
        """Say which image keys the second query may not see. Called with Need.CONTRAST_ROW."""
        raise NotImplementedError

    def branch(self, prompt: Prompt) -> Branch:
        """Say how the second prompt differs from the first. Called with Need.BRANCH."""
        raise NotImplementedError

    def early_layers(self, depth: int) -> Sequence[int]:
        """Return the layers whose input the head reads too. Called with Need.EARLY_LOGITS.

        Layer 0 receives the embeddings.
        """
        raise NotImplementedError

    def study_prompt(self, read: Callable[[Branch], Reading]) -> Mapping[str, Tensor]:
        """Return batch-first tensors for `edit_states`. Called first, with Need.HIDDEN_STATES.

        `read(branch)` runs the unsteered model on a changed prompt; `Branch()` changes nothing.
        """
        return {}

    def edit_states(self, states: States) -> Tensor:
        """Return what takes the place of `states.hidden`. Called with Need.HIDDEN_STATES."""
        raise NotImplementedError

    def reviewer(self, examination: Examination) -> Reviewer:
        """Return what checks this call's answers as they grow. Called with Need.REVIEW."""
        raise NotImplementedError

    def score(self, step: Step) -> Tensor:
        """Return the logits that the search sees: (batch, vocabulary)."""
        return step.logits

    def score_with_past(self, step: Step, past: Past) -> Tensor:
        """Takes the place of `score`, for a method that keeps state or reads its earlier tokens.

        Called with Need.PAST, once for each step and in order. It is never compiled, so it may
        branch on a tensor's values.
        """
        raise NotImplementedError

    def log_probabilities(self, step: Step, scored: Tensor) -> Tensor:
        """What an Answer reports, from the result of `score`. No token's is cut off."""
        return scored.log_softmax(-1)

    def search(self) -> Callable[..., Any] | None:
        """A decoding loop of its own. It takes an Engine, then `custom_generate`'s arguments."""
        return None

    def require(
        self,
        setting: str,
        low: float,
        high: float | None = None,
        *,
        whole: bool = False,
        above: bool = False,
    ) -> None:
        """Refuse a setting outside [low, high]; with `above`, outside (low, high].

        By default `high` is a million or, for a whole number, the largest of 32 bits.
        """
        high = (_MOST_WHOLE if whole else _MOST_REAL) if high is None else high
        value = getattr(self, setting)
        if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
            raise OptionError(f"{setting}={value!r} is not a {'whole ' * whole}number.")
        # A sweep may hand in NumPy's numbers.
        number = int(value) if isinstance(value, Integral) else float(value)
        object.__setattr__(self, setting, number)
        if low <= number <= high and abs(number) != math.inf and not (above and number == low):
            return
        span = f"{'(' if above else '['}{low:g}, {high:g}]"
        percent = high == 1 and 1 < number <= 100
        hint = f"; for {number:g}% pass {number / 100:g}" if percent else ""
        raise OptionError(f"{setting}={value} is outside {span}{hint}.")
