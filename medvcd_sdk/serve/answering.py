"""A worker's batch: which requests may share a call of the model, and how one fails alone."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.batching import batches, failing_alone
from medvcd_sdk.asking.generating import MAX_NEW_TOKENS, PLAIN_SAMPLING
from medvcd_sdk.asking.pictures import slices_apart
from medvcd_sdk.asking.studies import PendingStudy, Studies, sources_of, unread
from medvcd_sdk.checking.verifier import Verifier
from medvcd_sdk.claims import Verification
from medvcd_sdk.images import read_image
from medvcd_sdk.plugin.method import Need
from medvcd_sdk.serve.faults import refusal_for
from medvcd_sdk.serve.files import HEAVY, work_of
from medvcd_sdk.serve.methods import named_method
from medvcd_sdk.serve.request import (
    Body,
    ChatRequest,
    ImageFile,
    ImagePart,
    Message,
    Refusal,
    TextPart,
    VerifyRequest,
)
from medvcd_sdk.vlm.model import VLM

Served = VLM | Verifier
_LEFT = Refusal(408, "The client left.")
_ASK_BATCH_SIZE = 8  # As in `ask`, which weighs the wordings of one question's choices together.
_NO_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_WITHOUT_WORDS = "Describe this image."


@dataclass(frozen=True, repr=False)
class Job:
    """A request, with the way back to its client."""

    request: Body
    send: Callable[[str | Answer | Verification | Refusal], None]
    """Takes any pieces of text, and then one result or Refusal."""
    has_left: Callable[[], bool]


class ReadRequest(ABC):
    """A job whose files are read."""

    batch_key: Hashable
    """Rows that agree in this may be asked together."""

    def __init__(self, job: Job, served: Served, ask: Callable[[], Question]) -> None:
        if job.request.work == math.inf:  # Its limits have yet to be checked.
            work_of(job.request.files())
        self.job, self.question = job, Studies(served.slices_that_fit).read_in(ask())
        self.pixels = sum(math.prod(each.size) for each in slices_apart(sources_of(self.question)))

    @staticmethod
    @abstractmethod
    def ask(rows: Sequence[Any]) -> Sequence[Any]:
        """The result for each of these rows, which have one `batch_key`."""

    def finish(self, result: Any) -> None:
        """Send it to the client."""
        self.job.send(result)


class ReadVerifyRequest(ReadRequest):
    """A report to check against its image."""

    def __init__(self, served: Served, job: Job, request: VerifyRequest) -> None:
        super().__init__(job, served, lambda: Question(_image(request.image), request.text))
        self.verifier = served if isinstance(served, Verifier) else served.verifier
        self.allow_blank = request.allow_blank
        self.batch_key = self if self.pixels >= HEAVY else (ReadVerifyRequest, self.allow_blank)

    @staticmethod
    def ask(rows: "Sequence[ReadVerifyRequest]") -> list[Verification]:
        return rows[0].verifier.verify_batch(
            [(row.question.image, row.question.text) for row in rows],
            allow_blank=rows[0].allow_blank,
            batch_size=len(rows),
            on_error="raise",
        )


class ReadChatRequest(ReadRequest):
    """A question, with the model and the settings to ask it with."""

    def __init__(self, vlm: VLM, job: Job, request: ChatRequest) -> None:
        self.request, self.sent = request, ""
        self.method = named_method(request.method) if request.method else None
        self.vlm = vlm.with_template_options(**request.chat_template_kwargs)
        fields: dict[str, Any] = {"choices": request.choices, "allow_blank": request.allow_blank}
        super().__init__(
            job, vlm, lambda: Question.from_messages(_messages(request.messages), **fields)
        )
        self.settings = request.settings()
        method, tuned = self.method or vlm.wrapped.method, vlm.tuned(self.method)
        config = vlm.wrapped.generation_config
        search = {**method.generation_defaults, **tuned.generate, **self.settings}
        # A client cannot see the checkpoint's preferences, so none of them applies.
        plain: dict[str, Any] = _NO_PENALTIES | (PLAIN_SAMPLING if search.get("do_sample") else {})
        self.settings |= {name: plain[name] for name in plain if name not in search}
        self.settings.pop("max_new_tokens", None)
        self.limit: int = search.get("max_new_tokens", MAX_NEW_TOKENS)
        beams = search.get("num_beams", config.num_beams or 1)
        stepwise = beams == 1 and not (method.search() or request.choices)
        self.streams = request.stream and stepwise and not search.get("threshold", tuned.threshold)
        # Only a search that looks neither back nor ahead writes the same start whatever its limit.
        any_limit = stepwise and not (Need.REVIEW in method.needs or config.forced_eos_token_id)
        self.batch_key = (
            self.vlm.prompter,
            repr(self.method),
            repr(self.settings),
            bool(request.choices),
            None if any_limit else self.limit,
        )
        # Other rows would draw from a seeded one's generator, or wait for a heavy one's images.
        if request.seed is not None or self.pixels >= HEAVY:
            self.batch_key = self

    @staticmethod
    def ask(rows: "Sequence[ReadChatRequest]") -> list[Answer]:
        longest, written = max(row.limit for row in rows), [""] * len(rows)

        def on_text(index: int, piece: str) -> None:
            written[index] += piece
            # A row that is asked a second time has shown some of its text already.
            if (row := rows[index]).streams and written[index].startswith(row.sent):
                row.show(written[index][len(row.sent) :])

        def should_stop(index: int, count: int) -> bool:
            row = rows[index]
            return bool(row.job.has_left()) or longest > row.limit <= count

        return rows[0].vlm.ask_batch(
            [row.question for row in rows],
            method=rows[0].method,
            max_new_tokens=longest,
            top_logprobs=max(row.request.top_logprobs for row in rows),
            batch_size=max(len(rows), _ASK_BATCH_SIZE),
            on_error="raise",
            on_text=on_text if any(row.streams for row in rows) else None,
            should_stop=should_stop,
            **rows[0].settings,
        )

    def show(self, piece: str) -> None:
        """Send more of the text, if the client asked for a stream."""
        if self.request.stream and piece:
            self.sent += piece
            self.job.send(piece)

    def finish(self, answer: Answer) -> None:
        """Send the rest of the text, and then the answer."""
        if not answer.text.startswith(self.sent):
            self.job.send(Refusal(503, "The answer was interrupted. Ask again."))
            return
        self.show(answer.text[len(self.sent) :])
        cut = answer.stop_reason == "stopped"
        self.job.send(replace(answer, stop_reason="length") if cut else answer)


def _messages(given: Sequence[Message]) -> list[dict[str, Any]]:
    """As `ask` takes them: with no greeting before the user's first turn, and words in each."""
    start = next((at for at, each in enumerate(given) if each.role == "user"), 0)
    kept = [each for at, each in enumerate(given) if at >= start or each.role != "assistant"]
    messages = []
    for role, run in groupby(kept, lambda each: each.role):
        parts = [part for each in run for part in each.content]
        has_words = any(isinstance(part, TextPart) and part.text.strip() for part in parts)
        if not has_words and any(isinstance(part, ImagePart) for part in parts):
            parts.append(TextPart(type="text", text=_WITHOUT_WORDS))
        messages.append({"role": role, "content": list(map(_part, parts))})
    return messages


def _part(part: TextPart | ImagePart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    return {"type": "image", "image": _image(part.image_url)}


def _image(given: ImageFile) -> Any:
    shown = unread(given.file, given.series, window=given.window, frame=given.frame)
    if isinstance(shown, PendingStudy):
        return shown
    return read_image(given.file, frame=given.frame, window=given.window)


def _row(served: Served, job: Job) -> ReadRequest:
    if isinstance(job.request, VerifyRequest):
        return ReadVerifyRequest(served, job, job.request)
    if isinstance(served, VLM) and isinstance(job.request, ChatRequest):
        return ReadChatRequest(served, job, job.request)
    raise Refusal(400, "This server has no model to chat with. Start it with --model.")


def prepared(served: Served, job: Job) -> ReadRequest | None:
    """The job's row, or None once its client has been told why it has none."""
    if job.has_left():
        job.send(_LEFT)
        return None
    try:
        return _row(served, job)
    except Exception as error:
        job.send(refusal_for(error))
        return None


def answer_all(given: Sequence[ReadRequest]) -> None:
    """Send each row its answer, or why it has none. Nothing that a request causes is raised."""
    groups: dict[Hashable, list[ReadRequest]] = defaultdict(list)
    for row in given:
        groups[row.batch_key].append(row)
    for rows in groups.values():
        # Split as `ask_batch` would, so that no answer waits for those of another batch.
        for batch in batches([row.question for row in rows], len(rows)):
            _answer([rows[index] for index in batch])


def _answer(batch: list[ReadRequest]) -> None:
    left: set[ReadRequest] = set()

    def ask(given: list[ReadRequest]) -> list[tuple[ReadRequest, Any]]:
        for row in given:
            if row not in left and row.job.has_left():
                left.add(row)
                row.job.send(_LEFT)
        rows = [row for row in given if row not in left]
        try:
            return list(zip(rows, rows[0].ask(rows), strict=True)) if rows else []
        except Exception as error:
            raise refusal_for(error) from None

    def refuse(row: ReadRequest, refusal: Any) -> list[tuple[ReadRequest, Any]]:
        row.job.send(refusal)
        return []

    for row, result in failing_alone(ask, batch, refuse, retries=lambda _: True):
        row.finish(result)
