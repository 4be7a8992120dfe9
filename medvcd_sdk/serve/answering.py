"""A worker's batch: which requests may share a call of `ask_batch`, and how one fails alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from medvcd_sdk.images import read_image
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.serve.faults import refusal_for
from medvcd_sdk.serve.methods import named_method
from medvcd_sdk.serve.request import ChatRequest, ImagePart, Refusal, TextPart
from medvcd_sdk.vlm.answer import Answer, Question
from medvcd_sdk.vlm.batching import batches
from medvcd_sdk.vlm.generating import MAX_NEW_TOKENS
from medvcd_sdk.vlm.model import VLM
from medvcd_sdk.vlm.studies import Unread, unread

_LEFT = Refusal(408, "The client left.")
_ASK_BATCH_SIZE = 8  # As in `ask`, which weighs the wordings of one question's choices together.


@dataclass(frozen=True, repr=False)
class Job:
    """A request, with the way back to its client."""

    request: ChatRequest
    send: Callable[[str | Answer | Refusal], None]
    """Takes any pieces of text, and then one Answer or Refusal."""
    has_left: Callable[[], bool]


class _Row:
    """A job, as a question and the settings to ask it with."""

    def __init__(self, vlm: VLM, job: Job) -> None:
        self.job, self.sent, request = job, "", job.request
        self.method = named_method(request.method) if request.method else None
        messages = [
            {"role": m.role.replace("developer", "system"), "content": list(map(_part, m.content))}
            for m in request.messages
        ]
        self.question = Question.from_messages(
            messages, choices=request.choices, allow_blank=request.allow_blank
        )
        self.settings = request.settings()
        method, tuned = self.method or vlm.wrapped.method, vlm.tuned(self.method)
        config = vlm.wrapped.generation_config
        search = {**method.generation_defaults, **tuned.generate, **self.settings}
        self.settings.pop("max_new_tokens", None)
        self.limit: int = search.get("max_new_tokens", MAX_NEW_TOKENS)
        beams = search.get("num_beams", config.num_beams or 1)
        stepwise = beams == 1 and not (method.search() or request.choices)
        self.streams = request.stream and stepwise and not search.get("threshold", tuned.threshold)
        # Only a search that looks neither back nor ahead writes the same start whatever its limit.
        any_limit = stepwise and not (Need.REVIEW in method.needs or config.forced_eos_token_id)
        self.company: Hashable = (
            repr(self.method),
            repr(self.settings),
            bool(request.choices),
            None if any_limit else self.limit,
        )
        """Rows that agree in this may be asked together."""
        if request.seed is not None:  # Other rows would draw from its generator.
            self.company = self

    def show(self, piece: str) -> None:
        if self.job.request.stream and piece:
            self.sent += piece
            self.job.send(piece)

    def finish(self, answer: Answer) -> None:
        if not answer.text.startswith(self.sent):
            self.job.send(Refusal(503, "The answer was interrupted. Ask again."))
            return
        self.show(answer.text[len(self.sent) :])
        cut = answer.stop_reason == "stopped"
        self.job.send(replace(answer, stop_reason="length") if cut else answer)


def _part(part: TextPart | ImagePart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    given = part.image_url
    shown = unread(given.file, window=given.window, frame=given.frame)
    if not isinstance(shown, Unread):
        shown = read_image(given.file, frame=given.frame, window=given.window)
    return {"type": "image", "image": shown}


def answer_all(vlm: VLM, jobs: Sequence[Job]) -> None:
    """Send each job its answer, or why it has none. Nothing that a request causes is raised."""
    groups: dict[Hashable, list[_Row]] = defaultdict(list)
    for job in jobs:
        row = _LEFT if job.has_left() else _attempt(partial(_Row, vlm, job))
        if isinstance(row, Refusal):
            job.send(row)
        else:
            groups[row.company].append(row)
    for rows in groups.values():
        # Split as `ask_batch` would, so that no answer waits for those of another batch.
        for batch in batches([row.question for row in rows], len(rows)):
            _answer(vlm, [rows[index] for index in batch])


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return refusal_for(error)


def _answer(vlm: VLM, given: Sequence[_Row]) -> None:
    rows = []
    for row in given:
        if row.job.has_left():
            row.job.send(_LEFT)
        else:
            rows.append(row)
    answers = _attempt(partial(_ask, vlm, rows)) if rows else []
    if not isinstance(answers, Refusal):
        for row, answer in zip(rows, answers, strict=True):
            row.finish(answer)
    elif len(rows) == 1:
        rows[0].job.send(answers)
    else:
        for row in rows:
            _answer(vlm, [row])


def _ask(vlm: VLM, rows: Sequence[_Row]) -> list[Answer]:
    longest, written = max(row.limit for row in rows), [""] * len(rows)

    def on_text(index: int, piece: str) -> None:
        written[index] += piece
        # A row that is asked a second time has shown some of its text already.
        if (row := rows[index]).streams and written[index].startswith(row.sent):
            row.show(written[index][len(row.sent) :])

    def should_stop(index: int, count: int) -> bool:
        row = rows[index]
        return bool(row.job.has_left()) or longest > row.limit <= count

    return vlm.ask_batch(
        [row.question for row in rows],
        method=rows[0].method,
        max_new_tokens=longest,
        top_logprobs=max(row.job.request.top_logprobs for row in rows),
        batch_size=max(len(rows), _ASK_BATCH_SIZE),
        on_error="raise",
        on_text=on_text if any(row.streams for row in rows) else None,
        should_stop=should_stop,
        **rows[0].settings,
    )
