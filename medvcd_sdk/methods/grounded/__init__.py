"""Med-VCD with a check of each claim. docs/grounding.md explains it."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from typing import Any, Self

from medvcd_sdk.errors import OptionError
from medvcd_sdk.methods.grounded.questions import Phrasing
from medvcd_sdk.methods.grounded.reviewer import ClaimReviewer
from medvcd_sdk.methods.medvcd import MedVCD
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.method import Branch, Method, Need, Prompt
from medvcd_sdk.plugin.review import Examination, Reviewer


@dataclass(frozen=True, kw_only=True)
class Grounded(MedVCD):
    """VATS and SAC, a contrast with no image, and a check of each claim before it is shown."""

    name = "medvcd-grounded"
    contrast_row = Method.contrast_row

    alpha: float = 1.0
    """Strength of the contrast with the prompt without its image. 0 turns it off."""
    veto_below: float = 0.5
    """An asserted thing with less support is taken back. 0 only scores the claims."""
    budget: float = 1.0
    """The most tokens to write twice, as a share of `max_new_tokens`. Past it, claims stay."""
    check_every: int = 1
    """Steps between checks. With more, one pass of questions serves more of a batch's rows."""
    phrasing: InitVar[Phrasing | None] = None
    """The model's template. It is no setting, so runs do not record it."""

    def __post_init__(self, phrasing: Phrasing | None) -> None:
        super().__post_init__()
        self.require("veto_below", 0, 1)
        self.require("budget", 0, 2)
        self.require("check_every", 1, 16, whole=True)
        for setting in ("mask_ratio", "stop_layer"):
            if getattr(self, setting) != getattr(MedVCD, setting):
                raise OptionError(f"{self.name} hides the whole image, so it has no `{setting}`.")
        vars(self)["phrasing"] = phrasing

    @property
    def needs(self) -> frozenset[Need]:
        contrast = {Need.BRANCH, Need.IMAGE_IN_PROMPT} if self.alpha else set()
        return super().needs - {Need.CONTRAST_ROW} | contrast | {Need.REVIEW}

    def parts(self) -> Sequence[str]:
        return [*super().parts(), "claim check"]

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
        phrasing = vars(self)["phrasing"]
        return ClaimReviewer(examination, phrasing, self.veto_below, self.budget, self.check_every)
