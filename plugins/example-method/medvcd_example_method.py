"""An example method for medvcd-sdk."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from medvcd_sdk import Method, hookimpl
from medvcd_sdk.plugin.method import Branch, Need, Prompt, Step


@dataclass(frozen=True, kw_only=True)
class FlatContrast(Method):
    """Contrasts the image with a flat one of the same brightness."""

    name = "flat-contrast"

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self.require("alpha", 0, above=True)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.BRANCH, Need.PIXELS})

    @property
    def cutoff(self) -> float:
        return 0.1

    def branch(self, prompt: Prompt) -> Branch:
        return Branch(distort=lambda pixels: pixels.mean().expand_as(pixels))

    def score(self, step: Step) -> Tensor:
        assert step.contrast is not None
        return step.logits + self.alpha * (step.logits - step.contrast)


@hookimpl
def medvcd_register_methods(register: Callable[[type[Method]], None]) -> None:
    register(FlatContrast)
