"""LitServe's part: a process for each copy of the model, and the queue that they batch from.

`LitServer.run` is not used. It binds only three addresses, writes a client.py, leaves its
workers behind on SIGTERM, fails where `mcp` is installed without `fastmcp`, and serves through
FastAPI, which has telemetry. So `Workers` starts LitServe's queue itself, by a protected name.
"""

import asyncio
import multiprocessing
import signal
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.managers import SyncManager
from typing import TYPE_CHECKING, Any, NamedTuple

from litserve import LitAPI, LitServer
from litserve.loops import LitLoop
from litserve.server import response_queue_to_buffer
from litserve.transport.factory import create_transport_from_config
from litserve.utils import LitAPIStatus, LoopResponseType, ResponseBufferItem, WorkerSetupStatus

from medvcd_sdk.errors import MedVCDError, NoImageWarning
from medvcd_sdk.serve.request import Body

if TYPE_CHECKING:
    from medvcd_sdk.serve.answering import Served

Load = Callable[[str], "Served"]
"""Loads the model on a device. It must pickle, as it runs in another process."""

# A lone request waits for no other. One that has company in the server waits these seconds.
_GATHER_SECONDS = 0.03
# Clients that are answered together ask again together, so a busy worker waits for them: this
# share of the time that its last batch took, and these seconds at most.
_LINGER_SHARE, _LINGER_SECONDS = 0.05, 0.2
_BACKLOG_SECONDS = 0.02  # How often an idle worker looks whether a heavy request has been read.


class Ticket(NamedTuple):
    """What the queue holds."""

    request: Body
    place: int
    has_company: bool


class _Model(LitAPI):
    """One copy of the model. LitServe pickles this into a worker, and calls `setup` there."""

    def __init__(self, load: Load, batch_size: int, left: Any, failures: Any) -> None:
        super().__init__(stream=True, loop=_Loop())
        self.max_batch_size = batch_size - 1  # What LitServe adds to a batch's first request.
        self.load, self.left, self.failures = load, left, failures

    def setup(self, device: str) -> None:
        from medvcd_sdk.serve.backlog import Backlog

        _follow_the_parent()
        warnings.simplefilter("ignore", NoImageWarning)  # The reply says which method applied.
        try:
            self.vlm = self.load(device)
        except MedVCDError as error:
            self.failures.send(error)
            raise SystemExit(1) from None
        self.backlog = Backlog(self.vlm, self.max_batch_size + 1)


def _follow_the_parent() -> None:
    """End this process when its parent ends, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


class _Loop(LitLoop):
    """LitServe's own loops poll while idle, fail a batch as one, and log the errors' text."""

    linger_until = 0.0

    def run(self, model: _Model, device: str, id: int, queue: Any, transport: Any, *_: Any) -> None:
        from medvcd_sdk.serve.answering import Job, answer_all

        def send(uid: str, event: Any, status: str = LitAPIStatus.OK) -> None:
            self.put_response(transport, 0, uid, event, status, LoopResponseType.STREAMING)
            if status == LitAPIStatus.OK and not isinstance(event, str):
                send(uid, None, LitAPIStatus.FINISH_STREAMING)

        batch, patience = [], _BACKLOG_SECONDS if model.backlog.waiting else None
        if first := self.get_request(queue, timeout=patience):
            gather = _GATHER_SECONDS if first[-1].has_company else 0
            model.batch_timeout = max(gather, self.linger_until - time.monotonic())
            batch = [first, *self.get_batch_requests(model, queue, transport)[0]]
        started = time.monotonic()
        jobs = [
            Job(ticket.request, partial(send, uid), partial(model.left.__getitem__, ticket.place))
            for _, uid, *_, ticket in batch
        ]
        answer_all(model.backlog.rows_for(jobs))
        if len(batch) > 1 or not queue.empty():
            now = time.monotonic()
            self.linger_until = now + min(_LINGER_SHARE * (now - started), _LINGER_SECONDS)


class Workers(LitServer):
    """The copies of the model: `copies` on each of `gpus` or, with none, where `load` puts it."""

    def __init__(self, load: Load, *, gpus: int, copies: int, batch_size: int, places: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.left = context.RawArray("b", places)
        """For each place in the queue, whether its client has left. The workers share it."""
        self._failures, failures = context.Pipe(duplex=False)
        super().__init__(
            _Model(load, batch_size, self.left, failures),
            accelerator="cuda" if gpus else "cpu",
            devices=gpus or 1,
            workers_per_device=copies,
            timeout=False,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the processes, and end them on leaving. Their models are not loaded yet."""
        # LitServe's own manager of the queue would outlive a server that is killed.
        manager = SyncManager()
        manager.start(_follow_the_parent)
        with manager:
            self.workers_setup_status = manager.dict()
            self.litapi_request_queues[self.lit_api.api_path] = manager.Queue()
            self.transport_config.manager, self.transport_config.num_consumers = manager, 1
            self._transport = create_transport_from_config(self.transport_config)
            self._processes = self.launch_inference_worker(self.lit_api)
            try:
                yield
            finally:
                self._transport.close()
                for process in self._processes:
                    process.kill()
                    process.join()

    def wait_until_ready(self) -> None:
        """Return once every copy is loaded, or raise what kept one from loading."""
        while set(self.workers_setup_status.values()) != {WorkerSetupStatus.READY}:
            self.check_alive()
            time.sleep(0.05)

    def check_alive(self) -> None:
        """Raise if a process has ended."""
        for process in self._processes:
            if not process.is_alive():
                if self._failures.poll():
                    raise self._failures.recv()
                raise MedVCDError(
                    f"The model's process ended with status {process.exitcode}. If memory ran out, "
                    "try a smaller --batch-size, --bits, or --device-map auto."
                )

    async def deliver(self) -> None:
        """Carry the workers' events to `submit`, until cancelled."""
        await response_queue_to_buffer(
            self._transport, self.response_buffer, 0, self.litapi_connector
        )

    async def submit(self, ticket: Ticket) -> AsyncIterator[Any]:
        """Queue a request. Gives any pieces of text, then its Answer or Refusal."""
        uid, queue = uuid.uuid4().hex, self.litapi_request_queues[self.lit_api.api_path]
        inbox = self.response_buffer[uid] = ResponseBufferItem(asyncio.Event(), deque())
        try:
            await asyncio.to_thread(queue.put, (0, uid, time.monotonic(), ticket))
            async for event in self.data_streamer(inbox.response_queue, inbox.event):
                yield event
        finally:
            del self.response_buffer[uid]
