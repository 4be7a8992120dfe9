"""Reads a reply to a yes/no question."""

import re
from collections.abc import Sequence

from medvcd_sdk.evaluation.metrics.replies import chinese, statements
from medvcd_sdk.evaluation.metrics.replies.prose import REFUSAL, sentences, stated_answer

_ONE_WORD = {
    phrase: verdict
    for verdict, phrases in {
        "yes": "yes|y|1|true|correct|present|positive|yeah|yep|indeed",
        "no": "no|n|0|false|incorrect|absent|negative|none|nope|not really",
    }.items()
    for phrase in phrases.split("|")
}
_OFFER = re.compile(
    r"\b(?:yes\W{1,4}(?:(?:or|and)\W{1,3})?no|no\W{1,4}(?:(?:or|and)\W{1,3})?yes)\b"
)
# "No" is a verdict in "No, it is small" and "No it is not", and none in "No effusion".
_VERDICT = (
    r"(?P<word>yes\b|no\b(?! ?\w|-\w)|no(?= (?:it|there|the|this|they|because|since|as)\b))"
    r"(?![\"']?\?)"
)
_OPENING = re.compile(rf"(?:\(?[a-z][.:)] ?|an? (?:\w+ )?)?[\"'(]?{_VERDICT}")
_INSIDE = re.compile(
    rf"(?:^|, |\b(?:so|then|say|actually|probably|likely|is:?) )[\"'(]?(?:[a-z]\) )?{_VERDICT}"
)
_AFTER_TOPIC = re.compile(rf"[:?] (?:- )?{_VERDICT}")
_RETRACTION = re.compile(
    r"\W*(?:(?:but|though|although|however|or|i|i'm|am|it|it's|this|that|is"
    r"|the|image|does|there)\b\W*){0,4}"
    rf"(?:{REFUSAL.pattern}|(?:maybe|perhaps|possibly)(?: not| no| yes)?\s*(?:[.!]|$))"
)


def parse_yes_no(reply: str, question: str = "") -> str | None:
    """Returns "yes", "no", or None if the reply does not clearly say either.

    With the question, a sentence that affirms or denies what was asked counts too.
    """
    if bare := _ONE_WORD.get(reply.strip(" .\n").lower()):
        return bare
    said = [each.lower() for each in sentences(reply)]
    if not said:
        return None
    verdict = stated_answer(said, lambda answer: _opening(answer) or _undecided(answer))
    if verdict is None:
        verdict = _verdict_words(said, question)
    if verdict is None:
        verdict = chinese.read(said, question) or statements.read(said, question)
    return verdict or None


def _opening(sentence: str) -> str | None:
    """The yes or no that opens a sentence; "" if the sentence takes it back."""
    if whole := _ONE_WORD.get(sentence.strip(".!()\"' ")) or chinese.opening(sentence):
        return whole
    return _unless_retracted(found) if (found := _OPENING.match(sentence)) else None


def _undecided(answer: str) -> str | None:
    return "" if _OFFER.match(answer) else None


def _unless_retracted(found: re.Match[str]) -> str:
    sentence, end = found.string, found.end()
    offer = _OFFER.match(sentence, found.start("word"))
    # "Yes, no effusion is seen" offers no second verdict.
    both = offer and not re.match(r" \w", sentence[offer.end() : offer.end() + 2])
    return "" if both or _RETRACTION.match(sentence, end) else found["word"]


def _verdict_words(said: Sequence[str], question: str) -> str | None:
    """The yes or no that stands by itself in the reply; "" if they disagree."""
    found = set()
    for previous, sentence in zip(["", *said], said, strict=False):
        if previous.endswith("?"):
            sentence = f"{previous} {sentence}"
        # Further on, a lone "Negative." or "是" is about whatever came before it.
        verdict = None if previous else _opening(sentence)
        if verdict is None and ("yes" in sentence or "no" in sentence):
            sentence = _OFFER.sub("", sentence)
            if inside := _INSIDE.search(sentence):
                verdict = _unless_retracted(inside)
            # In "Pneumothorax: no. Effusion: yes", each verdict has its own topic.
            elif (listed := _AFTER_TOPIC.search(sentence)) and statements.is_about(
                sentence[: listed.start()], question
            ):
                verdict = _unless_retracted(listed)
        if verdict is not None:
            found.add(verdict)
    if len(said) > 1 and len(said[0]) < 5 and _RETRACTION.match(said[1]):
        return ""
    return None if not found else found.pop() if len(found) == 1 else ""
