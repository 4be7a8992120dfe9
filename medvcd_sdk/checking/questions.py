"""The side questions by which a claim is checked, as tokens in a model's own prompt template."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from medvcd_sdk import thoughts
from medvcd_sdk.checking.support import SupportSignals
from medvcd_sdk.claims import Claim, Stance
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.hf.templates import template_options
from medvcd_sdk.plugin.loader import Prompter, Turn
from medvcd_sdk.plugin.review import Examination, SideQuestion

SHOWS = "Does this image show any{}?"
LIST = "List the objects in this image."
DESCRIBE = "Describe this image in detail."
_LIST_OPENS = " The objects are:"
_ANYTHING = "objects"
_PROMPTS = (SHOWS.format(""), SHOWS.format(f" {_ANYTHING}"), LIST, DESCRIBE)
_CARD = Image.new("RGB", (224, 224), "grey")

Tokens = tuple[int, ...]


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens the two start with alike."""
    return sum(takewhile(bool, map(eq, one, other)))


class Probe(NamedTuple):
    """A prompt about the image of a row, and the reply whose log-probability is wanted."""

    row: int
    prompt: str
    reply: Tokens
    opening: Tokens = ()
    """What the model is made to say before `reply`."""


Ask = Callable[[Sequence[Probe]], Sequence[float]]
"""From probes to the log-probability of each one's reply."""


class Phrasing:
    """A model's tokenizer and prompt template, as far as the side questions need them.

    `prompts` are `_PROMPTS` in that template: whole inputs, or the tokens that follow the image.
    A reply comes straight after each, with no thought. `answers_think` says that the answers'
    own prompts end inside one.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompts: Sequence[Mapping[str, Any] | list[int]],
        answers_think: bool = False,
    ) -> None:
        # A fast tokenizer keeps its settings as state, which another thread might change.
        self._tokenizer = deepcopy(tokenizer)
        self._anchor = len(self._encode("a"))
        self._prompts = [
            each if isinstance(each, list) else {k: each[k] for k in each if "pixel" not in k}
            for each in prompts
        ]
        first = self._prompts[0]
        ids = first if isinstance(first, list) else first["input_ids"][0].tolist()
        end = self._tokenizer.decode(ids[-8:])
        if thoughts.left_open(end):
            raise UnsupportedError(
                "Claims cannot be checked: this model's prompt ends inside a thought, and its "
                "prompter cannot close it. Give that a `with_template_options`."
            )
        self._spaced = not (end[-1:].isspace() or thoughts.ends_a_thought(end))
        self._thoughts = thoughts.ThoughtTokens(self._tokenizer)
        self._open_thought = thoughts.THINK.opener * answers_think
        yes, no = (
            {spelt[0] for case in (word, word.title()) if (spelt := self.opening(f" {case}"))}
            for word in ("yes", "no")
        )
        self.yes, self.no = sorted(yes - no), sorted(no - yes)
        """The tokens with which those replies start."""

    def __repr__(self) -> str:
        return "Phrasing()"  # Compiled steps are known by their method's repr, and never read this.

    @classmethod
    def of_prompter(cls, prompter: Prompter) -> "Phrasing":
        """Made once for each prompter."""
        if prompter not in _KNOWN:
            direct = prompter.without_thought()
            prompts = direct.encode_each([[Turn([_CARD], each)] for each in _PROMPTS])
            _KNOWN[prompter] = cls(prompter.tokenizer, prompts, bool(prompter.open_thought))
        return _KNOWN[prompter]

    @classmethod
    def of_processor(cls, processor: Any) -> "Phrasing":
        """From a transformers processor's chat template."""
        prompts, off = [], dict.fromkeys(template_options(processor) & {thoughts.SWITCH}, False)
        for prompt in _PROMPTS:
            content = [{"type": "image"}, {"type": "text", "text": prompt}]
            chat = [{"role": "user", "content": content}]
            text = processor.apply_chat_template(chat, add_generation_prompt=True, **off)
            text += thoughts.closing(text)
            prompts.append(processor(text=[text], images=[[_CARD]], return_tensors="pt"))
        return cls(processor.tokenizer, prompts)

    @classmethod
    def of_template(cls, tokenizer: Any, template: str) -> "Phrasing":
        """From the text that follows the last visual token, with {question} in it."""
        template += thoughts.closing(template)
        texts = [template.replace("{question}", prompt) for prompt in _PROMPTS]
        return cls(tokenizer, [tokenizer.encode(text, add_special_tokens=False) for text in texts])

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def word(self, words: str) -> Tokens:
        """The tokens of `words` after a space, in the middle of a text."""
        return self._encode(f"a {words}")[self._anchor :]

    def opening(self, text: str) -> Tokens:
        """The tokens of `text` as a reply's start: after a space, unless the prompt ends in one."""
        return self.word(text.lstrip()) if self._spaced else self._encode(text.lstrip())

    def decode(self, tokens: Sequence[int]) -> str:
        """An answer's text, with any thought marked, and without half a character at the end."""
        return self._open_thought + self._thoughts.decode(self._tokenizer, tokens).rstrip("\ufffd")

    def on_prefix(self, examination: Examination) -> Callable[[Probe], SideQuestion]:
        """What turns a probe into a question that follows the image's cached prefix."""
        tails = []
        for prompt in self._prompts:
            if not isinstance(prompt, list):
                visual = examination.visual_tokens(prompt)[0].tolist()
                end = max((at + 1 for at, shown in enumerate(visual) if shown), default=0)
                prompt = prompt["input_ids"][0, end:].tolist()
            tails.append(tuple(prompt))
        if len(set(tails)) < len(tails):
            raise UnsupportedError(
                "medvcd-grounded asks its questions after the image, and this model's template "
                "puts the question first. Use medvcd, and check the answer with `verify`."
            )
        known, gap = dict(zip(_PROMPTS, tails, strict=True)), shared_length(*tails[:2])
        before, after = SHOWS.split("{}")

        def question(probe: Probe) -> SideQuestion:
            if (tokens := known.get(probe.prompt)) is None:
                thing = probe.prompt.removeprefix(before).removesuffix(after).strip()
                tokens = tails[0][:gap] + self.word(thing) + tails[0][gap:]
            return SideQuestion(probe.row, tokens + probe.opening, probe.reply)

        return question


_KNOWN: WeakKeyDictionary[Prompter, Phrasing] = WeakKeyDictionary()


def inquire(
    phrasing: Phrasing, ask: Ask, cases: Mapping[int, tuple[SupportSignals, Sequence[Claim]]]
) -> None:
    """Add to each row's signals what it lacks on these claims, from one call of `ask`.

    A thing is words with spaces between them, so it can hold none of a template's markers.
    """
    if not (phrasing.yes and phrasing.no):
        raise UnsupportedError("Claims cannot be checked: this tokenizer starts yes and no alike.")
    opening, probes, asked = phrasing.opening(_LIST_OPENS), [], []
    for row, (signals, claims) in cases.items():
        things = [claim.thing for claim in claims if claim.stance is not Stance.UNCHECKED]
        things += [_ANYTHING] * bool(things)
        for thing in dict.fromkeys(things):
            if thing not in signals.margins:
                asked.append((signals, thing))
                shows = SHOWS.format(f" {thing}")
                probes += [Probe(row, shows, (token,)) for token in (*phrasing.yes, *phrasing.no)]
                probes.append(Probe(row, LIST, phrasing.word(thing), opening))
    if not probes:
        return
    answers = np.reshape(ask(probes), (len(asked), -1))
    for (signals, thing), found in zip(asked, answers, strict=True):
        yes, no = map(np.logaddexp.reduce, np.split(found[:-1], [len(phrasing.yes)]))
        signals.margins[thing], signals.listed[thing] = float(yes - no), float(found[-1])
        signals.yes_bias = signals.margins.get(_ANYTHING)
