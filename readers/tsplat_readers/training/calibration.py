"""Converts logits to the probability that a single answer is correct."""

import numpy as np
import torch
from torch import nn

from tsplat_readers.models.probe import fit_logistic

_MIN_SLOPE = 1e-3


class Calibration(nn.Module):
    """Platt scaling: a slope for each logit and an intercept, fitted on validation data."""

    line: torch.Tensor

    def __init__(self, n_logits: int) -> None:
        super().__init__()
        self.register_buffer("line", torch.zeros(n_logits + 1, dtype=torch.float64))

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        """Return [candidate] probabilities for [candidate, logit] `logits`."""
        return (logits.double() @ self.line[:-1] + self.line[-1]).sigmoid()

    def fit(self, logits: np.ndarray, is_correct: np.ndarray) -> None:
        """Fit on [candidate, logit] `logits` and [candidate] labels. The L2 penalty bounds a separable fit."""
        chunk = (torch.from_numpy(logits).float(), torch.from_numpy(is_correct).float())
        slope, intercept = fit_logistic([chunk], inverse_strength=1)
        self.line.copy_(torch.cat([slope, intercept[None]]))

    def fit_increasing(self, scores: np.ndarray, is_correct: np.ndarray) -> None:
        """Fit on [candidate] `scores` of about unit variance, with a positive slope, so that their order is kept."""
        self.fit(scores[:, None], is_correct)
        if self.line[0] < _MIN_SLOPE:
            # The constrained optimum is on the boundary, where the probability is nearly the fraction correct.
            prior_logit = np.log(is_correct.sum() / (~is_correct).sum())
            self.line.copy_(torch.tensor([_MIN_SLOPE, prior_logit - _MIN_SLOPE * scores.mean()]))
