"""The percentile bootstrap that computes every confidence interval.

The sampling unit is a group of items that share a source. `compute_interval` gives the interval of one mean. An
`Estimate` also keeps its bootstrap replicates, from which means and paired differences get their intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tsplat.data.items import Item

N_RESAMPLES = 2000
_QUANTILES = (0.025, 0.975)

Interval = tuple[float, float]
"""The lower and upper bounds of a 95% confidence interval."""


def get_group_indices(items: Sequence[Item]) -> np.ndarray:
    """Return [item] group indices. Items with one `group_id`, and duplicates of one item, share a group."""
    keys = [f"g{item.group_id}" if item.group_id else item.id.partition("-")[0] for item in items]
    return np.unique(keys, return_inverse=True)[1]


def compute_interval(values: np.ndarray, items: Sequence[Item]) -> Interval:
    """Return the interval of the mean of [item] `values`. It does not depend on the order of `items`."""
    return _compute_ratio_interval(_sum_by_group(get_group_indices(items), values))


def compute_linearized_interval(value: float, influences: np.ndarray, items: Sequence[Item]) -> Interval:
    """Return the interval of a statistic in [0, 1] that is not a mean, such as an AUC.

    A replicate is the first-order approximation of the statistic on a resample: `value` plus the sum of the [item]
    `influences` of the drawn groups. The result does not depend on the order of `items`.
    """
    group_influences = np.bincount(get_group_indices(items), influences)
    rng = np.random.default_rng(0)
    deviations = [rng.choice(group_influences, len(group_influences)).sum() for _ in range(N_RESAMPLES)]
    return _compute_percentiles(np.clip(value + np.array(deviations), 0, 1))


def _sum_by_group(group_indices: np.ndarray, values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Return [group, 2]: the sum of `values` and the sum of `counts`, which default to 1 for each item."""
    return np.column_stack([np.bincount(group_indices, values), np.bincount(group_indices, counts)])


def _draw_multiplicities(frequencies: np.ndarray, seed: int) -> np.ndarray:
    """Return [resample, category]: how often each category occurs in `frequencies.sum()` draws with replacement."""
    draw_count = frequencies.sum()
    return np.random.default_rng(seed).multinomial(draw_count, frequencies / draw_count, N_RESAMPLES)


def _compute_percentiles(replicates: np.ndarray) -> Interval:
    lower_bound, upper_bound = np.quantile(replicates, _QUANTILES)
    return float(lower_bound), float(upper_bound)


def _compute_ratio_interval(group_sums: np.ndarray) -> Interval:
    # Groups with equal sums are interchangeable, so the cost depends on the number of distinct rows, which is small.
    # The seed is fixed: evaluation records store this interval, and recomputing it must give the same bounds.
    distinct_sums, frequencies = np.unique(group_sums, axis=0, return_counts=True)
    resample_sums = _draw_multiplicities(frequencies, seed=0) @ distinct_sums
    return _compute_percentiles(resample_sums[:, 0] / resample_sums[:, 1])


@dataclass(frozen=True, eq=False)
class Estimate:
    """A point estimate, its [resample] bootstrap replicates and its 95% interval."""

    value: float
    replicates: np.ndarray
    interval: Interval

    @classmethod
    def from_replicates(cls, value: float, replicates: np.ndarray) -> Self:
        """Return an estimate whose interval is the percentiles of `replicates`."""
        return cls(value, replicates, _compute_percentiles(replicates))

    def __sub__(self, other: Self) -> Self:
        """Return the difference, which is paired if both operands come from the same `Resampler`."""
        return self.from_replicates(self.value - other.value, self.replicates - other.replicates)

    @classmethod
    def compute_mean(cls, estimates: Sequence[Self]) -> Self:
        """Return the unweighted mean. The mean of one estimate is that estimate, with the same interval."""
        if len(estimates) == 1:
            return estimates[0]
        value = float(np.mean([estimate.value for estimate in estimates]))
        return cls.from_replicates(value, np.mean([estimate.replicates for estimate in estimates], axis=0))

    @classmethod
    def average_over_seeds(cls, estimates: Sequence[Self], seed: int) -> Self:
        """Return the mean of one estimate for each training seed, resampling those too with the random `seed`."""
        if len(estimates) == 1:
            return estimates[0]
        multiplicities = _draw_multiplicities(np.ones(len(estimates), int), seed)
        replicates = np.stack([estimate.replicates for estimate in estimates], axis=1)
        return cls.from_replicates(cls.compute_mean(estimates).value, (multiplicities * replicates).mean(axis=1))


class Resampler:
    """Applies the same resamples of `items` to every method, so that differences between estimates are paired."""

    def __init__(self, items: Sequence[Item], seed: int) -> None:
        self._group_indices = get_group_indices(items)
        n_groups = self._group_indices.max() + 1
        self._multiplicities = _draw_multiplicities(np.ones(n_groups, int), seed).astype(np.float32)

    def estimate(self, values: np.ndarray, counts: np.ndarray | None = None) -> Estimate:
        """Estimate `values.sum() / counts.sum()`.

        Args:
            values: [item] sums of observations.
            counts: [item] numbers of observations, 1 by default. An item with value 0 and count 0 is excluded.

        Returns:
            The estimate. With counts of 0 and 1, its interval equals `compute_interval` on the included items.
        """
        group_sums = _sum_by_group(self._group_indices, values, counts)
        value = float(group_sums[:, 0].sum() / group_sums[:, 1].sum())
        numerators, denominators = (self._multiplicities @ group_sums.astype(np.float32)).T
        # A resample that contains only excluded items is set to the point estimate.
        replicates = np.divide(numerators, denominators, out=np.full(N_RESAMPLES, value), where=denominators > 0)
        return Estimate(value, replicates, _compute_ratio_interval(group_sums[group_sums[:, 1] > 0]))

    def estimate_linearized(self, value: float, influences: np.ndarray) -> Estimate:
        """Estimate a statistic from its `value` and [item] `influences`, as `compute_linearized_interval` does."""
        deviations = self._multiplicities @ np.bincount(self._group_indices, influences).astype(np.float32)
        return Estimate.from_replicates(value, np.clip(value + deviations.astype(float), 0, 1))
