"""The metrics that serve any dataset, registered as any plugin's are."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.metrics import clinical, closed, findings, medheval
from medvcd_sdk.evaluation.metrics.judge import hallucination_scores
from medvcd_sdk.evaluation.metrics.metric import ClosedMetric, Figure, Metric, OpenMetric
from medvcd_sdk.evaluation.metrics.pairs import MissingMetricError, Pair, Parts
from medvcd_sdk.evaluation.metrics.statistics import Statistic
from medvcd_sdk.plugin.hookspecs import hookimpl

_Figures = Mapping[str, Figure]
_ACCURACIES = {f"acc_{key.lower()}": f"Acc-{key}" for key in "AMSR"} | {"accuracy": "Accuracy"}
_TEXT, _CLINICAL = "Open answers and reports", "Clinical metrics"


class Closed(ClosedMetric):
    """Accuracy and, for yes/no questions, precision, F1, AUROC and the yes-rate."""

    name = "closed"
    title = "Closed metrics"
    automatic = True
    figures: ClassVar[_Figures] = {name: Figure(label) for name, label in _ACCURACIES.items()} | {
        "precision": Figure("Precision"),
        "f1": Figure("F1"),
        "auroc": Figure("AUROC"),
        "auroc_hard": Figure("AUROC (hard)"),
        "yes_rate": Figure("Yes-rate", better=None),
        "sensitivity": Figure("Sensitivity"),
        "specificity": Figure("Specificity"),
        "coverage": Figure("Coverage", better=None),
        "answered_accuracy": Figure("Accuracy if answered"),
    }

    def statistics(self, marks: Sequence[closed.Mark]) -> dict[str, Statistic]:
        """Every figure that these items allow."""
        return closed.closed_statistics(marks)


class MedHEvalRules(ClosedMetric):
    """Accuracy by MedHEval's own reading of replies, faults included."""

    name = "medheval"
    title = "By MedHEval's rules"
    figures: ClassVar[_Figures] = {
        f"medheval_{name}": Figure(f"MedHEval {label}") for name, label in _ACCURACIES.items()
    }

    def statistics(self, marks: Sequence[closed.Mark]) -> dict[str, Statistic]:
        """Accuracy overall and in each category."""
        correct = [
            # Its rules know no either-or question.
            each.correct if each.record.kind == "open" else medheval.is_correct(each.record)
            for each in marks
        ]
        return {f"medheval_{name}": it for name, it in closed.accuracies(marks, correct).items()}


class _Comparing(OpenMetric):
    """Compares a reply with a reference text. A pair that repeats is measured once."""

    title = _TEXT

    def is_for(self, record: Record) -> bool:
        return super().is_for(record) and record.benchmark != "coco"  # Its reference is no text.

    def measure(self, records: Sequence[Record]) -> Parts:
        pairs = [Pair(record.question, record.reply, record.gold) for record in records]
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}
        found = self._compare(list(places))
        return {name: [parts[places[pair]] for pair in pairs] for name, parts in found.items()}

    @abstractmethod
    def _compare(self, pairs: Sequence[Pair]) -> Parts: ...


class Overlap(_Comparing):
    """Exact match, token F1, BLEU and ROUGE."""

    name = "overlap"
    automatic = True
    figures: ClassVar[_Figures] = {
        "exact_match": Figure("Exact match"),
        "token_f1": Figure("Token F1"),
        "token_recall": Figure("Token recall"),
        "bleu": Figure("BLEU-4"),
        "bleu_mean": Figure("BLEU 1-4"),
        "rouge_1": Figure("ROUGE-1"),
        "rouge_2": Figure("ROUGE-2"),
        "rouge_l": Figure("ROUGE-L"),
    }

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        from medvcd_sdk.evaluation.metrics import text  # NLTK is slow to import.

        return text.overlap(self.track(pairs, "BLEU and ROUGE"))


class Meteor(_Comparing):
    """METEOR, which needs WordNet."""

    name = "meteor"
    automatic = True
    figures: ClassVar[_Figures] = {"meteor": Figure("METEOR")}

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        from medvcd_sdk.evaluation.metrics import text

        return text.meteor(self.track(pairs, "METEOR"))


class BertScore(_Comparing):
    """BERTScore's F1."""

    name = "bertscore"
    figures: ClassVar[_Figures] = {"bertscore": Figure("BERTScore")}

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        from medvcd_sdk.evaluation.metrics import text

        return text.bertscore(pairs, self.settings.bertscore_model, self.settings.bertscore_layer)


class CheXbert(_Comparing):
    """The cosine between CheXbert's embeddings of a report and its reference."""

    name = "chexbert"
    title = _CLINICAL
    figures: ClassVar[_Figures] = {"chexbert": Figure("CheXbert")}

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        return clinical.chexbert_similarity(pairs)


class RadGraph(_Comparing):
    """The mean of RadGraph's entity F1 and relation F1."""

    name = "radgraph"
    title = _CLINICAL
    figures: ClassVar[_Figures] = {"radgraph": Figure("RadGraph")}

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        return clinical.radeval_metric(pairs, self.name)


class RaTEScore(RadGraph):
    """RaTEScore, the similarity of two reports' medical entities."""

    name = "ratescore"
    figures: ClassVar[_Figures] = {"ratescore": Figure("RaTEScore")}


class Findings(_Comparing):
    """CHAIR and Recall of a report's findings, by CheXbert or from label files."""

    name = "chair"
    title = _CLINICAL
    figures: ClassVar[_Figures] = {
        "recall": Figure("Recall"),
        "chair": Figure("CHAIR", better="lower"),
        "medheval_recall": Figure("MedHEval Recall"),
        "medheval_chair": Figure("MedHEval CHAIR", better="lower"),
    }

    def is_requested(self) -> bool:
        """By name, or by giving label files."""
        return super().is_requested() or bool(self.settings.labels)

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        texts, files = findings.texts_of(pairs), self.settings.labels
        labels = findings.read_labels(files, texts) if files else clinical.chexbert_labels(texts)
        return findings.finding_metrics(pairs, labels)


class Judged(_Comparing):
    """The hallucination score S_h, from a judge model."""

    name = "s_h"
    title = _CLINICAL
    figures: ClassVar[_Figures] = {
        "s_h": Figure("S_h", better="lower", percent=False),
        "s_h_unread": Figure("Unread verdicts", better=None),
    }

    def is_requested(self) -> bool:
        """By name, or by giving a judge."""
        return super().is_requested() or bool(self.settings.judge)

    def _compare(self, pairs: Sequence[Pair]) -> Parts:
        if not self.settings.judge:
            raise MissingMetricError("It needs a judge: --judge MODEL.")
        return hallucination_scores(self.track(pairs, "Judging"), self.settings.judge)


@hookimpl
def medvcd_register_metrics(register: Callable[[type[Metric]], None]) -> None:
    """Registers the metrics of this module."""
    texts = (Overlap, Meteor, BertScore, CheXbert, RadGraph, RaTEScore, Findings, Judged)
    for metric in (Closed, *texts, MedHEvalRules):
        register(metric)
