"""Metrics as functions of item weights, and 95% intervals that hold on small samples.

Questions on one image are not independent, so each image counts as one observation.
docs/metrics.md names the formulas, and docs/validation.md has their measured coverage.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
# From whole-number weights (samples, items) to a value for each sample; NaN where it is undefined.
Statistic = Callable[[Floats], Floats]

_Z = 1.959964
_STUDENT = (_Z, 2.3723, 2.8225, 2.5558, 1.5895, 1.4061)  # t's quantile in powers of 1 / freedom.
_JACKKNIFE_GROUPS = 500
_WEIGHTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. One image gives no interval.

    A paired difference also has `p`, the two-sided p-value against no difference.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None

    @property
    def excludes_zero(self) -> bool:
        """Whether there is an interval, and it lies wholly on one side of zero."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


@dataclass(frozen=True)
class _Derived:
    """A statistic whose derivatives are known, so that its interval costs one pass."""

    function: Statistic
    influence: Floats  # The derivative by each item's weight.
    bases: tuple[Floats, ...]  # Each item's weight in each set of items that the value rests on.
    is_share: bool  # It cannot leave [0, 1].

    def __call__(self, weights: Floats) -> Floats:
        return self.function(weights)


@dataclass(frozen=True)
class _Difference:
    first: Statistic
    second: Statistic

    def __call__(self, weights: Floats) -> Floats:
        return self.first(weights) - self.second(weights)


@dataclass(frozen=True)
class _Spread:
    influence: Floats  # Of each image. Its squares add up to the variance.
    shares: Floats  # Each image's share of the items that the value rests on.
    images: float  # How many images of equal size the value rests on, in effect.
    is_share: bool


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Statistic:
    """A sum over a sum. With denominators of 1 and 0, it is a mean over the items marked 1."""
    above, below = np.asarray(numerators, float), np.asarray(denominators, float)
    total = below.sum() or 1
    return _Derived(
        lambda weights: _divide(weights @ above, weights @ below),
        influence=(above - above.sum() / total * below) / total,
        bases=(below,),
        is_share=bool(((above >= 0) & (above <= below + 1e-6)).all()),
    )


def average(*statistics: Statistic) -> Statistic:
    """The unweighted mean of statistics over the same items."""

    def mean(weights: Floats) -> Floats:
        return np.stack([each(weights) for each in statistics]).mean(axis=0)  # type: ignore[no-any-return]

    parts = [each for each in statistics if isinstance(each, _Derived)]
    if len(parts) < len(statistics):
        return mean
    return _Derived(
        mean,
        influence=np.mean([part.influence for part in parts], axis=0),
        bases=tuple(base for part in parts for base in part.bases),
        is_share=all(part.is_share for part in parts),
    )


def difference(first: Statistic, second: Statistic) -> Statistic:
    """For a paired interval. Both must be over the same items, in the same order."""
    return _Difference(first, second)


def auroc(scores: ArrayLike, positive: ArrayLike, negative: ArrayLike) -> Statistic:
    """The chance that a positive item outscores a negative one. A tie counts a half."""
    levels, level = np.unique(np.asarray(scores), return_inverse=True)
    positives, negatives = np.asarray(positive, float), np.asarray(negative, float)

    def beaten(weights: Floats) -> Floats:
        """For each item, the weight that scores below it."""
        tied = np.bincount(level, weights, len(levels))
        below: Floats = (tied.cumsum() - tied / 2)[level]
        return below

    def statistic(weights: Floats) -> Floats:
        wins = np.array([(row * positives) @ beaten(row * negatives) for row in weights])
        return _divide(wins, (weights @ positives) * (weights @ negatives))

    pairs = positives.sum() * negatives.sum() or 1
    value = positives @ beaten(negatives) / pairs
    influence = positives * (beaten(negatives) - value * negatives.sum())
    influence += negatives * ((1 - value) * positives.sum() - beaten(positives))
    return _Derived(statistic, influence / pairs, (positives, negatives), is_share=True)


def evaluate(statistic: Statistic, items: int) -> float | None:
    """The value on the items as they are; None if it is undefined."""
    value = float(statistic(np.ones((1, items)))[0]) if items else np.nan
    return None if np.isnan(value) else value


def intervals(
    statistics: Mapping[str, Statistic], images: Sequence[Hashable]
) -> dict[str, Estimate]:
    """Each statistic's value and interval. Those that are undefined are left out.

    `images` has a key for each item.
    """
    numbers = {image: number for number, image in enumerate(dict.fromkeys(images))}
    image_of_item = np.array([numbers[image] for image in images], int)
    found = {}
    for name, statistic in statistics.items():
        if (value := evaluate(statistic, len(images))) is None:
            continue
        spread = _spread(statistic, image_of_item)
        if spread.images <= 1:
            found[name] = Estimate(value)
        elif isinstance(statistic, _Difference):
            sides = (statistic.first, statistic.second)
            found[name] = _paired(
                value, spread, max(_one_answer(it, image_of_item) for it in sides)
            )
        else:
            found[name] = (_wilson if spread.is_share else _student)(value, spread)
    return found


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values raised by Holm's rule, so that they allow for how many tests were made."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    raised = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(raised).clip(max=1)
    return [float(each) for each in adjusted]


def risk_coverage(confidence: ArrayLike, correct: ArrayLike) -> tuple[Floats, Floats, Floats]:
    """For each threshold, highest first: it, the share at or above it, and their error rate."""
    levels, level_of_item = np.unique(-np.asarray(confidence, float), return_inverse=True)
    answered = np.bincount(level_of_item).cumsum()
    right = np.bincount(level_of_item, weights=np.asarray(correct, float)).cumsum()
    return -levels, answered / len(level_of_item), 1 - right / answered


def _spread(statistic: Statistic, image_of_item: NDArray[np.int_]) -> _Spread:
    if isinstance(statistic, _Difference):
        first, second = (
            _spread(each, image_of_item) for each in (statistic.first, statistic.second)
        )
        if len(first.influence) != len(second.influence):  # Only one side pooled its images.
            first, second = (_jackknife(each, image_of_item) for each in vars(statistic).values())
        return _Spread(
            first.influence - second.influence,
            (first.shares + second.shares) / 2,
            min(first.images, second.images),
            first.is_share and second.is_share,
        )
    if not isinstance(statistic, _Derived):
        return _jackknife(statistic, image_of_item)
    sizes = [np.bincount(image_of_item, base) for base in statistic.bases]
    return _Spread(
        np.bincount(image_of_item, statistic.influence).astype(float),
        np.mean([each / each.sum() for each in sizes], axis=0),
        min(map(_effective_count, sizes)),
        statistic.is_share,
    )


def _jackknife(statistic: Statistic, image_of_item: NDArray[np.int_]) -> _Spread:
    """For any statistic: leave out each image in turn, or each of 500 groups of images."""
    images = int(image_of_item.max()) + 1
    group = np.random.default_rng(0).permutation(images) % _JACKKNIFE_GROUPS
    group_of_item = group[image_of_item] if images > _JACKKNIFE_GROUPS else image_of_item
    groups = np.arange(min(images, _JACKKNIFE_GROUPS))
    if len(groups) == 1:
        return _Spread(np.zeros(1), np.ones(1), 1, is_share=False)
    batches = np.array_split(
        groups, min(len(groups), 1 + len(groups) * len(image_of_item) // _WEIGHTS_AT_ONCE)
    )
    values = np.concatenate(
        [statistic((group_of_item != batch[:, None]).astype(float)) for batch in batches]
    )
    return _Spread(
        (values.mean() - values) * (len(groups) - 1) / len(groups),
        np.bincount(group_of_item) / len(group_of_item),
        # A value that is undefined without one image rests on that image.
        1 if np.isnan(values).any() else _effective_count(np.bincount(image_of_item)),
        bool(((values >= 0) & (values <= 1)).all()),
    )


def _effective_count(sizes: NDArray[np.number]) -> float:
    """Kish's count: a few large images among many small ones count as few."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _independent_items(value: float, spread: _Spread) -> float:
    """How many independent right-or-wrong items would give a share this variance."""
    binomial, images = value * (1 - value), spread.images
    measured = (spread.influence**2).sum() / binomial if binomial > 1e-12 else 1 / images
    # A few images can agree by luck, so two more are imagined that are all right or all wrong.
    return float((images + 2) / (images * measured + 2 / images))


def _one_answer(statistic: Statistic, image_of_item: NDArray[np.int_]) -> float:
    """The part of an image that one independent answer makes up. 0 if it is not a share."""
    spread, value = _spread(statistic, image_of_item), evaluate(statistic, len(image_of_item))
    if not spread.is_share or value is None:
        return 0
    return min(1, spread.images / _independent_items(value, spread))


def _wilson(value: float, spread: _Spread) -> Estimate:
    """Wilson's interval, at the number of independent items that would give this variance."""
    share = min(max(value, 0), 1)
    binomial, pull = share * (1 - share), _Z**2 / _independent_items(share, spread)
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * binomial + pull**2 / 4) / (1 + pull)
    low, high = max(0.0, float(centre - half)), min(1.0, float(centre + half))
    return Estimate(value, min(low, value), max(high, value))


def _student(value: float, spread: _Spread) -> Estimate:
    """For a value with no upper bound. If every image agrees, its spread is unknown."""
    freedom = max(1, spread.images - 1)
    error = math.sqrt((spread.influence**2).sum() * (freedom + 1) / freedom)
    if error < 1e-12:
        return Estimate(value)
    half = error * sum(term / freedom**power for power, term in enumerate(_STUDENT))
    return Estimate(value, value - half, value + half)


def _paired(value: float, spread: _Spread, one_answer: float) -> Estimate:
    """Bonett and Price's interval: add one image that gains and one that loses, then Wald's."""
    images, influence = spread.images, spread.influence
    squares = images**2 * (influence**2).sum() + images * value**2
    changes = np.abs(influence + value * spread.shares)
    typical = (changes**2).sum() / changes.sum() if changes.sum() > 1e-12 else 0
    # Where few images changed, they say little of how far the next one would move.
    unchanged = spread.shares[changes <= typical / 10 + 1e-12].sum()
    if not (step := max(images * typical, unchanged * one_answer)):
        return Estimate(value)
    squares += 2 * step**2
    centre = value * images / (images + 2)
    half = _Z * math.sqrt((squares / (images + 2) - centre**2) / (images + 2))
    limit = 1 if spread.is_share else math.inf
    low, high = max(-limit, centre - half), min(limit, centre + half)
    p = math.erfc(abs(value) * images / math.sqrt(2 * squares))
    return Estimate(value, float(min(low, value)), float(max(high, value)), p)


def _divide(above: Floats, below: Floats) -> Floats:
    return above / np.where(below > 0, below, np.nan)
