"""Med-VCD with a check of each claim. docs/claims.md explains it."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any, Literal, Self

from torch import Tensor

from medvcd_sdk.checking.questions import Phrasing
from medvcd_sdk.checking.reviewer import ClaimReviewer, Rules
from medvcd_sdk.checking.support import CALIBRATED_KINDS
from medvcd_sdk.claims import Synonyms
from medvcd_sdk.errors import OptionError
from medvcd_sdk.methods.medvcd import MedVCD
from medvcd_sdk.ops.contrast import contrast
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.method import Branch, Need, Prompt, Step
from medvcd_sdk.plugin.review import Examination, Reviewer


@dataclass(frozen=True, kw_only=True)
class Grounded(MedVCD):
    """Med-VCD with a score for each claim. Where that is calibrated, doubtful ones are withheld."""

    name = "medvcd-grounded"

    calibrated_for: Literal["auto", "objects", "everything"] = "auto"
    """The claims for which `veto_below` holds. "auto" is objects, for a SmolVLM from `load` on an
    everyday photograph. Elsewhere it is none, and the text is that of `medvcd`."""
    alpha: float = 1.0
    """Where it is calibrated, the strength of a contrast with the prompt without its image. That
    drops true findings, so elsewhere the contrast is `medvcd`'s. 0 turns either off."""
    veto_below: float = 0.5
    """An asserted thing with less support is taken back. 0 only scores the claims."""
    budget: float = 1.0
    """The most tokens to write twice, as a share of `max_new_tokens`. Past it, claims stay."""
    check_every: int = 1
    """Steps between checks. With more, one pass of questions serves more of a batch's rows."""
    phrasing: InitVar[Phrasing | None] = None
    """The model's template. It is no setting, so runs do not record it."""
    synonyms: InitVar[Synonyms | None] = None

    def __post_init__(self, phrasing: Phrasing | None, synonyms: Synonyms | None) -> None:
        super().__post_init__()
        check_calibrated_for(self.calibrated_for)
        self.require("veto_below", 0, 1)
        self.require("budget", 0, 2)
        self.require("check_every", 1, 16, whole=True)
        vars(self).update(phrasing=phrasing, synonyms=synonyms)

    @property
    def needs(self) -> frozenset[Need]:
        needs = super().needs | {Need.REVIEW}
        if self.alpha and self.calibrated_for != "auto":
            return needs - {Need.CONTRAST_ROW} | {Need.BRANCH, Need.IMAGE_IN_PROMPT}
        return needs

    def score(self, step: Step) -> Tensor:
        if step.contrast is None:
            return step.logits
        strength = min(self.alpha, MedVCD.alpha) if self.calibrated_for == "auto" else self.alpha
        return contrast(step.logits, step.contrast, strength)

    def parts(self) -> Sequence[str]:
        return [*super().parts(), "claim check"]

    def without_check(self) -> MedVCD:
        """The Med-VCD whose text this writes where it withholds nothing."""
        settings = {each.name: getattr(self, each.name) for each in fields(MedVCD)}
        return replace(MedVCD(**settings), alpha=min(self.alpha, MedVCD.alpha))

    def with_prompter(self, prompter: Prompter) -> Self:
        return replace(self, phrasing=Phrasing.of_prompter(prompter))

    def with_processor(self, processor: Any) -> Self:
        """This method for `wrap`, with the chat template of a transformers processor."""
        return replace(self, phrasing=Phrasing.of_processor(processor))

    def with_template(self, tokenizer: Any, template: str) -> Self:
        """This method for `wrap`. `template` is all of a prompt that follows its last visual token,
        such as "\\n{question} ASSISTANT:"."""
        if "{question}" not in template:
            raise OptionError("`template` must hold {question}.")
        return replace(self, phrasing=Phrasing.of_template(tokenizer, template))

    def check(self, depth: int, generation_config: Any) -> None:
        if vars(self)["phrasing"] is None:
            raise OptionError(
                f"{self.name} asks the model about its claims, and needs its prompt template. Use "
                "`load`, or wrap with `medvcd_sdk.Grounded().with_processor(processor)`."
            )

    def branch(self, prompt: Prompt) -> Branch:
        return Branch(without_image=True)

    def reviewer(self, examination: Examination) -> Reviewer:
        rules = Rules(
            CALIBRATED_KINDS[self.calibrated_for],
            self.veto_below,
            self.budget,
            self.check_every,
            vars(self)["synonyms"],
        )
        return ClaimReviewer(examination, vars(self)["phrasing"], rules)


def check_calibrated_for(value: object) -> None:
    """Refuse a value that `calibrated_for` does not take."""
    if not isinstance(value, str) or value not in CALIBRATED_KINDS:
        raise OptionError(f"calibrated_for={value!r} is none of {', '.join(CALIBRATED_KINDS)}.")
