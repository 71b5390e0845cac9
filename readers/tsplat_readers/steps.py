"""Scores of steps: combining them into a solution's score, locating the first error, and ProcessBench's metrics.

Step scores are one flat [step] array, in the order of the items, their candidates, and each candidate's steps.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tsplat.data.items import NO_ERROR, Item
from tsplat.data.steps import make_step_item
from tsplat_readers.analysis.bootstrap import compute_linearized_interval
from tsplat_readers.analysis.classification import reject_nan
from tsplat_readers.metric import (
    compute_auc_influences,
    get_candidate_labels,
    get_item_indices,
    get_sample_counts,
    has_both_labels,
)


def count_steps(items: Sequence[Item]) -> np.ndarray:
    """Return [candidate] numbers of steps."""
    return np.array([len(step_ends) for item in items for step_ends in item.step_ends], int)


def split_by_solution(step_scores: np.ndarray, items: Sequence[Item]) -> list[np.ndarray]:
    """Return each candidate's part of [step] `step_scores`."""
    return np.split(step_scores, count_steps(items).cumsum())[:-1]


def combine_steps(step_outputs: Mapping[str, np.ndarray], step_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return [candidate] outputs from [step] ones: the lowest "score" and, if there is one, the product of "p_correct".

    A step is trained on only if the earlier ones are correct, so the product is the probability that all are.
    """
    offsets = step_counts.cumsum() - step_counts
    reductions = {"score": np.minimum, "p_correct": np.multiply}
    return {name: reductions[name].reduceat(step_outputs[name], offsets) for name in reductions if name in step_outputs}


def predict_first_error(step_scores: np.ndarray, threshold: float) -> int:
    """Return the index of the first of one solution's `step_scores` below `threshold`, or `NO_ERROR`."""
    return next(iter(np.flatnonzero(step_scores < threshold).tolist()), NO_ERROR)


def _compute_hit_ranges(step_scores: np.ndarray, items: Sequence[Item]) -> np.ndarray:
    """Return [(low, high), candidate]. The first error is predicted correctly if low < threshold <= high."""
    first_errors = [first_error for item in items for first_error in item.first_errors]
    return np.transpose(
        [
            (-np.inf, scores.min()) if index == NO_ERROR else (scores[index], scores[:index].min(initial=np.inf))
            for scores, index in zip(split_by_solution(step_scores, items), first_errors, strict=True)
        ]
    )


def _list_class_weights(items: Sequence[Item]) -> np.ndarray:
    """Return [(erroneous, correct), candidate] weights, each of which sums to 1. `items` need both labels."""
    is_correct = get_candidate_labels(items)
    weights = np.stack([~is_correct, is_correct]) * get_sample_counts(items)
    return weights / weights.sum(1, keepdims=True)


def _compute_harmonic_mean(accuracies: np.ndarray) -> np.ndarray:
    return 2 * accuracies.prod(0) / np.maximum(accuracies.sum(0), np.finfo(float).tiny)


def select_threshold(step_scores: np.ndarray, items: Sequence[Item]) -> float:
    """Return the threshold with the highest F1, from the midpoints between scores. Of several, it is the median one.

    `items` need correct and erroneous solutions. Raises `TsplatError` if a score is NaN.
    """
    reject_nan(step_scores)
    levels = np.unique(step_scores)
    thresholds = np.append(levels[0], (levels[:-1] + levels[1:]) / 2)
    starts, ends = np.searchsorted(thresholds, _compute_hit_ranges(step_scores, items), "right")
    accuracies = []
    for weights in _list_class_weights(items) * (starts < ends):
        changes = np.bincount(starts, weights, len(thresholds) + 1) - np.bincount(ends, weights, len(thresholds) + 1)
        accuracies.append(changes.cumsum()[:-1])
    f1_scores = _compute_harmonic_mean(np.stack(accuracies).round(12))
    best_indices = np.flatnonzero(f1_scores == f1_scores.max())
    return float(thresholds[best_indices[len(best_indices) // 2]])


def compute_step_auc_influences(step_scores: np.ndarray, items: Sequence[Item]) -> tuple[float, np.ndarray]:
    """Return `compute_auc_influences` over each solution's steps up to its first error."""
    step_items = [make_step_item(item, labelled_only=True) for item in items]
    labelled_counts = [step_count for item in step_items for step_count in item.step_counts]
    solution_scores = zip(split_by_solution(step_scores, items), labelled_counts, strict=True)
    return compute_auc_influences(np.concatenate([scores[:end] for scores, end in solution_scores]), step_items)


def compute_first_error_influences(
    step_scores: np.ndarray, items: Sequence[Item], threshold: float
) -> dict[str, tuple[float, np.ndarray]]:
    """Return ProcessBench's F1 and its two accuracies, by column name, each with its [item] influences.

    An erroneous solution counts if its first step below `threshold` is its first error, and a correct one if it has
    no such step. `items` need solutions of both kinds.
    """
    low, high = _compute_hit_ranges(step_scores, items)
    is_hit = (low < threshold) & (threshold <= high)
    weights = _list_class_weights(items)
    accuracies = weights @ is_hit
    item_indices = get_item_indices(items)
    influences = np.stack([np.bincount(item_indices, terms) for terms in weights * (is_hit - accuracies[:, None])])
    f1_gradient = 2 * np.square(accuracies[::-1] / max(accuracies.sum(), np.finfo(float).tiny))
    return {
        "step_f1": (float(_compute_harmonic_mean(accuracies)), f1_gradient @ influences),
        "first_error_accuracy": (float(accuracies[0]), influences[0]),
        "no_error_accuracy": (float(accuracies[1]), influences[1]),
    }


def compute_step_metrics(step_scores: np.ndarray, items: Sequence[Item], threshold: float) -> dict[str, float]:
    """Return the step columns of an evaluation record, or none if all solutions have one label."""
    if not has_both_labels(items):
        return {}
    statistics = compute_first_error_influences(step_scores, items, threshold)
    statistics["step_auc"] = compute_step_auc_influences(step_scores, items)
    metrics = {name: value for name, (value, _) in statistics.items()}
    for name in ("step_auc", "step_f1"):
        metrics[f"{name}_ci_low"], metrics[f"{name}_ci_high"] = compute_linearized_interval(*statistics[name], items)
    return metrics
