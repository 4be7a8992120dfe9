"""What the routes tell the workers, with a stand-in for these that answers when it is told to."""

import asyncio
import json

import pytest

from medvcd_sdk.serve.app import App
from medvcd_sdk.serve.request import Refusal


class Held:
    def __init__(self):
        self.left, self.asked, self.may_end = [True], asyncio.Event(), asyncio.Event()

    async def submit(self, ticket):
        if ticket.request.stream:
            yield "A piece"
        self.asked.set()
        await self.may_end.wait()
        yield Refusal(400, "The end.")


async def post(app, stream):
    body = {"model": "m", "messages": [{"role": "user", "content": "Why?"}], "stream": stream}
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": headers}
    incoming, sent = asyncio.Queue(), asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    return asyncio.create_task(app(scope, incoming.get, sent.put)), incoming, sent


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_flagged_and_its_place_kept_until_the_work_ends(stream):
    async def scenario():
        app = App(workers := Held(), "m", None)
        serving, incoming, _ = await post(app, stream)
        await workers.asked.wait()
        assert workers.left == [False]
        incoming.put_nowait({"type": "http.disconnect"})
        await serving
        assert workers.left == [True]
        assert (await (await post(app, False))[2].get())["status"] == 503
        workers.may_end.set()
        await asyncio.sleep(0)
        assert (await (await post(app, False))[2].get())["status"] == 400

    asyncio.run(asyncio.wait_for(scenario(), 30))
