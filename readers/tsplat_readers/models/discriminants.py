"""`mass-mean` and `lda`: the probe's states and layer selection, with a direction computed from class statistics."""

from collections.abc import Iterable

import torch

from tsplat_readers.models.kind import EmptyConfig, ScorerKind
from tsplat_readers.models.probe import Chunk, Probe
from tsplat_readers.training.statistics import Moments

_LABELS = (0, 1)


class MassMean(Probe):
    """The difference between the mean states of correct and of incorrect candidates, with 0 at their midpoint."""

    def fit_layer(self, chunks: Iterable[Chunk]) -> tuple[torch.Tensor, torch.Tensor]:
        state_sums, candidate_counts = [], []
        for states, labels in chunks:
            indicators = torch.stack([1 - labels, labels]).double()
            state_sums.append(indicators @ states.double())
            candidate_counts.append(indicators.sum(1, keepdim=True))
        incorrect_mean, correct_mean = torch.stack(state_sums).sum(0) / torch.stack(candidate_counts).sum(0)
        weight = correct_mean - incorrect_mean
        return weight, -weight @ (correct_mean + incorrect_mean) / 2


class LinearDiscriminant(Probe):
    """scikit-learn's `LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")`. Scores are log odds."""

    def fit_layer(self, chunks: Iterable[Chunk]) -> tuple[torch.Tensor, torch.Tensor]:
        incorrect_moments, correct_moments = class_moments = Moments(), Moments()
        for states, labels in chunks:
            for label, moments in zip(_LABELS, class_moments, strict=True):
                moments.add_rows(states[labels == label])
        correct_fraction = correct_moments.row_count / (correct_moments.row_count + incorrect_moments.row_count)
        covariance = _shrink_covariance(incorrect_moments, chunks, label=0).mul_(1 - correct_fraction)
        covariance.add_(_shrink_covariance(correct_moments, chunks, label=1), alpha=correct_fraction)

        mean_difference = (correct_moments.mean - incorrect_moments.mean)[:, None]
        cholesky_factor, error_code = torch.linalg.cholesky_ex(covariance)
        if error_code:
            # With at most two distinct states in each class, the shrinkage is 0 and the covariance is singular.
            weight = (torch.linalg.pinv(covariance, hermitian=True) @ mean_difference)[:, 0]
        else:
            weight = torch.cholesky_solve(mean_difference, cholesky_factor)[:, 0]
        prior_logit = weight.new_tensor(correct_fraction).logit()
        return weight, prior_logit - weight @ (correct_moments.mean + incorrect_moments.mean) / 2


def _shrink_covariance(moments: Moments, chunks: Iterable[Chunk], label: int) -> torch.Tensor:
    """Return one class's [width, width] covariance, with Ledoit-Wolf shrinkage of its standardized states."""
    covariance, mean = moments.compute_covariance(), moments.mean
    variance = covariance.diagonal().clone()
    deviation = torch.where(variance > 0, variance.sqrt(), 1)
    correlation = covariance.div_(deviation).div_(deviation[:, None])
    fourth_power_sum = 0.0
    for states, labels in chunks:
        standardized_states = (states[labels == label] - mean) / deviation
        fourth_power_sum += float(standardized_states.square().sum(1).square().sum())

    mean_eigenvalue = float(correlation.diagonal().mean())
    squared_norm = float(torch.linalg.matrix_norm(correlation)) ** 2
    estimation_error = (fourth_power_sum / moments.row_count - squared_norm) / moments.row_count
    distance_to_target = squared_norm - len(mean) * mean_eigenvalue**2
    shrinkage = min(1, max(0, estimation_error) / distance_to_target) if distance_to_target > 0 else 0
    correlation.mul_(1 - shrinkage).diagonal().add_(shrinkage * mean_eigenvalue)
    return correlation.mul_(deviation).mul_(deviation[:, None])


MASS_MEAN_KIND = ScorerKind(name="mass-mean", scorer_type=MassMean, config_type=EmptyConfig, methods={"mass-mean": {}})
LDA_KIND = ScorerKind(name="lda", scorer_type=LinearDiscriminant, config_type=EmptyConfig, methods={"lda": {}})
