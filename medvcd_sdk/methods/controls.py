"""Controls that never look at the image. A gain that they match is no sign of better grounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.methods.settings import whole_numbers
from medvcd_sdk.plugin.method import Method, Step


@dataclass(frozen=True, kw_only=True)
class CutoffOnly(Method):
    """The plausibility cutoff with no contrast. It narrows sampling; greedy search is unchanged."""

    name = "cutoff"

    plausibility: float = 0.1

    def __post_init__(self) -> None:
        self.require("plausibility", 0, 1, above=True)

    @property
    def accepts_drafts(self) -> bool:
        return type(self) is CutoffOnly

    @property
    def cutoff(self) -> float:
        return self.plausibility


@dataclass(frozen=True, kw_only=True)
class YesBias(Method):
    """Adds a constant to the logit of "yes" at every step."""

    name = "yes-bias"

    bias: float = 1.0
    """Below 0, it leans away from the word."""
    word: str = "yes"
    token_ids: Sequence[int] = ()
    """The tokens to favour. `load` fills in those that spell `word`."""

    def __post_init__(self) -> None:
        self.require("bias", -100, 100)
        if not isinstance(self.word, str) or not self.word.strip():
            raise OptionError(f"word={self.word!r} is not a word, such as 'yes'.")
        ids = whole_numbers(self, "token_ids", "a list of token ids")
        object.__setattr__(self, "token_ids", tuple(sorted(set(ids))))

    @property
    def accepts_drafts(self) -> bool:
        return type(self) is YesBias

    def with_tokenizer(self, tokenizer: Any) -> Self:
        if self.token_ids:
            return self
        word = self.word.strip()
        cases = (word, word.lower(), word.capitalize(), word.upper())
        spelt = [
            tokenizer.encode(space + case, add_special_tokens=False)
            for case in cases
            for space in ("", " ")
        ]
        ids = [ids[0] for ids in spelt if len(ids) == 1 and ids[0] != tokenizer.unk_token_id]
        if not ids:
            raise OptionError(f"No single token spells word={word!r}. Pass `token_ids`.")
        return replace(self, token_ids=ids)

    def check(self, depth: int, generation_config: Any) -> None:
        if not self.token_ids:
            raise OptionError(
                f"yes-bias needs the tokens that spell {self.word!r}, and `wrap` has no tokenizer. "
                "Pass `token_ids=[...]`, or the method `YesBias().with_tokenizer(tokenizer)`."
            )

    def score(self, step: Step) -> Tensor:
        if self.token_ids[-1] >= (size := step.logits.shape[-1]):
            raise OptionError(
                f"token_ids holds {self.token_ids[-1]}, past the model's {size} tokens. "
                "Take them from its own tokenizer."
            )
        logits = step.logits.clone()
        # One at a time: a list of indices would be copied from the host, which no GPU can record.
        for token in self.token_ids:
            logits[:, token].add_(self.bias)
        return logits
