"""How metrics and their values are written for people."""

from medvcd_sdk.evaluation.metrics.statistics import Estimate

_ACCURACIES = {
    "acc_a": "Acc-A",
    "acc_m": "Acc-M",
    "acc_s": "Acc-S",
    "acc_r": "Acc-R",
    "accuracy": "Accuracy",
}
CLOSED = _ACCURACIES | {
    "f1": "F1",
    "auroc": "AUROC",
    "auroc_hard": "AUROC (hard)",
    "yes_rate": "Yes-rate",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "coverage": "Coverage",
    "answered_accuracy": "Accuracy if answered",
}
TEXT = {
    "exact_match": "Exact match",
    "token_f1": "Token F1",
    "token_recall": "Token recall",
    "bertscore": "BERTScore",
    "bleu": "BLEU-4",
    "bleu_mean": "BLEU 1-4",
    "meteor": "METEOR",
    "rouge_1": "ROUGE-1",
    "rouge_2": "ROUGE-2",
    "rouge_l": "ROUGE-L",
}
CLINICAL = {
    "chexbert": "CheXbert",
    "radgraph": "RadGraph",
    "ratescore": "RaTEScore",
    "recall": "Recall",
    "chair": "CHAIR",
    "s_h": "S_h",
    "s_h_unread": "Unread verdicts",
}
MEDHEVAL = {
    f"medheval_{name}": f"MedHEval {label}"
    for name, label in (_ACCURACIES | {"recall": "Recall", "chair": "CHAIR"}).items()
}
LABELS = CLOSED | TEXT | CLINICAL | MEDHEVAL
NO_VALUE = "n/a"


def number(metric: str, value: float | None, sign: str = "") -> str:
    """Per cent, but S_h on its own scale."""
    if value is None:
        return NO_VALUE
    return f"{value:{sign}z.2f}" if metric == "s_h" else f"{100 * value:{sign}z.1f}"


def with_interval(metric: str, estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return NO_VALUE
    value, low, high = (
        number(metric, each, sign) for each in (estimate.value, estimate.low, estimate.high)
    )
    return value if estimate.low is None else f"{value} [{low}, {high}]"
