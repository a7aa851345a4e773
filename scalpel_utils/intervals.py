"""95% intervals. The unit is whatever was sampled: a person, a document or a question."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv  # the beta's quantiles; scipy.stats is slow to import


def rate_interval(rates: ArrayLike) -> tuple[float, float]:
    """Clopper-Pearson bounds on a mean rate, from each person's rate between 0 and 1.

    A person's prompts count as one observation. That is exact if they all leak or hold together,
    and errs on the wide side otherwise. Zero leaks still gets an upper bound above zero.
    """
    people, leaked = np.size(rates), float(np.sum(np.asarray(rates)))
    low = betaincinv(leaked, people - leaked + 1, 0.025) if leaked > 0 else 0.0
    high = betaincinv(leaked + 1, people - leaked, 0.975) if leaked < people else 1.0
    return float(low), float(high)


def bootstrap_interval(statistic: Callable[..., float], *groups: ArrayLike) -> tuple[float, float]:
    """Percentile bounds on `statistic(*groups)`, resampling the rows of each group."""
    with np.errstate(divide="ignore", invalid="ignore"):  # a ratio's resample may be 0 / 0
        return _middle_95(list(map(statistic, *_resampled(groups))))


def interval_of_means(statistic: Callable[..., Any], *groups: ArrayLike) -> tuple[float, float]:
    """The same for a statistic of each group's mean row, and far faster.

    `statistic` gets every resample's means at once, with the resamples along the last axis.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        return _middle_95(statistic(*(rows.mean(axis=1).T for rows in _resampled(groups))))


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    return interval_of_means(lambda mean: mean, values)


def difference_interval(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Bounds on the mean of first minus second, from the same people's rates under each.

    Only the people who differ count. Unlike a bootstrap, it has a width even if nobody does.
    """
    change = np.subtract(first, second, dtype=float)
    (up_low, up_high), (down_low, down_high) = (rate_interval(x.clip(0)) for x in (change, -change))
    return up_low - down_high, up_high - down_low


def gap_interval(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Bounds on first's mean rate minus second's, for two groups of people (Newcombe's sum)."""
    if not np.size(second):
        return np.nan, np.nan
    one, other = (float(np.mean(np.asarray(rates))) for rates in (first, second))
    (low, high), (other_low, other_high) = rate_interval(first), rate_interval(second)
    below, above = np.hypot([one - low, high - one], [other_high - other, other - other_low])
    return one - other - below, one - other + above


def share_interval(after: ArrayLike, before: ArrayLike) -> tuple[float, float, float]:
    """What is left of a leak, in per cent, and its bounds, from the same people's rates."""
    pairs = np.column_stack([np.asarray(after), np.asarray(before)])
    if not pairs[:, 1].any():
        return np.nan, np.nan, np.nan

    def left(means: np.ndarray) -> Any:
        return 100 * means[0] / means[1]

    low, high = interval_of_means(left, pairs)
    # Resampling cannot make a leak that was not seen, so zero leaks gets its exact bound.
    unseen = 100 * rate_interval(np.zeros(np.count_nonzero(pairs[:, 1])))[1]
    return float(left(pairs.mean(axis=0))), low, max(high, unseen)


def _resampled(groups: Sequence[ArrayLike]) -> list[np.ndarray]:
    arrays = [np.asarray(group, dtype=float) for group in groups]
    places = _draws(*map(len, arrays))
    return [rows[drawn] for rows, drawn in zip(arrays, places, strict=True)]


@lru_cache(8)
def _draws(*sizes: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    draws = [[rng.integers(size, size=size) for size in sizes] for _ in range(2000)]
    return [np.array(group) for group in zip(*draws, strict=True)]


def _middle_95(values: ArrayLike) -> tuple[float, float]:
    low, high = np.nanpercentile(np.asarray(values), [2.5, 97.5], method="nearest")
    return float(low), float(high)
