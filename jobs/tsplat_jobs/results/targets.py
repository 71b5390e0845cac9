"""The exact test items that an accuracy covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tsplat.data.datasets import AUC_FAMILIES
from tsplat.data.items import Item
from tsplat.io.hashing import compute_digest
from tsplat_jobs.results.queries import Evaluation
from tsplat_readers.analysis.bootstrap import Estimate, Resampler
from tsplat_readers.metric import compute_auc_influences, compute_chance_accuracy, has_both_labels


def derive_seed(*content: object) -> int:
    """Return a random seed that depends only on `content`."""
    return int(compute_digest(*content), 16)


@dataclass(frozen=True)
class ItemSet:
    """A subset of a test split, given by ranks in item id order: those below `n_sampled`, except `left_out`.

    A smaller `--limit` gives a prefix of a larger one in that order, so a rank identifies the same item at every limit.
    """

    n_sampled: int
    left_out: frozenset[int] = frozenset()
    """The ranks of the items that the donor trains or validates on."""

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> ItemSet:
        """Return the items that `evaluation` was scored on."""
        return cls(evaluation.n_sampled, frozenset(evaluation.left_out))

    @property
    def n_items(self) -> int:
        return self.n_sampled - len(self.left_out)

    @property
    def ranks(self) -> np.ndarray:
        """[item] ranks of the included items, ascending."""
        return np.setdiff1d(np.arange(self.n_sampled), list(self.left_out))

    def __and__(self, other: ItemSet) -> ItemSet:
        n_sampled = min(self.n_sampled, other.n_sampled)
        return ItemSet(n_sampled, frozenset(rank for rank in self.left_out | other.left_out if rank < n_sampled))


@dataclass(frozen=True, eq=False)
class TargetSubset:
    """A subset of a test split in item id order, before any item is left out."""

    name: str
    items: Sequence[Item]

    @cached_property
    def resampler(self) -> Resampler:
        """Shared by all methods and donors, so that their estimates on this subset are paired."""
        return Resampler(self.items, derive_seed(self.name))


@dataclass(frozen=True, eq=False)
class Target:
    """One exact set of a dataset's test items: a column of a table."""

    subset: TargetSubset
    item_set: ItemSet
    family: str
    excluded: bool
    """Whether the audit excludes the dataset from means."""
    label: str
    """The dataset's title, item count and qualifiers."""

    @property
    def name(self) -> str:
        return self.subset.name

    @cached_property
    def items(self) -> list[Item]:
        """The included items, in item id order."""
        return [self.subset.items[rank] for rank in self.item_set.ranks]

    @property
    def uses_auc(self) -> bool:
        """Whether the metric is the AUC instead of the selection accuracy."""
        return self.family in AUC_FAMILIES

    @cached_property
    def has_metric(self) -> bool:
        """Whether the metric is defined: some candidates are correct, and some are not."""
        return has_both_labels(self.items)

    @cached_property
    def chance(self) -> float:
        """The expected metric of random scores."""
        return 0.5 if self.uses_auc else compute_chance_accuracy(self.items)

    def estimate_auc(self, scores: np.ndarray) -> Estimate:
        """Estimate the AUC of the [candidate] `scores`."""
        return self.estimate_linearized(*compute_auc_influences(scores, self.items))

    def estimate_linearized(self, value: float, influences: np.ndarray) -> Estimate:
        """Estimate a statistic from its `value` and the [item] `influences` of `items`."""
        subset_influences = np.zeros(self.item_set.n_sampled)
        subset_influences[self.item_set.ranks] = influences
        return self.subset.resampler.estimate_linearized(value, subset_influences)

    def estimate_mean(self, values: np.ndarray, counts: np.ndarray | None = None) -> Estimate:
        """Estimate `values.sum() / counts.sum()`. Both are [item] arrays over `items`, and `counts` defaults to 1."""
        subset_values, subset_counts = np.zeros((2, self.item_set.n_sampled))
        ranks = self.item_set.ranks
        subset_values[ranks] = values
        subset_counts[ranks] = 1 if counts is None else counts
        return self.subset.resampler.estimate(subset_values, subset_counts)
