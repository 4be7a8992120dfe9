"""Answers' text, piece by piece, while it is written."""

import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.asking.answer import Answer
from medvcd_sdk.asking.text import Text

OnText = Callable[[int, str], None]
"""Is given a question's index, and the next piece of its answer."""
ShouldStop = Callable[[int, int], bool]
"""Is given a question's index and how many tokens its answer has, and says whether to end it."""


@dataclass(frozen=True)
class Watcher:
    """Follows the answers of one call of `ask_batch`, for its `on_text` and `should_stop`."""

    text: Text
    stops: Sequence[str]
    ends: Sequence[int]
    on_text: OnText | None
    should_stop: ShouldStop | None
    _shown: Counter[int] = field(default_factory=Counter)  # Kept if a batch is asked again.

    def criterion(self, indices: Sequence[int], shows: bool = True) -> Callable[..., Tensor]:
        """A stopping criterion for a batch that writes the answers of these questions. Unless it
        `shows` their text as it grows, all of that waits for `finish`."""
        start: int | None = None
        over: set[int] = set()

        def after_a_token(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
            nonlocal start
            start = input_ids.shape[1] - 1 if start is None else start
            beams, stopped = len(input_ids) // len(indices), []
            for index, ids in zip(indices, input_ids[::beams, start:].tolist(), strict=True):
                if beams == 1 and ids[-1] in self.ends:
                    over.add(index)
                if shows and self.on_text and index not in over:
                    self._show(index, self._settled(ids))
                stop = index not in over and self.should_stop and self.should_stop(index, len(ids))
                if stop and beams == 1:
                    over.add(index)
                stopped.append(bool(stop))
            return torch.tensor(stopped, device=input_ids.device).repeat_interleave(beams)

        return after_a_token

    def finish(self, index: int, answer: Answer) -> None:
        """Show what was held back of a whole answer."""
        self._show(index, answer.text)

    def _settled(self, ids: Sequence[int]) -> str:
        """The text so far, less any that may yet start a stop string or complete a character."""
        so_far = self.text.answer(ids).rstrip("\ufffd")
        if any(stop in so_far for stop in self.stops):
            return ""
        return so_far[: max(0, len(so_far) - max(map(len, self.stops), default=0))].strip()

    def _show(self, index: int, text: str) -> None:
        if self.on_text and (piece := text[self._shown[index] :]):
            self._shown[index] = len(text)
            self.on_text(index, piece)


class Stream(Iterator[str]):
    """The pieces of a reply's text as they are written. It ends with the whole `answer`."""

    def __init__(self, ask: Callable[..., Answer]) -> None:
        self._pieces = _pieces(ask)
        self.answer: Answer | None = None
        """What `ask` returns, once the pieces run out. Its `stop_reason` tells a cut reply."""

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.answer = self.answer or end.value
            raise

    def close(self) -> None:
        """Stop the model, as dropping the stream does."""
        self._pieces.close()


def _pieces(ask: Callable[..., Answer]) -> Generator[str, None, Answer]:
    """Run `ask` in a thread, which ends when the iterator is dropped."""
    pieces: SimpleQueue[str | None] = SimpleQueue()
    abandoned = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(
            ask,
            on_text=lambda _, piece: pieces.put(piece),
            should_stop=lambda *_: abandoned.is_set(),
        )
        answer.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from iter(pieces.get, None)
            return answer.result()
        finally:
            abandoned.set()
