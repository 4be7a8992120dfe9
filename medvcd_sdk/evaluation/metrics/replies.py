"""What a reply says: yes, no, or which options. A blank or hedged reply says nothing."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase

_WHOLE_REPLIES = {
    phrase: verdict
    for verdict, phrases in {
        "yes": "y|true|correct|present|positive|是|是的|有|包含",
        "no": "n|false|incorrect|absent|negative|none|nope|not really|否|不是|没有|不包含",
    }.items()
    for phrase in phrases.split("|")
}
_DIGITS = {"1": "yes", "0": "no"}
_LEAD_IN = re.compile(r"(?i)^[^\w<>+]*(?:(?:assistant|(?:final )?answer|response) ?:[^\w<>+]*)*")
_REFUSAL = (
    r"(?:can ?not|can't|could not|unable to|not possible to|impossible to|hard to|difficult to)"
    r"(?: \w+){0,2} (?:determin|tell|say|answer|assess|confirm|know|sure|certain|provide|exclud"
    r"|rule|infer|specif)\w*"
    r"|not (?:\w+ )?(?:sure|certain|confirmed)|(?:do not|don't) know|depends"
    r"|(?:not|\w+n't) (?:\w+ )?(?:specif|mention|provid|state)\w*"
    r"|unsure|unclear|uncertain|unknown|inconclusive|equivocal|indeterminate|sorry"
    r"|no (?:\w+ )?(?:information|idea|way|mention|comment|answer|image|one can)|not enough"
)
_DOUBT = r"maybe|perhaps|possibly|probably|likely|unlikely"
_HEDGE = re.compile(rf"\b(?:{_REFUSAL}|{_DOUBT}|possible|may|might|could|whether|if|either)\b")
_RETRACTION = re.compile(
    r"\s*(?:/|or\b|and\b)\s*(?:yes|no)\b"
    r"|\W*(?:(?:but|though|although|however|or|i|i'm|am|it|it's|this|that|is)\b\W*){0,4}"
    rf"(?:(?:{_REFUSAL})\b|(?:{_DOUBT})(?: not| no| yes)?\s*(?:[.!]|$))"
)
_OPENING = re.compile(r"(?:[a-z][.:)] )?(?:(yes)\b|(no)\b(?! *\w|-\w))")
_STATED = re.compile(
    r"(?:\banswer (?:is|would be|should be)|\? )\W{0,8}(yes|no)\b(?! ?\w|\W{1,3}(?:yes|no)\W*$)"
)
_NEGATION = re.compile(r"\b(?:no|not|\w+n't|cannot|without|absent|absence|negative|free|ruled)\b")
_NOTHING_SEEN = re.compile(
    r"^(?:there (?:is|are) )?no \w|^not (?:seen|visible|present|evident|shown)\b"
    r"|\b(?:does not|doesn't) (?:show|reveal|contain)\b"
)
_ASKS_IF_NORMAL = re.compile(r"\b(?:normal|healthy|clear|unremarkable|intact|free|absent)\b")
_ARTICLES = frozenset(("a", "an", "the"))
_FILLER = _ARTICLES | frozenset(
    re.findall(
        r"\w+",
        "is are was were does do did can has have be there any this that these in on of image "
        "picture patient s show shows shown seen visible present evidence sign signs",
    )
)
_LABEL = re.compile(r"(?:^|[,;] ?|\b(?:and|or) )\(?([A-Z])(?=[.:),;]|$| (?:and|or|-) )")
_STATED_LABEL = re.compile(r"(?i:\b(?:answer is|option|choice))\W+([A-Z])\b(?! [a-z])")


def words(text: str) -> list[str]:
    """Lower-case words and numbers, without punctuation."""
    return re.findall(r"\d+(?:\.\d+)+|[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def content_words(text: str) -> list[str]:
    """`words` without articles, unless they are all there is."""
    found = words(text)
    return [word for word in found if word not in _ARTICLES] or found


def final_answer(reply: str) -> str:
    """The reply without a reasoning model's thoughts, even unfinished ones."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def is_hedged(text: str) -> bool:
    return bool(_HEDGE.search(_tidy(text).lower()))


def parse_yes_no(reply: str, question: str = "") -> str | None:
    """Returns "yes", "no" or None. With the question, a statement that restates it counts."""
    text = _tidy(reply).lower()
    if whole := _WHOLE_REPLIES.get(" ".join(words(text))) or _DIGITS.get(reply.strip()):
        return whole
    if opening := _OPENING.match(text):
        verdict, rest = opening[1] or opening[2], text[opening.end() :]
        both = words(rest) in (["yes"], ["no"]) and words(rest) != [verdict]
        return None if both or rest.startswith("?") or _RETRACTION.match(rest) else verdict
    if len(stated := set(_STATED.findall(text))) == 1:
        return str(stated.pop())
    # A prompt can have a history before its question, and an instruction after it.
    return _read_statement(text, question.lower().partition("?")[0].rpartition(". ")[2])


def parse_options(reply: str, options: Sequence[str]) -> str:
    """The letters of the options that a reply names, in order; empty if it names none."""
    text = _tidy(reply)
    letters = ascii_uppercase[: len(options)]
    spelled = {letter: _phrase(option) for letter, option in zip(letters, options, strict=False)}
    if len(bare := text.strip(" .:()[]").upper()) == 1 and bare in letters:
        return bare
    if reply.strip() in options:  # Before punctuation is dropped: "T2*" is not "T2".
        return letters[options.index(reply.strip())]
    if _LABEL.match(text) and (text_says := _spelling(_phrase(text[2:]), spelled)):
        return text[0] if text[0] in text_says else ""
    if same := _spelling(_phrase(text), spelled):
        return same
    labels = _LABEL.findall(text) if _LABEL.match(text) else _STATED_LABEL.findall(text)
    if named := "".join(sorted(set(labels).intersection(letters))):
        return named
    return _mentioned(text.lower(), spelled)


def _tidy(reply: str) -> str:
    text = unicodedata.normalize("NFKC", final_answer(reply)).replace("’", "'")
    text = re.sub(r"[*_`]|</?(?:answer|s)>", "", text)
    # A line break ends a sentence: "No\nThe lungs..." is not "No the lungs...".
    text = ". ".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
    return _LEAD_IN.sub("", text)


def _read_statement(text: str, question: str) -> str | None:
    sentence = re.split(r"(?<=[.!?]) ", text, maxsplit=1)[0]
    echoes = sentence.endswith("?") or words(sentence) == words(question)
    if echoes or _HEDGE.search(sentence) or {"yes", "no"} <= set(words(sentence)):
        return None
    asked = set(words(question)) - _FILLER
    if asked and not _NEGATION.search(question):
        for clause in re.split(r"[,;]| but ", sentence):
            said = set(words(_NEGATION.sub("", clause))) - _FILLER
            # Any further word could turn the meaning: "the effusion has resolved".
            if said == asked:
                return "no" if _NEGATION.search(clause) else "yes"
    if re.match(r"no (?:it|there|the|this|they)\b", sentence):
        return "no"
    # "No abnormality is seen" is no answer of "no" to "Is the lung normal?".
    return "no" if _NOTHING_SEEN.search(sentence) and not _ASKS_IF_NORMAL.search(question) else None


def _phrase(text: str) -> str:
    signs = {"<": " under ", ">": " over ", "+": " plus "}
    return f" {' '.join(content_words(text.translate(str.maketrans(signs))))} "


def _spelling(phrase: str, spelled: dict[str, str]) -> str:
    return "".join(key for key, option in spelled.items() if phrase.strip() and option == phrase)


def _mentioned(text: str, spelled: dict[str, str]) -> str:
    """Options quoted in a sentence, or the one option that a short reply is part of."""
    phrase, rest, found = _phrase(text), _phrase(text), []
    # Longest first, so that "left lung" does not also count as "lung".
    for letter, option in sorted(spelled.items(), key=lambda pair: -len(pair[1])):
        if option.strip() and option in rest:
            found.append(letter)
            rest = rest.replace(option, " | ")
    if found:
        doubted = _HEDGE.search(rest) or _NEGATION.search(rest) or "n't" in text
        return "" if doubted else "".join(sorted(found))
    within = [letter for letter, option in spelled.items() if phrase.strip() and phrase in option]
    return within[0] if len(within) == 1 else ""
