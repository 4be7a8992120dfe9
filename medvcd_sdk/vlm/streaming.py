"""An answer's text, piece by piece."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from medvcd_sdk.vlm.answer import Answer
from medvcd_sdk.vlm.text import Text


class Stream(Iterator[str]):
    """The pieces of a reply's text as they are written. It ends with the whole `answer`."""

    def __init__(self, ask: Callable[..., Answer], text: Text, stops: Sequence[str]) -> None:
        self._pieces = _pieces(ask, text, stops)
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


def _pieces(
    ask: Callable[..., Answer], text: Text, stops: Sequence[str]
) -> Generator[str, None, Answer]:
    """Run `ask(stopping_criteria=...)` in a thread, which ends when the iterator is dropped."""
    tokens: SimpleQueue[int | None] = SimpleQueue()
    abandoned = threading.Event()

    def report(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        tokens.put(int(input_ids[0, -1]))
        return torch.full((1,), abandoned.is_set(), device=input_ids.device)

    # Text that may yet turn out to start a stop string is held back.
    held = max(map(len, stops), default=0)
    ids: list[int] = []
    shown = 0
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, stopping_criteria=[report])
        answer.add_done_callback(lambda _: tokens.put(None))
        try:
            for token in iter(tokens.get, None):
                # The latest token waits its turn, since an end token is no part of the answer.
                so_far = text.decode(ids).rstrip("\ufffd").lstrip()
                ids.append(token)
                settled = so_far[: max(0, len(so_far) - held)].rstrip()
                if len(settled) > shown and not any(stop in so_far for stop in stops):
                    yield settled[shown:]
                    shown = len(settled)
            if rest := answer.result().text[shown:]:
                yield rest
            return answer.result()
        finally:
            abandoned.set()
