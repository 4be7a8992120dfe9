"""How a question is put to a model, in `ask`, `run` and `tune` alike. It imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, NamedTuple

Kind = Literal["yes_no", "choice", "open", "report"]
Choices = Sequence[str] | Mapping[str, str]
"""The allowed answers, or a name for each with its wording."""
Messages = Sequence[Mapping[str, Any]]
"""A conversation in transformers' chat format."""
Template = str | Messages
"""A prompt with {question} and any {options}, or a conversation that ends in one."""
Prompts = Mapping[Any, Any]
"""A template for each kind of question and, under "system", any system prompt for them all."""

TEMPLATES: dict[Kind, str] = {
    "yes_no": "{question} Answer yes or no.",
    "choice": "{question}\n{options}Answer with the letter of one option.",
    "open": "{question}",
    "report": "{question}",
}
LEAD_IN = "Answer: "
"""Many models are trained to write this before their choice."""

_IN_WORDS = "{question}\nOptions: {options}.\nAnswer with one of the options."
_NO_FIT = "None of the above"
_LIST_REACH = 20_000  # A question's own list of options is sought this near to its end.
_SLOT = re.compile(r"\{(question|options)\}")
_NAMES_LETTERS = re.compile(r"\b[A-Z] (and|or|nor|&) [A-Z]\b")


class ChoicePrompt(NamedTuple):
    """One prompt, and for each choice in turn the replies to it that pick that choice."""

    prompt: str
    replies: Sequence[Sequence[str]]


@dataclass(frozen=True, repr=False)
class WordedQuestion:
    """A question in the words that a model reads."""

    prompt: str
    """What a free reply answers."""
    replies: Sequence[Sequence[str]] = ()
    """For each choice, the replies to `prompt` that pick it."""
    by_letter: Sequence[ChoicePrompt] = ()
    """The choices as lettered options, in each rotation. One more, the last, may mean none fits."""
    by_word: ChoicePrompt | None = None
    """The choices, to be answered in their own words."""

    def picked(self, reply: str) -> int | None:
        """Which choice a free reply opens with, if any. "Left lung" is not also "left"."""
        lengths = {}
        for index, replies in enumerate(self.replies):
            for words in map(re.escape, replies):
                # A letter must stand alone, as it does not in "A mass".
                body = rf"{words}(?=[.:)*\n]|$)" if len(words) == 1 else rf"(?i:{words})(?!\w)"
                if found := re.match(rf"\W*(?:{LEAD_IN}\W*)?{body}", reply):
                    lengths[index] = found.end()
        return max(lengths, key=lengths.__getitem__, default=None)


def wordings(choices: Choices | None) -> list[str]:
    """The words of each choice."""
    given = choices.values() if isinstance(choices, Mapping) else () if choices is None else choices
    return [each.strip() for each in given]


def kind_of(choices: Choices | None) -> Kind:
    """The kind of question that has these choices, which names its template."""
    if choices is None:
        return "open"
    return "yes_no" if sorted(map(str.casefold, wordings(choices))) == ["no", "yes"] else "choice"


def template_of(prompts: Prompts, kind: Kind) -> Template:
    """The template for this kind, under the shared system prompt unless it has one of its own."""
    template: Template = prompts[kind]
    messages = [{"role": "user", "content": template}] if isinstance(template, str) else template
    if not prompts.get("system") or messages[0]["role"] != "user":
        return template
    return [{"role": "system", "content": prompts["system"]}, *messages]


def pose(
    question: str, choices: Choices | None = None, template: str | None = None
) -> WordedQuestion:
    """Word `question` by `template`, or by the default for its kind.

    A model favours some letters and, given no way out, picks one however little it fits. So the
    options are also put in every rotation, beside one that says that none fits.
    """
    template = TEMPLATES[kind_of(choices)] if template is None else template
    words = wordings(choices)
    # The caller may have written the instruction already.
    if instruction := _SLOT.split(template)[-1].strip():
        bare = question.rstrip()
        if len(bare) > len(instruction) and bare.lower().endswith(instruction.lower()):
            question = bare[: -len(instruction)].rstrip()
    spelt = [[each] for each in words]
    if not words or "{options}" not in template:
        prompt = _fill(template, question, "")
        return WordedQuestion(prompt, spelt, by_word=ChoicePrompt(prompt, spelt) if words else None)
    if len(words) > len(LETTERS):
        ballot = _in_words(question, words)
        return WordedQuestion(ballot.prompt, spelt, by_word=ballot)

    stem, listed = _without_list(question, words)
    words = listed or words
    prompt, replies = _lettered(template, question, words)
    prompt = _fill(template, question, "") if listed else prompt
    by_word = _in_words(stem, words)
    if len(words) == len(LETTERS) or any(each in {*LETTERS} for each in words):
        return WordedQuestion(
            prompt, replies, by_word=by_word
        )  # Letters would run out, or mean two things.
    offered = words + [_NO_FIT] * (_NO_FIT.lower() not in (w.lower().rstrip(".") for w in words))
    if any(map(_NAMES_LETTERS.search, words)):  # "Both A and B" holds in one order alone.
        return WordedQuestion(prompt, replies, [_lettered(template, stem, offered)])
    rotations = [_lettered(template, stem, offered, first) for first in range(len(offered))]
    # A template of the caller's may hold what the model must be told, and this one would not.
    return WordedQuestion(
        prompt, replies, rotations, by_word if template == TEMPLATES["choice"] else None
    )


def _fill(template: str, question: str, options: str) -> str:
    # One pass, so that braces in a question stay text.
    return _SLOT.sub(lambda slot: question if slot[1] == "question" else options, template)


def _in_words(question: str, words: list[str]) -> ChoicePrompt:
    return ChoicePrompt(_fill(_IN_WORDS, question, ", ".join(words)), [[each] for each in words])


def _lettered(template: str, question: str, words: list[str], first: int = 0) -> ChoicePrompt:
    order = words[first:] + words[:first]
    lines = "".join(f"{letter}. {each}\n" for letter, each in zip(LETTERS, order, strict=False))
    replies = [[LETTERS[(index - first) % len(words)], each] for index, each in enumerate(words)]
    return ChoicePrompt(_fill(template, question, lines), replies)


def _without_list(question: str, words: list[str]) -> tuple[str, list[str]]:
    """If the question lists the choices, as in "Which? (A) CT (B) MRI": the rest, and the list."""
    only_letters = words == list(LETTERS[: len(words)])
    labels = [rf"\(?{letter}[.:),]" for letter in LETTERS[: len(words)]]
    pattern = r"(?<![^\s:?])"
    for label, each, following in zip(labels, words, [*labels[1:], None], strict=True):
        option = r".{1,500}?" if only_letters else f"(?i:{re.escape(each)})"
        end = rf"[\s,;|]{{1,20}}(?={following})" if following else r"\)?[.?]?(?=\s|$)"
        if only_letters and not following:
            end = r"(?=\n|$)"
        # Atomic, so that a question full of labels cannot make the search backtrack.
        pattern += rf"(?>{label}\s*+({option})[.?]?{end})"
    found = re.compile(pattern).search(question, max(0, len(question) - _LIST_REACH))
    if found is None:
        return question, []
    stem = question[: found.start()].rstrip() + question[found.end() :]
    return stem, [each.strip() or words[at] for at, each in enumerate(found.groups())]
