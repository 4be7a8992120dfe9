"""The HTTP routes, and a request's life from its first byte to its last."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from medvcd_sdk.serve.access import check_access
from medvcd_sdk.serve.completions import Completion, error_body, event
from medvcd_sdk.serve.faults import refusal_for
from medvcd_sdk.serve.request import MAX_BYTES, Body, ChatRequest, Refusal, VerifyRequest
from medvcd_sdk.serve.workers import Ticket, Workers

UPLOAD_SECONDS = 120


class App:
    """The ASGI application. It serves one model, as `name`."""

    def __init__(self, workers: Workers, name: str, key: str | None) -> None:
        self._workers, self._name, self._key = workers, name, key
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": ""}
        self._free = list(range(len(workers.left)))
        self._open: dict[asyncio.Task[None], asyncio.Queue[Any]] = {}
        self._routes = Starlette(
            routes=[
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/verify", self._verify, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
            ],
            exception_handlers={HTTPException: _no_such_route},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_access(Headers(scope=scope), self._key)
            await self._routes(scope, receive, send)
        except Refusal as refusal:
            await _refused(refusal)(scope, receive, send)
        except Exception as error:  # Starlette has sent a 500, and uvicorn would log the text.
            refusal_for(error)

    def turn_away(self) -> None:
        """Tell every client that is waiting that the server stops."""
        for events in self._open.values():
            events.put_nowait(Refusal(503, "The server is stopping."))

    @property
    def _taken(self) -> int:
        return len(self._workers.left) - len(self._free)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"requests": self._taken})

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        known = request.path_params["name"] == self._name
        return JSONResponse(self._card) if known else _refused(self._unknown_model())

    def _unknown_model(self) -> Refusal:
        return Refusal(404, f"This server has one model, {self._name!r}.")

    async def _chat(self, request: Request) -> Any:
        return await self._queue(ChatRequest, request)

    async def _verify(self, request: Request) -> Any:
        return await self._queue(VerifyRequest, request)

    async def _queue(self, kind: type[Body], request: Request) -> Any:
        if not self._free:
            return _refused(Refusal(503, f"The queue is full, at {self._taken}. Try again."))
        # The place is taken before the body is read, so that the queue bounds memory too.
        place = self._free.pop()
        try:
            asked = await asyncio.to_thread(kind.read, await _body(request))
            if asked.model not in (None, self._name):
                raise self._unknown_model()
        except Exception as error:
            self._free.append(place)
            return _refused(refusal_for(error))

        events: asyncio.Queue[Any] = asyncio.Queue()
        self._workers.left[place] = False
        work = asyncio.create_task(self._relay(Ticket(asked, place, self._taken > 1), events))
        self._open[work] = events
        work.add_done_callback(self._open.pop)

        async def reply(scope: Scope, receive: Receive, send: Send) -> None:
            watching = asyncio.create_task(_watch(receive, events))
            try:
                await _reply(asked, events, scope, send)
            finally:
                watching.cancel()
                if not work.done():  # Once it is, the place may be another's.
                    self._workers.left[place] = True

        return reply

    async def _relay(self, ticket: Ticket, events: asyncio.Queue[Any]) -> None:
        """Holds the place until a worker is done with the request, even if its client has left."""
        try:
            async for each in self._workers.submit(ticket):
                events.put_nowait(each)
        except Exception as error:
            events.put_nowait(refusal_for(error))
        finally:
            self._free.append(ticket.place)


async def _body(request: Request) -> bytearray:
    # A web page can post any other type to loopback without the browser asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = Refusal(413, f"The request is over {MAX_BYTES >> 20} MiB. Send fewer images.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive within {UPLOAD_SECONDS} s.") from None
    return body


async def _watch(receive: Receive, events: asyncio.Queue[Any]) -> None:
    await receive()  # After the body, the only message is that the client has left.
    events.put_nowait(Refusal(408, "The client left."))


async def _reply(asked: Body, events: asyncio.Queue[Any], scope: Scope, send: Send) -> None:
    # Nothing is sent before the first event, so that a stream too is refused by its status.
    first = await events.get()

    async def chunks(completion: Completion, each: Any) -> AsyncIterator[str]:
        yield completion.opening()
        while isinstance(each, str):
            yield completion.piece(each)
            each = await events.get()
        yield event(error_body(each)) if isinstance(each, Refusal) else completion.closing(each)

    if isinstance(first, Refusal):
        await _refused(first)(scope, events.get, send)
    elif not isinstance(asked, ChatRequest):
        await JSONResponse(first.to_json())(scope, events.get, send)
    elif asked.stream:
        stream = chunks(Completion(asked), first)
        await StreamingResponse(stream, media_type="text/event-stream").stream_response(send)
    else:
        await JSONResponse(Completion(asked).whole(first))(scope, events.get, send)


def _refused(refusal: Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
    return JSONResponse(error_body(refusal), refusal.status, headers.get(refusal.status))


async def _no_such_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/chat/completions, POST /v1/verify, GET /v1/models and GET /health"
    return _refused(Refusal(error.status_code, f"This server has {routes}."))
