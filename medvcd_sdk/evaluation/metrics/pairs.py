"""What the metrics of open answers and reports take and give."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from medvcd_sdk.errors import MedVCDError, UnsupportedError


class Pair(NamedTuple):
    """A question, the final answer of its reply, and the reference."""

    question: str
    reply: str
    gold: str


# An item's share of a metric's numerator and of its denominator. (0, 0) leaves the item out.
Part = tuple[float, float]
Parts = dict[str, list[Part]]  # By metric, a part for each pair.
# Passes a sequence through while showing progress, as `rich.progress.track` does.
Track = Callable[[Sequence[Pair], str], Iterable[Pair]]


def untracked(pairs: Sequence[Pair], description: str) -> Iterable[Pair]:
    """A `Track` that shows nothing."""
    return pairs


class MissingMetricError(UnsupportedError):
    """A metric lacks a package, a corpus or weights. The message gives the fix."""


@contextmanager
def loading(what: str, extra: str | None = None) -> Iterator[None]:
    """Turns a failed import or download into a `MissingMetricError` that names the pip `extra`."""
    try:
        yield
    except ImportError as error:
        fix = f"Install medvcd-sdk's '{extra}' extra: pip install '.[{extra}]'." if extra else ""
        raise MissingMetricError(f"{what} needs a package ({error}). {fix}".strip()) from None
    except MedVCDError:
        raise
    except Exception as error:  # radeval reports a failed download as a bare Exception.
        cause = str(error).strip().partition("\n")[0]
        raise MissingMetricError(
            f"Cannot load {what} ({cause}). Check its packages and weights against "
            "docs/metrics.md. Without a network, copy the weights from a machine that has one."
        ) from None


def zero_for_blanks(
    pairs: Sequence[Pair], similarity: Callable[[list[str], list[str]], Sequence[float]]
) -> list[Part]:
    """A blank reply scores 0, and the rest score `similarity(replies, references)`."""
    said = [pair for pair in pairs if pair.reply]
    scores = similarity([each.reply for each in said], [each.gold for each in said]) if said else []
    found = dict(zip(said, scores, strict=True))
    return [(float(found.get(pair, 0)), 1) for pair in pairs]
