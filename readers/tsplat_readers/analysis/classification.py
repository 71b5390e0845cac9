"""Metrics of single answers: how well scores separate correct ones from incorrect ones, and calibration.

Every array is [answer]. scikit-learn has most of these metrics, but importing it costs a worker more than scoring.
"""

import numpy as np

from tsplat.errors import TsplatError

_BIN_COUNT = 10


def reject_nan(scores: np.ndarray) -> None:
    """Raise `TsplatError` if a score is NaN."""
    if np.isnan(scores).any():
        raise TsplatError(f"{np.isnan(scores).sum():,} of {len(scores):,} scores are NaN, so accuracy is undefined.")


def compute_placements(scores: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return, for each answer, the fraction of the other class against which it is ranked correctly.

    A tie counts as one half. The mean over either class is the AUC.

    Raises:
        TsplatError: A score is NaN, or `is_correct` has only one class.
    """
    reject_nan(scores)
    if is_correct.all() or not is_correct.any():
        raise TsplatError(f"These {len(scores):,} answers or statements all have one label, so AUC is undefined.")
    placements = np.empty(len(scores))
    placements[is_correct] = _compute_fraction_below(scores[is_correct], scores[~is_correct])
    placements[~is_correct] = 1 - _compute_fraction_below(scores[~is_correct], scores[is_correct])
    return placements


def _compute_fraction_below(scores: np.ndarray, reference_scores: np.ndarray) -> np.ndarray:
    sorted_scores = np.sort(reference_scores)
    rank_sums = np.searchsorted(sorted_scores, scores, "left") + np.searchsorted(sorted_scores, scores, "right")
    return rank_sums / (2 * len(sorted_scores))


def compute_classification_metrics(
    scores: np.ndarray, is_correct: np.ndarray, p_correct: np.ndarray | None = None
) -> dict[str, float]:
    """Return `auc` and, given `p_correct`, `brier` and `calibration_error`.

    The AUC ranks by `p_correct` if it is given, and otherwise by `scores`.

    Raises:
        TsplatError: A ranked value is NaN, or `is_correct` has only one class.
    """
    placements = compute_placements(scores if p_correct is None else p_correct, is_correct)
    metrics = {"auc": float(placements[is_correct].mean())}
    if p_correct is not None:
        bin_sizes, mean_probabilities, correct_fractions = compute_reliability(p_correct, is_correct)
        metrics["brier"] = float(np.mean((p_correct - is_correct) ** 2))
        metrics["calibration_error"] = float(
            np.average(np.abs(mean_probabilities - correct_fractions), weights=bin_sizes)
        )
    return metrics


def compute_reliability(p_correct: np.ndarray, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the count, mean probability and fraction correct of each non-empty bin, of ten equal-width bins."""
    bin_indices = np.minimum(p_correct * _BIN_COUNT // 1, _BIN_COUNT - 1)
    _, bins, bin_sizes = np.unique(bin_indices, return_inverse=True, return_counts=True)
    return bin_sizes, np.bincount(bins, p_correct) / bin_sizes, np.bincount(bins, is_correct) / bin_sizes


def _compute_coverage_curve(scores: np.ndarray, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coverage and the accuracy of the answers that reach each distinct score, from the highest down."""
    _, levels, answer_counts = np.unique(-scores, return_inverse=True, return_counts=True)
    accepted_counts = answer_counts.cumsum()
    return accepted_counts / len(scores), np.bincount(levels, is_correct).cumsum() / accepted_counts


def _compute_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the area under the precision-recall curve, as scikit-learn's `average_precision_score` defines it."""
    coverages, precisions = _compute_coverage_curve(scores, is_positive)
    recalls = coverages * precisions / is_positive.mean()
    return float(np.diff(recalls, prepend=0) @ precisions)


def compute_risk_curve(scores: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return, for each k from 1, the error rate of the k answers with the highest scores.

    Tied answers are accepted in a random order, and the result is the expectation.
    """
    coverages, accuracies = _compute_coverage_curve(scores, is_correct)
    all_coverages = np.arange(1, len(scores) + 1) / len(scores)
    return np.interp(all_coverages, [0, *coverages], [0, *(coverages * (1 - accuracies))]) / all_coverages


def compute_ranking_areas(scores: np.ndarray, is_correct: np.ndarray) -> dict[str, float]:
    """Return the areas under the precision-recall curves of correct and of incorrect answers, and the risk curve."""
    return {
        "auprc": _compute_average_precision(scores, is_correct),
        "error_auprc": _compute_average_precision(-scores, ~is_correct),
        "aurc": float(compute_risk_curve(scores, is_correct).mean()),
    }
