"""From conversations to answers, for a model that generates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from transformers import StopStringCriteria

from medvcd_sdk.asking.answer import Answer, Question, StopReason
from medvcd_sdk.asking.choosing import ChoiceQuestion, weigh_choices
from medvcd_sdk.asking.generating import MAX_NEW_TOKENS, Generator
from medvcd_sdk.asking.text import Conversation
from medvcd_sdk.asking.trace import Trace
from medvcd_sdk.claims import Claim
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.hf.loop import end_tokens
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.thoughts import SWITCH, reply_start


@dataclass(frozen=True)
class Replier(Generator):
    """Answers a batch of questions under one method, in free text or by choosing."""

    def answer(
        self, questions: Sequence[Question], settings: dict[str, Any], constrain: bool, rows: int
    ) -> list[Answer]:
        """The answer to each question. No pass has more than `rows` prompts."""
        method = self.wrapped.method
        posed = list(map(self.text.pose, questions))
        closed = [index for index, each in enumerate(posed) if each.replies]
        if method.search() and closed:
            if constrain:
                raise UnsupportedError(
                    f"{method.name} searches for a reply and gives choices no probability. "
                    "Ask without `choices`."
                )
            closed = []
        turns = self.text.conversations(questions, self.check_room)
        answers, first, direct = {}, {}, self
        if closed:
            direct = replace(self, text=self.text.with_template_options({SWITCH: False}))
        if free := [index for index in range(len(turns)) if not constrain or index not in closed]:
            spared = [row for row, index in enumerate(free) if posed[index].replies]
            replies, trace = self.write([turns[index] for index in free], settings, spared)
            answers = dict(zip(free, replies, strict=True))
            if closed and direct.text is self.text:
                first = dict(zip(free, trace.first, strict=True))
        choosing = [
            ChoiceQuestion(direct, turns[index], posed[index], first.get(index)) for index in closed
        ]
        # Settings have no say in a choice, but `generate` must see them to refuse a misspelt one.
        weigh_choices(direct, choosing, {} if free else settings, rows)
        for index, weighed in zip(closed, choosing, strict=True):
            names, (shares, fit) = list(questions[index].choices or ()), weighed.result()
            picked: int | None = shares.index(max(shares))
            if constrain:
                answer = Answer(names[picked or 0], self._applied(turns[index]), "choice")
            else:
                answer = answers[index]
                picked = posed[index].picked(answer.text[reply_start(answer.text) :])
            answers[index] = replace(
                answer,
                choices=dict(zip(names, shares, strict=True)),
                fit=fit,
                confidence=answer.confidence if picked is None else shares[picked] * fit,
            )
        return [answers[index] for index in range(len(turns))]

    def write(
        self,
        conversations: Sequence[Conversation],
        settings: dict[str, Any],
        spared: Sequence[int] = (),
    ) -> tuple[list[Answer], Trace]:
        """A free reply to each conversation, and the record of the search that found them.

        The `spared` ones answer a choice, and so make no claim for a method to check.
        """
        criteria = list(settings.get("stopping_criteria") or [])
        if stops := self.stop_strings(settings):
            with self.text.lock:
                criteria.append(StopStringCriteria(self.text.prompter.tokenizer, stops))
        trace = Trace(len(conversations), self.wrapped.method, spared)
        arguments = trace.arguments(settings | {"stopping_criteria": criteria})
        rows = self.generate(conversations, arguments)[:, trace.start :].tolist()
        return [
            self._read(rows[row], trace, row, settings, self._applied(turns))
            for row, turns in enumerate(conversations)
        ], trace

    def stop_strings(self, settings: dict[str, Any]) -> list[str]:
        """The template's and the caller's; `stop_strings=None` turns both off."""
        if (extra := settings.get("stop_strings", [])) is None:
            return []
        extra = extra if isinstance(extra, list | tuple) else [extra]
        if not all(isinstance(stop, str) and stop for stop in extra):
            raise OptionError("`stop_strings` must be strings that are not empty.")
        return [*self.text.prompter.stop_strings, *extra]

    def _applied(self, turns: Conversation) -> str:
        return self.wrapped.method.name if any(turn.images for turn in turns) else "plain"

    def _read(
        self, ids: list[int], trace: Trace, row: int, settings: dict[str, Any], method: str
    ) -> Answer:
        ends = end_tokens(settings.get("eos_token_id", self.wrapped.generation_config.eos_token_id))
        full = len(ids) == settings.get("max_new_tokens", MAX_NEW_TOKENS)
        reason: StopReason = "length" if full else "stopped"
        if stopped := trace.stop(row, ids):
            ids = ids[: stopped[0]]
            reason = "stop_string" if isinstance(stopped[1], StopStringCriteria) else "stopped"
        if ended := [index for index, token in enumerate(ids) if token in ends]:
            ids, reason = ids[: ended[0]], "end"
        text, pieces = self.text.answer(ids), self.text.pieces(ids)
        for stop in self.stop_strings(settings):
            if stop in text:
                text, reason = text[: text.index(stop)], "stop_string"
        while reason == "stop_string" and pieces and len("".join(pieces[:-1])) >= len(text):
            pieces.pop()
        ids = ids[: len(pieces)]
        evidence = zip(*trace.evidence(row, ids), strict=True)
        logs, dependence, likeliest = evidence if ids else ((), (None,), ())
        # A row that stops early has missed the words too, so it does not measure the image's part.
        steering = self.wrapped.method
        early = (
            Need.CONTRAST_ROW in steering.needs and steering.contrast_row().stop_layer is not None
        )
        measured = steering.measures_image and not early and None not in dependence
        measured = measured and method != "plain"
        thought = reply_start(text)
        ends_at = accumulate(map(len, pieces))
        replied = [
            log for log, end in zip(logs, ends_at, strict=True) if end > thought or not thought
        ]
        claims, vetoed = trace.reviewer.findings(row) if trace.reviewer else ((), ())
        return Answer(
            text.strip(),
            method,
            reason,
            token_ids=ids,
            tokens=pieces,
            probabilities=[math.exp(log) for log in logs],
            image_dependence=list(dependence) if measured else None,
            confidence=math.exp(sum(replied) / len(replied)) if replied else 0.0,
            claims=_within(claims, text),
            vetoed=_within(vetoed, text),
            prompt_tokens=trace.prompt_tokens[row],
            alternatives=[
                [(self.text.piece(ids, place, token), chance) for token, chance in each]
                for place, each in enumerate(likeliest)
                if each
            ],
        )


def _within(claims: Sequence[Claim], text: str) -> tuple[Claim, ...]:
    """The claims, with their spans in `text` once it is stripped, less any past a stop string."""
    indent, length = len(text) - len(text.lstrip()), len(text.strip())

    def moved(claim: Claim) -> Claim:
        start, end, anchor = (
            min(max(at - indent, 0), length) for at in (*claim.span, claim.anchor)
        )
        words = claim.text if claim.span[0] == claim.span[1] else text.strip()[start:end]
        return replace(claim, text=words, span=(start, end), anchor=anchor)

    return tuple(each for each in map(moved, claims) if each.text)
