"""The metrics of items: selection accuracy, which is best-of-n accuracy for sampled answers, and AUC.

Scores are one flat [candidate] array, in the order of the items and of each item's candidates. Every metric counts a
candidate once for each of its samples.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat_readers.analysis.bootstrap import compute_interval, compute_linearized_interval
from tsplat_readers.analysis.classification import (
    compute_classification_metrics,
    compute_placements,
    compute_ranking_areas,
    reject_nan,
)


@dataclass(frozen=True)
class Accuracy:
    """A selection accuracy, its 95% bootstrap interval and the accuracy of a uniform guess, all as fractions."""

    n_items: int
    accuracy: float
    ci_low: float
    ci_high: float
    chance: float
    n_ties: int
    """The number of items in which a correct and an incorrect candidate tie for the highest score."""


def count_candidates(items: Sequence[Item]) -> np.ndarray:
    """Return [item] numbers of candidates."""
    return np.array([len(item.candidates) for item in items])


def get_item_indices(items: Sequence[Item]) -> np.ndarray:
    """Return the [candidate] index of each candidate's item."""
    return np.arange(len(items)).repeat(count_candidates(items))


def get_candidate_labels(items: Sequence[Item]) -> np.ndarray:
    """Return [candidate] booleans that are true for the correct candidates."""
    return np.array([label for item in items for label in item.labels], bool)


def get_sample_counts(items: Sequence[Item]) -> np.ndarray:
    """Return [candidate] numbers of samples."""
    return np.array([sample_count for item in items for sample_count in item.sample_counts], int)


def expand_samples(items: Sequence[Item], *arrays: np.ndarray) -> list[np.ndarray]:
    """Return each of the [candidate, ...] `arrays`, and then the labels, with a row for each sample."""
    sample_counts = get_sample_counts(items)
    return [array.repeat(sample_counts, axis=0) for array in (*arrays, get_candidate_labels(items))]


def has_both_labels(items: Sequence[Item]) -> bool:
    """Return whether `items` have a correct and an incorrect candidate, which an AUC needs."""
    return len({label for item in items for label in item.labels}) == 2


def has_selection(items: Sequence[Item]) -> bool:
    """Return whether selection accuracy is defined. A statement is not an answer to select."""
    return items[0].is_multiple_choice or bool(items[0].samples)


def _compute_correct_fractions(is_eligible: np.ndarray, items: Sequence[Item]) -> np.ndarray:
    """Return the [item] fraction of correct samples, among those of the [candidate] mask `is_eligible`."""
    item_indices = get_item_indices(items)
    weights = get_sample_counts(items) * is_eligible
    return np.bincount(item_indices, weights * get_candidate_labels(items)) / np.bincount(item_indices, weights)


def compute_item_accuracy(scores: np.ndarray, items: Sequence[Item], share_ties: bool = False) -> np.ndarray:
    """Return [item] accuracies: 1 where the candidate with the highest score is correct, and otherwise 0.

    In multiple choice a tie is an error, unless `share_ties`. Otherwise it counts as a random pick of a tied sample.

    Raises:
        TsplatError: A score is NaN, or the items are statements.
    """
    reject_nan(scores)
    if not has_selection(items):
        raise TsplatError("Statements have no selection accuracy. They are scored by AUC.")
    candidate_counts = count_candidates(items)
    highest_scores = np.maximum.reduceat(scores, candidate_counts.cumsum() - candidate_counts)
    accuracies = _compute_correct_fractions(scores == highest_scores.repeat(candidate_counts), items)
    return np.floor(accuracies) if items[0].is_multiple_choice and not share_ties else accuracies


def compute_chance_accuracy(items: Sequence[Item]) -> float:
    """Return the expected selection accuracy of a uniform guess among each item's samples."""
    return float(_compute_correct_fractions(np.ones(count_candidates(items).sum(), bool), items).mean())


def compute_reference_accuracies(items: Sequence[Item]) -> dict[str, np.ndarray]:
    """Return the [item] accuracies of selecting the first sample, and of selecting a correct one where there is any."""
    return {
        "first_sample_accuracy": np.array([item.labels[item.samples[0]] for item in items], float),
        "oracle_accuracy": np.array([any(item.labels) for item in items], float),
    }


def selection_accuracy(scores: np.ndarray, items: Sequence[Item], share_ties: bool = False) -> Accuracy:
    """Return the fraction of `items` whose candidate with the highest score is correct, with its interval.

    Args:
        scores: [candidate] scores. Higher means more likely correct.
        items: Multiple-choice questions, or questions with labelled answers.
        share_ties: In multiple choice, count a k-way tie for the highest score as 1 / k instead of 0.

    Raises:
        TsplatError: A score is NaN, or the items are statements.
    """
    item_accuracies = compute_item_accuracy(scores, items, share_ties)
    ci_low, ci_high = compute_interval(item_accuracies, items)
    n_ties = int(np.count_nonzero(compute_item_accuracy(scores, items, share_ties=True) % 1))
    return Accuracy(len(items), float(item_accuracies.mean()), ci_low, ci_high, compute_chance_accuracy(items), n_ties)


def compute_auc_influences(scores: np.ndarray, items: Sequence[Item]) -> tuple[float, np.ndarray]:
    """Return the AUC over all samples, and each item's influence: the first-order change if it occurred once more.

    Raises:
        TsplatError: A score is NaN, or all candidates have one label.
    """
    item_indices = get_item_indices(items)
    sample_scores, sample_items, is_correct = expand_samples(items, scores, item_indices)
    placements = compute_placements(sample_scores, is_correct)
    auc = float(placements[is_correct].mean())
    class_sizes = np.where(is_correct, is_correct.sum(), (~is_correct).sum())
    return auc, np.bincount(sample_items, (placements - auc) / class_sizes)


def compute_validation_metric(scores: np.ndarray, items: Sequence[Item]) -> float:
    """Return the metric that selects an epoch or a layer: selection accuracy for multiple choice, and otherwise AUC."""
    if items[0].is_multiple_choice:
        return float(compute_item_accuracy(scores, items).mean())
    return compute_auc_influences(scores, items)[0]


def compute_metrics(scores: np.ndarray, items: Sequence[Item], p_correct: np.ndarray | None = None) -> dict[str, float]:
    """Return the metrics of an evaluation record that are defined for `items`.

    Metrics that compare answers to different questions rank by `p_correct` if it is given.

    Raises:
        TsplatError: A score is NaN, or the items are statements that all have one label.
    """
    metrics = asdict(selection_accuracy(scores, items)) if has_selection(items) else {}
    if items[0].samples:
        metrics |= {name: float(values.mean()) for name, values in compute_reference_accuracies(items).items()}
        if not has_both_labels(items):
            return metrics
    ranking_scores = scores if p_correct is None else p_correct
    sample_scores, is_correct = expand_samples(items, ranking_scores)
    metrics |= compute_classification_metrics(sample_scores, is_correct, None if p_correct is None else sample_scores)
    if not items[0].is_multiple_choice:
        auc_ci_low, auc_ci_high = compute_linearized_interval(*compute_auc_influences(ranking_scores, items), items)
        metrics |= {"auc_ci_low": auc_ci_low, "auc_ci_high": auc_ci_high}
        metrics |= compute_ranking_areas(sample_scores, is_correct)
    return metrics
