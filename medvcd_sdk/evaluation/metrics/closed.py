"""Yes/no and multiple-choice questions: marking each reply, and the metrics over the marks."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from medvcd_sdk.evaluation.items import Kind, Record
from medvcd_sdk.evaluation.metrics import replies
from medvcd_sdk.evaluation.metrics.statistics import Floats, Statistic, auroc, average, ratio

CATEGORIES = {"anatomy": "acc_a", "measurement": "acc_m", "symptom": "acc_s", "technique": "acc_r"}


@dataclass(frozen=True)
class Mark:
    """A closed question's reply and reference, each as "yes", "no" or option letters.

    `gold` is None for an odd reference, one that is none of these. The reply is then right only
    if it has the reference's words. `answer` is None for an unparsed reply.
    """

    record: Record
    gold: str | None
    answer: str | None
    correct: bool

    @property
    def is_yes_no(self) -> bool:
        """Whether the reference is a yes or a no."""
        return self.gold in ("yes", "no")

    @property
    def yes_probability(self) -> float | None:
        """The share of yes in the probability of yes and no; None without scores."""
        choices = self.record.choices or {}
        total = choices.get("yes", 0) + choices.get("no", 0)
        return choices.get("yes", 0) / total if total else None

    @property
    def confidence(self) -> float | None:
        """The stated confidence or, without one, the probability of the answer that was given."""
        if self.record.confidence is not None:
            return self.record.confidence
        return (self.record.choices or {}).get(self.answer or "")


def mark(record: Record) -> Mark:
    """Reads a closed question's reply and reference by the same rules, and compares them."""
    reply = "" if record.error else record.reply
    asked = record.kind, record.question, record.options
    gold, answer = _read(record.gold, *asked), _read(reply, *asked)
    if gold is None:
        said = replies.content_words(replies.final_answer(reply))
        correct = bool(said) and said == replies.content_words(record.gold)
        if answer is None and (correct or (said and not replies.is_hedged(reply))):
            answer = " ".join(said)
        return Mark(record, None, answer, correct)
    if record.kind == "yes_no" or answer is None:
        return Mark(record, gold, answer, answer == gold)
    # Some references name several options. Naming several otherwise is a hedge.
    correct = set(answer) <= set(gold)
    return Mark(record, gold, answer if correct or len(answer) == 1 else None, correct)


def closed_statistics(marks: Sequence[Mark]) -> dict[str, Statistic]:
    """Every closed metric that these items allow. An unparsed reply is wrong, and is not a yes."""
    correct = np.array([each.correct for each in marks], bool)
    found = accuracies(marks, correct)
    if any(each.record.abstained for each in marks):
        answered = np.array([not each.record.abstained for each in marks])
        found["coverage"] = ratio(answered, np.ones(len(marks)))
        found["answered_accuracy"] = ratio(correct & answered, answered)
    if not any(each.is_yes_no for each in marks):
        return found
    yes = np.array([each.gold == "yes" for each in marks])
    no = np.array([each.gold == "no" for each in marks])
    said_yes = np.array([each.answer == "yes" for each in marks]) & (yes | no)
    sensitivity, specificity = ratio(correct & yes, yes), ratio(correct & no, no)
    found |= {
        "precision": ratio(correct & yes, said_yes),
        "f1": ratio(2 * (correct & yes), yes.astype(int) + said_yes),
        "auroc_hard": average(sensitivity, specificity),
        "yes_rate": ratio(said_yes, yes | no),
        "sensitivity": sensitivity,
        "specificity": specificity,
    }
    scores = [each.yes_probability for each in marks]
    if any(score is not None for score in scores):
        found["auroc"] = auroc([0.5 if score is None else score for score in scores], yes, no)
    return found


def accuracies(marks: Sequence[Mark], correct: ArrayLike) -> dict[str, Statistic]:
    """Accuracy over all the items, and in each of MedHEval's categories that they have."""
    found = {"accuracy": ratio(correct, np.ones(len(marks)))}
    for category, name in CATEGORIES.items():
        within = np.array([each.record.category == category for each in marks], bool)
        if within.any():
            found[name] = ratio(within & np.asarray(correct), within)
    return found


def all_right(
    marks: Sequence[Mark], groups: Sequence[Hashable], correct: Sequence[bool] | None = None
) -> tuple[Floats, Floats]:
    """The two sides of a `ratio`: the groups whose every answer is right, and all the groups.

    `groups` has a key for each mark, or None to leave it out. Each seed has its own groups.
    A group is counted at its first item.
    """
    right, counted = np.zeros(len(marks)), np.zeros(len(marks))
    firsts: dict[Hashable, int] = {}
    for at, (each, group) in enumerate(zip(marks, groups, strict=True)):
        if group is not None:
            first = firsts.setdefault((each.record.seed, group), at)
            if first == at:
                right[at] = counted[at] = 1
            right[first] *= each.correct if correct is None else correct[at]
    return right, counted


def majority_accuracy(marks: Sequence[Mark]) -> float:
    """The accuracy of always giving the commonest of yes and no, and the commonest letter."""
    verdicts = Counter(each.gold for each in marks if each.is_yes_no)
    letters = Counter(letter for each in marks if not each.is_yes_no for letter in each.gold or "")
    return (max(verdicts.values(), default=0) + max(letters.values(), default=0)) / len(marks)


@lru_cache(maxsize=1 << 16)  # Each method has the same references, and mostly the same replies.
def _read(text: str, kind: Kind, question: str, options: tuple[str, ...]) -> str | None:
    if kind == "yes_no":
        return replies.parse_yes_no(text, question)
    return (replies.parse_options(text, options, question) or None) if options else None
