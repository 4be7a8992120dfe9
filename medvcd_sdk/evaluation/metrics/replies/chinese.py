"""Yes and no in Chinese, which answers by repeating the question's verb, with or without "not"."""

import re
from collections.abc import Sequence

_VERBS = "是|对|有|包含|包括|存在|可以|能|会"
_OPENING = re.compile(rf"(?:(否|不|无|(?:不|没)(?:{_VERBS}))|{_VERBS})的?(?:[,.!。; ]|$)")
_AFTER_LEAD_IN = re.compile("^[^,]{1,12},(?:是的|(不是的?))(?:[,。!]|$)")
_NOT = re.compile("没有|[不没无未]")
_ASKING = re.compile(r"是否|(.)[不没]\1")
# Words that a question and its answer need not share, such as "this picture".
_FILLER = re.compile(rf"[这该][张个幅]?|图[片像]?|患者|病人|[中里的了吗见]|{_VERBS}|[\W_]")


def opening(sentence: str) -> str | None:
    """The verdict of a sentence that opens with a bare 是, 不是, 没有 or the like."""
    if found := _OPENING.match(sentence) or _AFTER_LEAD_IN.search(sentence):
        return "no" if found[1] else "yes"
    return None


def read(said: Sequence[str], question: str) -> str | None:
    """The verdict of a first clause that repeats the question, or the word that ends it."""
    clause = re.split("[,;]", said[0], maxsplit=1)[0]
    if clause.isascii() or re.search(r"[?吗]|是否", clause):
        return None
    asked = _FILLER.sub("", _ASKING.sub("", re.split("[?？]", question.lower())[0]))
    claim, negations = _NOT.subn("", clause)
    claim = _FILLER.sub("", claim)
    if (claim.isascii() and claim != asked) or not claim or negations > 1 or _NOT.search(asked):
        return None
    return ("no" if negations else "yes") if asked.endswith(claim) else None
