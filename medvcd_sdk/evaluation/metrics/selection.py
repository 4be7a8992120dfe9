"""Which metrics to compute beyond the default ones, and running them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.metrics import clinical, findings
from medvcd_sdk.evaluation.metrics.judge import Judge, hallucination_scores
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, Pair, Part, Parts, Track

EXTRAS = ("bertscore", "chexbert", "radgraph", "ratescore", "chair", "medheval")


@dataclass(frozen=True)
class Metrics:
    """The default needs no weights and no network. `labels` turns on CHAIR, and `judge` S_h."""

    extras: Sequence[str] = ()
    labels: Sequence[str | Path] = ()
    judge: Judge | None = None
    bertscore_model: str = "FacebookAI/roberta-large"
    bertscore_layer: int | None = None

    def __post_init__(self) -> None:
        for name in self.extras:
            if name not in EXTRAS:
                raise OptionError(
                    f"{name!r} is not an extra metric. Choose from {', '.join(EXTRAS)}. Accuracy, "
                    "BLEU, ROUGE and METEOR are always on, 'chair' brings Recall, and --judge S_h."
                )

    def measure(
        self, pairs: Sequence[Pair], track: Track
    ) -> tuple[dict[str, dict[Pair, Part]], dict[str, str]]:
        """Each metric's part for each pair, and the reason for each metric that is missing."""
        asked = [name for name in self.extras if name != "medheval"]
        asked += ["chair"] * bool(self.labels) + ["s_h"] * bool(self.judge)
        if not pairs:
            return {}, dict.fromkeys(asked, "It scores open answers or reports. There are none.")
        parts, missing = {}, {}
        steps = self._steps(pairs, track)
        for name in dict.fromkeys(["overlap", "meteor", *asked]):
            try:
                for metric, found in steps[name]().items():
                    parts[metric] = dict(zip(pairs, found, strict=True))
            except MissingMetricError as error:
                missing[name] = str(error)
        return parts, missing

    def _steps(self, pairs: Sequence[Pair], track: Track) -> dict[str, Callable[[], Parts]]:
        from medvcd_sdk.evaluation.metrics import text  # NLTK is slow to import.

        steps: dict[str, Callable[[], Parts]] = {
            "overlap": lambda: text.overlap(track(pairs, "BLEU and ROUGE")),
            "meteor": lambda: text.meteor(track(pairs, "METEOR")),
            "chair": partial(self._findings, pairs),
            "bertscore": partial(text.bertscore, pairs, self.bertscore_model, self.bertscore_layer),
            "chexbert": partial(clinical.chexbert_similarity, pairs),
            "radgraph": partial(clinical.radeval_metric, pairs, "radgraph"),
            "ratescore": partial(clinical.radeval_metric, pairs, "ratescore"),
        }
        if judge := self.judge:
            steps["s_h"] = lambda: hallucination_scores(track(pairs, "Judging"), judge)
        return steps

    def _findings(self, pairs: Sequence[Pair]) -> Parts:
        texts = findings.texts_of(pairs)
        if self.labels:
            return findings.finding_metrics(pairs, findings.read_labels(self.labels, texts))
        return findings.finding_metrics(pairs, clinical.chexbert_labels(texts))
