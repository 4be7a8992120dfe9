"""OPERA (Huang et al., arXiv 2311.17911)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.methods.opera.loop import Settings, search
from medvcd_sdk.plugin.method import Attention, Method, Mix, Need


@dataclass(frozen=True, kw_only=True)
class OPERA(Method):
    """Beam search that penalises leaning on one earlier token, and rolls back if that persists.

    This follows the authors' code: φ is scaled by 1e-7, the first ten tokens are rewarded for
    attending to the image instead, and none of them is rolled back. Column products are kept as
    logarithms, where that code's overflow.
    """

    name = "opera"
    generation_defaults: ClassVar[Mapping[str, Any]] = {"num_beams": 5, "do_sample": False}

    scale: float = 50.0
    """σ: multiplies each attention weight in a column's product."""
    penalty_weight: float = 1.0
    candidates: int = 5
    """The tokens that each beam tries, and the rollbacks that a position allows."""
    threshold: int = 15
    """r: roll back once every beam has leant on the same token for more than this many steps."""

    def __post_init__(self) -> None:
        self.require("scale", 0, above=True)
        self.require("penalty_weight", 0, 1000)
        self.require("candidates", 1, 64, whole=True)
        self.require("threshold", 1, whole=True)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({Need.ATTENTION, Need.IMAGE_IN_PROMPT, Need.REWIND})

    def check(self, depth: int, generation_config: Any) -> None:
        refused = {
            "is a beam search; pass num_beams=2 or more": generation_config.num_beams < 2,
            "does not sample; pass do_sample=False": generation_config.do_sample,
            "cannot give output_hidden_states": generation_config.output_hidden_states,
        }
        for why, asked in refused.items():
            if asked:
                raise UnsupportedError(f"{self.name} {why}.")

    def steers_layer(self, layer: int) -> bool:
        return layer >= self.decoder_depth - 1  # It reads the last layer's attention alone.

    def attend(self, attention: Attention) -> Mix:
        assert attention.visual is not None
        attention.memory.update(weights=attention.weights, visual=attention.visual)
        return Mix(attention.weights)

    def search(self) -> Callable[..., Any]:
        settings = Settings(self.scale, self.penalty_weight, self.candidates, self.threshold)
        return partial(search, settings)
