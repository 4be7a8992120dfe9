"""Which metrics to compute beyond the default ones, and their settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.metrics.judge import Judge
from medvcd_sdk.evaluation.metrics.metric import Metric
from medvcd_sdk.evaluation.metrics.pairs import Track
from medvcd_sdk.evaluation.plugins import plugins


@dataclass(frozen=True)
class Metrics:
    """The metrics to compute. The default needs no weights and no network.

    `extras` names further ones. `labels` turns on the CHAIR of findings, `vocabulary` the CHAIR
    of objects, and `judge` S_h.
    """

    extras: Sequence[str] = ()
    labels: Sequence[str | Path] = ()
    judge: Judge | None = None
    bertscore_model: str = "FacebookAI/roberta-large"
    bertscore_layer: int | None = None
    vocabulary: str | Path | None = None

    def __post_init__(self) -> None:
        for name in self.extras:
            if name not in (known := plugins().metrics):
                extras = (key for key, cls in known.items() if not (cls.automatic or cls.benchmark))
                raise OptionError(
                    f"{name!r} is not an extra metric. Choose from {', '.join(extras)}. Accuracy, "
                    "BLEU, ROUGE, METEOR and a benchmark's own metrics are always on."
                )

    def chosen(self, track: Track) -> list[Metric]:
        """The metrics that are automatic, belong to a benchmark, or were asked for."""
        every = (cls(self, track) for cls in plugins().metrics.values())
        return [each for each in every if each.automatic or each.benchmark or each.is_requested()]
