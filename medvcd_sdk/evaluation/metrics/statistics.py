"""Metrics as functions of item weights, which is all that a bootstrap needs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
# From weights (resamples, items) to a value for each resample; NaN where it is undefined.
Statistic = Callable[[Floats], Floats]

RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. One image gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Statistic:
    """A sum over a sum. With denominators of 1 and 0, it is a mean over the items marked 1."""
    above, below = np.asarray(numerators, float), np.asarray(denominators, float)
    return lambda weights: _divide(weights @ above, weights @ below)


def difference(first: Statistic, second: Statistic) -> Statistic:
    """For a paired interval. Both must be over the same items, in the same order."""
    return lambda weights: first(weights) - second(weights)


def auroc(scores: ArrayLike, positive: ArrayLike, negative: ArrayLike) -> Statistic:
    """The chance that a positive item outscores a negative one. A tie counts a half."""
    values = np.asarray(scores)
    positives, negatives = np.flatnonzero(positive), np.flatnonzero(negative)
    negatives = negatives[np.argsort(values[negatives])]
    beaten = np.searchsorted(values[negatives], values[positives], side="left")
    beaten_or_tied = np.searchsorted(values[negatives], values[positives], side="right")

    def statistic(weights: Floats) -> Floats:
        lowest = np.zeros((len(weights), len(negatives) + 1))  # The weight of the lowest k.
        weights.take(negatives, axis=1).cumsum(axis=1, out=lowest[:, 1:])
        wins = (lowest.take(beaten, axis=1) + lowest.take(beaten_or_tied, axis=1)) / 2
        own = weights.take(positives, axis=1)
        return _divide((own * wins).sum(axis=1), own.sum(axis=1) * lowest[:, -1])

    return statistic


def evaluate(statistic: Statistic, items: int) -> float | None:
    """The value on the items as they are; None if it is undefined."""
    value = float(statistic(np.ones((1, items)))[0]) if items else np.nan
    return None if np.isnan(value) else value


def bootstrap(
    statistics: Mapping[str, Statistic], images: Sequence[Hashable], seed: int = 0
) -> dict[str, Estimate]:
    """Percentile intervals. Whole images are resampled, as questions on one are not independent.

    `images` has a key for each item. Undefined statistics are left out of the result.
    """
    values = {name: evaluate(each, len(images)) for name, each in statistics.items()}
    defined = {name: value for name, value in values.items() if value is not None}
    numbers = {image: number for number, image in enumerate(dict.fromkeys(images))}
    if len(numbers) < 2 or not defined:
        return {name: Estimate(value) for name, value in defined.items()}
    image_of_item = np.array([numbers[image] for image in images])
    random, count = np.random.default_rng(seed), len(numbers)
    draws = {name: np.empty(RESAMPLES) for name in defined}
    step = max(1, _WEIGHTS_AT_ONCE // len(images))
    for start in range(0, RESAMPLES, step):
        picks = random.integers(count, size=(min(step, RESAMPLES - start), count))
        times_picked = np.stack([np.bincount(row, minlength=count) for row in picks])
        weights = times_picked.astype(float).take(image_of_item, axis=1)
        for name, drawn in draws.items():
            drawn[start : start + step] = statistics[name](weights)
    return {
        name: Estimate(value, *np.nanpercentile(draws[name], [2.5, 97.5]).tolist())
        for name, value in defined.items()
    }


def risk_coverage(confidence: ArrayLike, correct: ArrayLike) -> tuple[Floats, Floats, Floats]:
    """For each threshold, highest first: it, the share at or above it, and their error rate."""
    levels, level_of_item = np.unique(-np.asarray(confidence, float), return_inverse=True)
    answered = np.bincount(level_of_item).cumsum()
    right = np.bincount(level_of_item, weights=np.asarray(correct, float)).cumsum()
    return -levels, answered / len(level_of_item), 1 - right / answered


def _divide(above: Floats, below: Floats) -> Floats:
    return above / np.where(below > 0, below, np.nan)
