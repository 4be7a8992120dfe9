"""What a check needs of a loaded model. `VLM` has it all."""

from typing import Any, Protocol, Self

from medvcd_sdk.asking.replies import Replier
from medvcd_sdk.asking.text import Text
from medvcd_sdk.claims import Synonyms
from medvcd_sdk.plugin.loader import Prompter
from medvcd_sdk.plugin.registry import MethodSpec


class AskableModel(Protocol):
    """A model with its prompt template."""

    prompter: Prompter
    text: Text
    synonyms: Synonyms | None

    @property
    def model(self) -> Any:
        """The bare model."""

    def replier(self, method: MethodSpec | None = None) -> Replier:
        """What answers questions under `method`."""

    def with_template_options(self, /, **options: Any) -> Self:
        """This model under options of its chat template."""

    def forget_images(self) -> None:
        """Forget every encoded image."""

    def slices_that_fit(self, size: tuple[int, int], sharing: int = 1) -> int:
        """How many slices of this (width, height) a study shows."""
