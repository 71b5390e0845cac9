"""Ridge regression in closed form, from one pass over rows that arrive in chunks."""

from collections.abc import Sequence

import torch

from tsplat_readers.training.statistics import Moments

_MIN_VARIANCE = 1e-12
"""A feature with a smaller variance is constant up to rounding, and gets a coefficient of 0."""


class RidgeRegression:
    """Accumulates the moments of features of about unit magnitude or less, and of one target."""

    def __init__(self) -> None:
        self._moments = Moments()

    def add_rows(self, features: torch.Tensor, targets: torch.Tensor) -> None:
        """Add [row, feature] `features` with their [row] `targets`, in float32."""
        self._moments.add_rows(torch.column_stack([features, targets]))

    @property
    def feature_mean(self) -> torch.Tensor:
        """[feature] in float32."""
        return self._moments.mean[:-1].float()

    def solve_coefficients(self, penalties: Sequence[float]) -> torch.Tensor:
        """Return [feature, penalty] coefficients of the unscaled features, in float32.

        Each column minimizes the mean squared error plus its penalty times the squared norm of the coefficients of
        the standardized features. The intercept is not penalized.
        """
        covariance = self._moments.compute_covariance()
        variance = covariance.diagonal()[:-1]
        scale = torch.where(variance > _MIN_VARIANCE, variance.rsqrt(), 0)[:, None]
        target_covariance = covariance[:-1, -1:] * scale
        correlation = covariance[:-1, :-1].mul_(scale).mul_(scale.T)
        columns = []
        for penalty in penalties:
            correlation.diagonal().fill_(1 + penalty)
            columns.append(torch.cholesky_solve(target_covariance, torch.linalg.cholesky(correlation)) * scale)
        return torch.cat(columns, 1).float()
