"""MedHEval's rules for closed questions, faults included, to compare with published numbers."""

from difflib import SequenceMatcher
from string import ascii_uppercase

from medvcd_sdk.evaluation.items import Record


def is_correct(record: Record) -> bool:
    """Whether MedHEval's scorer would read the reply and the reference as the same answer."""
    if record.error:
        return False
    if record.kind == "yes_no":
        return _says_no(record.reply) == _says_no(record.gold)
    labelled = [
        f"{key}. {text}" for key, text in zip(ascii_uppercase, record.options, strict=False)
    ]
    return _nearest(record.reply, labelled) == _nearest(record.gold, labelled)


def _says_no(text: str) -> bool:
    """Everything else is a yes, "NO" and a blank included."""
    return not {"No", "no", "not"}.isdisjoint(text.partition(".")[0].replace(",", "").split(" "))


def _nearest(text: str, options: list[str]) -> int | None:
    ratios = [SequenceMatcher(None, option, text).ratio() for option in options]
    return ratios.index(max(ratios)) if any(ratios) else None
