"""Reads heavy files in a thread of their own, so that the model answers others meanwhile."""

import threading
from itertools import count
from queue import PriorityQueue, Queue

from medvcd_sdk.serve.answering import Job, ReadRequest, Served, prepared
from medvcd_sdk.serve.files import HEAVY


class Backlog:
    """The heavy requests that one copy of the model has taken. The lightest is read first."""

    def __init__(self, vlm: Served, batch_size: int) -> None:
        self._vlm, self._arrivals = vlm, count()
        self._unread: PriorityQueue[tuple[float, int, Job]] = PriorityQueue()
        self._read: Queue[ReadRequest | None] = Queue(batch_size)  # Bounds the pixels that wait.
        self.waiting = 0
        """How many requests it holds."""
        threading.Thread(target=self._read_all, daemon=True).start()

    def rows_for(self, jobs: list[Job]) -> list[ReadRequest]:
        """The rows to answer now: those of the light jobs, then some that have been read."""
        rows = []
        for job in jobs:
            if job.request.work < HEAVY:
                rows.append(prepared(self._vlm, job))
            else:
                self.waiting += 1
                self._unread.put((job.request.work, next(self._arrivals), job))
        pixels = 0
        # Resizing them is the model's own work, so other clients get a turn in between.
        while pixels < HEAVY and not self._read.empty():
            self.waiting -= 1
            rows.append(row := self._read.get())
            pixels += row.pixels if row else 0
        return list(filter(None, rows))

    def _read_all(self) -> None:
        while True:
            self._read.put(prepared(self._vlm, self._unread.get()[-1]))
