"""95% intervals. The unit is whatever was sampled: a person, a document or a question."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import beta


def rate_interval(rates: ArrayLike) -> tuple[float, float]:
    """Clopper-Pearson bounds on a mean rate, from each person's rate between 0 and 1.

    A person's prompts count as one observation. That is exact if they all leak or hold together,
    and errs on the wide side otherwise. Zero leaks still gets an upper bound above zero.
    """
    people, leaked = np.size(rates), float(np.sum(np.asarray(rates)))
    low = beta.ppf(0.025, leaked, people - leaked + 1) if leaked > 0 else 0.0
    high = beta.ppf(0.975, leaked + 1, people - leaked) if leaked < people else 1.0
    return float(low), float(high)


def bootstrap_interval(statistic: Callable[..., float], *groups: ArrayLike) -> tuple[float, float]:
    """Percentile bounds on `statistic(*groups)`, resampling the rows of each group."""
    rng = np.random.default_rng(0)
    arrays = [np.asarray(group, dtype=float) for group in groups]
    with np.errstate(divide="ignore", invalid="ignore"):  # a ratio's resample may be 0 / 0
        draws = [
            statistic(*(rows[rng.integers(len(rows), size=len(rows))] for rows in arrays))
            for _ in range(2000)
        ]
    low, high = np.nanpercentile(draws, [2.5, 97.5], method="nearest")
    return float(low), float(high)
