"""An `Answer` in the shapes of OpenAI's protocol: one completion, or a stream of chunks."""

import json
import math
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.serve.request import ChatRequest, Refusal

JSON = dict[str, Any]
END_OF_STREAM = "data: [DONE]\n\n"
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity.
_OWN_FIELDS = (
    *("method", "confidence", "abstained", "choices", "fit", "shown"),
    *("claims", "vetoed", "findings", "changes", "draft"),
)


class Completion:
    """The reply to one request."""

    def __init__(self, request: ChatRequest) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._rivals = request.top_logprobs if request.logprobs or request.top_logprobs else None
        self._in_content = request.medvcd_in_content
        self._with_usage = request.stream_options.include_usage

    def whole(self, answer: Answer) -> JSON:
        """The reply to a request that does not stream."""
        content = _as_content(answer) if self._in_content else answer.text
        message = {"role": "assistant", "content": content}
        choice = {"index": 0, "message": message} | self._ending(answer)
        body = {"choices": [choice], "usage": _usage(answer), "medvcd": _own(answer)}
        return self._head | {"object": "chat.completion"} | body

    def opening(self) -> str:
        """A stream's first chunk."""
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, text: str) -> str:
        """A chunk with more of the text, unless the content is JSON, which comes at the end."""
        return "" if self._in_content else self._chunk({"content": text})

    def closing(self, answer: Answer) -> str:
        """The chunks that follow the text: all else that `whole` holds."""
        content = self._chunk({"content": _as_content(answer)}) if self._in_content else ""
        last = self._chunk({}, self._ending(answer), medvcd=_own(answer))
        counted = self._event(choices=[], usage=_usage(answer)) if self._with_usage else ""
        return content + last + counted + END_OF_STREAM

    def _ending(self, answer: Answer) -> JSON:
        return {
            "finish_reason": "length" if answer.stop_reason == "length" else "stop",
            "logprobs": None if self._rivals is None else _logprobs(answer, self._rivals),
        }

    def _chunk(self, delta: JSON, ending: JSON | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": None} | (ending or {})
        return self._event(choices=[choice], **more)

    def _event(self, **body: Any) -> str:
        return event(self._head | {"object": "chat.completion.chunk"} | body)


def event(body: JSON) -> str:
    """One server-sent event."""
    return f"data: {json.dumps(body)}\n\n"


def error_body(refusal: Refusal) -> JSON:
    """A refusal, as OpenAI's clients read one."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
    }


def _own(answer: Answer) -> JSON:
    fields = asdict(answer)
    return {name: fields[name] for name in _OWN_FIELDS} | {"note": answer.note}


def _as_content(answer: Answer) -> str:
    return json.dumps({"text": answer.text} | _own(answer))


def _usage(answer: Answer) -> JSON:
    read, written = answer.prompt_tokens or 0, len(answer.token_ids)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _logprobs(answer: Answer, rivals: int) -> JSON:
    if answer.abstained:  # Its tokens would spell out the text that was withheld.
        return {"content": []}
    tokens = _scored(zip(answer.tokens, answer.probabilities, strict=True))
    for index, token in enumerate(tokens):
        token["top_logprobs"] = _scored(answer.alternatives[index][:rivals]) if rivals else []
    return {"content": tokens}


def _scored(tokens: Iterable[tuple[str, float]]) -> list[JSON]:
    return [
        {"token": text, "bytes": list(text.encode()), "logprob": math.log(p) if p else _IMPOSSIBLE}
        for text, p in tokens
    ]
