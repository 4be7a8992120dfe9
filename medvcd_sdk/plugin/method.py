"""The contract for a decoding method, and what the engine shows it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from medvcd_sdk.errors import OptionError


class Need(Enum):
    """What a method asks of a model. One that cannot supply it is refused before any work."""

    LOGITS = "the next token's logits"
    ATTENTION = "each new token's attention"
    HISTORY = "the attention of earlier tokens"
    CONTRAST_ROW = "a contrast row"
    BRANCH = "a branch with its own cache"
    PIXELS = "the image's pixels"
    IMAGE_IN_PROMPT = "visual tokens in the decoder's prompt"
    EARLY_LOGITS = "logits from early layers"
    CLASS_ATTENTION = "the vision tower's class-token attention"
    REWIND = "a cache that can be rewound"


@dataclass(slots=True)
class Attention:
    """The newest token's attention in one layer.

    `heads` counts key/value heads, and `group` the query heads that share each. Some keys are
    padding or free space: `visible` says which are not.
    """

    layer: int
    cross: bool
    refresh: bool
    """Whether `Method.refreshes` chose this step."""
    logits: Tensor
    """Scaled and masked, in float32 or wider: (batch, heads, group, keys)."""
    weights: Tensor
    """Their softmax."""
    keys: Tensor
    values: Tensor
    """Both (batch, heads, keys, width)."""
    logits_for: Callable[[Tensor], Tensor]
    """The logits that this token would give to other keys."""
    position_bias: Tensor | None
    """The part of `logits` that comes from positions alone, in models that have one."""
    visible: Tensor
    """Bool: (batch, 1, keys)."""
    mask: Tensor
    """`visible` as a term to add to logits: (batch, 1, 1, keys)."""
    own: Tensor
    """The token's own key, bool: (keys,)."""
    visual: Tensor | None
    """Bool, (batch, 1, keys); None in self-attention when the image is in cross-attention."""
    received: Tensor | None
    """With Need.HISTORY, each key's attention from all queries so far, shaped like `logits`."""
    to_image: Tensor | None
    """With Need.HISTORY, the attention that each token gave to the image: (batch, heads, keys)."""
    per_key: Callable[[str], Tensor]
    """A named (batch, heads, keys) tensor to write in place. It is zero for each new key."""
    memory: dict[str, Tensor]
    """Other batch-first tensors to keep for this layer. Both kinds follow their beam."""


class Mix(NamedTuple):
    """What a token reads: `weights` over the values, plus `extra`: (batch, heads, group, width)."""

    weights: Tensor
    extra: Tensor | None = None


@dataclass(frozen=True)
class ContrastRow:
    """A second query for the newest token, in the same pass and on the same cache."""

    hide: Callable[[Tensor], Tensor]
    """From the visual keys, (batch, keys) bool, to those of them that the row may not see."""
    stop_layer: int | None = None
    """Read its logits after this many layers; 0 reads the mean of the embeddings it may see."""


@dataclass(frozen=True)
class Prompt:
    """The prompt, once the model has read it. Each tensor is (batch, tokens)."""

    visual: Tensor
    attention: Sequence[Tensor]
    """With Need.ATTENTION, the last token's attention in each layer, averaged over heads."""
    class_attention: Tensor | None


@dataclass(frozen=True)
class Branch:
    """A changed prompt that rides along as extra batch rows. Set one field."""

    distort: Callable[[Tensor], Tensor] | None = None
    """Applied to the normalised pixels of each image or tile."""
    blank: Tensor | None = None
    """The visual tokens whose embeddings become zero: (batch, tokens), bool."""
    without_image: bool = False


@dataclass(frozen=True)
class Step:
    """What the model makes of the next token. Logits are (batch, vocabulary), float32 or wider."""

    index: Tensor
    """How many tokens have been generated; a tensor, so that a step can be compiled."""
    logits: Tensor
    contrast: Tensor | None
    """From the contrast row or the branch."""
    early: Tensor | None
    """The head applied to the states entering `early_layers`: (batch, layers, vocabulary)."""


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
    generation_defaults: ClassVar[Mapping[str, Any]] = {}
    """Arguments of `generate` that apply unless the call says otherwise."""

    @property
    def needs(self) -> frozenset[Need]:
        """Empty means that the method is off."""
        return frozenset({Need.LOGITS})

    @property
    def cutoff(self) -> float:
        """Drop tokens below this share of the best one's probability, as judged before `score`."""
        return 0.0

    def parts(self) -> Sequence[str]:
        """The names of the parts that these settings leave on."""
        return [self.name] if self.needs else []

    def with_tokenizer(self, tokenizer: Any) -> Self:
        """This method, with any settings that name words resolved to token ids."""
        return self

    def check(self, depth: int, generation_config: Any) -> None:
        """Raise if the settings do not suit a decoder of `depth` layers, or this search."""

    def refreshes(self, step: int) -> bool:
        """Whether `attend` does occasional work at this step."""
        return False

    def compiles_refresh(self, keys: int) -> bool:
        """Whether that work can be compiled for this many keys. If not, its step runs as it is."""
        return False

    def attend(self, attention: Attention) -> Mix:
        """With Need.ATTENTION: what the newest token reads in one layer."""
        return Mix(attention.weights)

    def contrast_row(self) -> ContrastRow:
        """With Need.CONTRAST_ROW."""
        raise NotImplementedError

    def branch(self, prompt: Prompt) -> Branch:
        """With Need.BRANCH."""
        raise NotImplementedError

    def early_layers(self, depth: int) -> Sequence[int]:
        """With Need.EARLY_LOGITS. Layer 0 receives the embeddings."""
        raise NotImplementedError

    def score(self, step: Step) -> Tensor:
        """The logits that the search sees."""
        return step.logits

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
        high: float = math.inf,
        *,
        whole: bool = False,
        above: bool = False,
    ) -> None:
        """Refuse a setting outside [low, high]; with `above`, outside (low, high]."""
        value = getattr(self, setting)
        if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
            raise OptionError(f"{setting}={value!r} is not a {'whole ' * whole}number.")
        number = float(value)
        # A sweep may hand in NumPy's numbers.
        object.__setattr__(self, setting, int(value) if isinstance(value, Integral) else number)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return
        span = f"{'(' if above else '['}{low:g}, {high:g}{']' if high < math.inf else ')'}"
        percent = high == 1 and 1 < number <= 100
        hint = f"; for {number:g}% pass {number / 100:g}" if percent else ""
        raise OptionError(f"{setting}={value} is outside {span}{hint}.")
