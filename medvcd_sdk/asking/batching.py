"""Which questions to answer together, and how one that fails is kept from the rest."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from PIL.Image import Image

from medvcd_sdk.asking.answer import Answer, Question
from medvcd_sdk.asking.messages import images_in
from medvcd_sdk.errors import InputError, NumericalError, OptionError, is_out_of_memory
from medvcd_sdk.store import content_key

FAILURE = "This question could not be answered."
Item = TypeVar("Item")
Result = TypeVar("Result")


def batches(questions: Sequence[Question], size: int) -> Iterator[list[int]]:
    """Indices of questions on the same images, then of the rest; similar lengths go together."""
    known: dict[int, Hashable] = {}

    def identity(source: Any) -> Hashable:
        if isinstance(source, str | os.PathLike):
            return os.fspath(source)
        if isinstance(source, Image) and id(source) not in known and len(questions) > 1:
            known[id(source)] = content_key(source.mode, source.size, hash(source.tobytes()))
        return source if isinstance(source, bytes) else known.get(id(source), id(source))

    def shown(question: Question) -> Hashable:
        return tuple(identity(one) for each in question.images_by_turn for one in images_in(each))

    lengths = [len(str(question.text)) for question in questions]
    return grouped_batches(list(map(shown, questions)), lengths, size)


def grouped_batches(
    keys: Sequence[Hashable], lengths: Sequence[int], size: int
) -> Iterator[list[int]]:
    """Indices that share a key, then those that share none, `size` at a time and by length."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    shared = [group for group in groups.values() if len(group) > 1]
    alone = [group[0] for group in groups.values() if len(group) == 1]
    for group in (*shared, alone):
        group.sort(key=lengths.__getitem__)
        for start in range(0, len(group), size):
            yield group[start : start + size]


def check_on_error(on_error: object) -> None:
    """Refuse a value that a batch's `on_error` does not take."""
    if on_error not in ("record", "raise"):
        raise OptionError(f"on_error={on_error!r} is neither 'record' nor 'raise'.")


def is_one_items_fault(error: Exception) -> bool:
    """Whether one item of a batch can cause it. Any other error would hit them all."""
    return isinstance(error, InputError | NumericalError) or is_out_of_memory(error)


def failing_alone(
    work: Callable[[list[Item]], Sequence[Result]],
    batch: list[Item],
    failed: Callable[[Item, Exception], Sequence[Result]],
    retries: Callable[[Exception], bool] = is_one_items_fault,
) -> Iterator[Result]:
    """The results of `work(batch)`. If that fails, each item is tried again by itself, and
    `failed` gives the results of one that fails alone. An error that `retries` rejects is raised.
    """
    results = None
    try:
        results = work(batch)
    except Exception as error:
        if not retries(error):
            raise
        if len(batch) == 1:
            results = failed(batch[0], error)
    if results is not None:
        yield from results
        return
    # Outside the handler, whose traceback would hold on to the batch's memory.
    for item in batch:
        yield from failing_alone(work, [item], failed, retries)


def failed_answer(method: str, index: int, error: Exception) -> list[Answer]:
    """For `failing_alone`: what stands in for the answer to the question at `index`."""
    cause = f"questions[{index}]: {type(error).__name__}: {error}"
    return [Answer(FAILURE, method, "error", abstained=True, error=cause)]
