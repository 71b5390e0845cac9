"""An answer's wording and length as regressors, for methods that remove their effect on likelihood or on the label."""

import torch

from tsplat.cache.batch import Batch


def select_wording_layer(n_layers: int) -> int:
    """Return an early layer, which encodes token identity and serves as the wording control."""
    return n_layers // 15


def compute_likelihoods(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two [candidate] tensors: the answer's mean log-probability per token, and its token count."""
    answer_logprobs = batch.trees.answer_logprobs()
    return (
        batch.tensor([float(logprobs.mean()) for logprobs in answer_logprobs]),
        batch.tensor([len(logprobs) for logprobs in answer_logprobs]),
    )


def build_wording(mean_states: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return [candidate, width + 2] regressors: the scaled `mean_states`, a function of `lengths`, and a constant.

    Args:
        mean_states: [candidate, width] the mean of the answer's unit-length states at the wording layer.
        lengths: [candidate] the answer's token count.
    """
    # An answer's first token is its least likely, hence the reciprocal. The factors set each part's penalty.
    return torch.column_stack([mean_states * mean_states.shape[1] ** 0.5, 10 / lengths, torch.ones_like(lengths)])


def solve_expectation(outer_product_sum: torch.Tensor, cross_product_sum: torch.Tensor, penalty: float) -> torch.Tensor:
    """Return the [width + 2] coefficients of a ridge regression of likelihood on `build_wording`'s regressors.

    Args:
        outer_product_sum: `wording.T @ wording` over the training candidates. It is overwritten.
        cross_product_sum: `likelihoods @ wording` over the same candidates.
        penalty: The L2 coefficient for each candidate. The intercept is not penalized.
    """
    candidate_count = outer_product_sum[-1, -1].item()
    outer_product_sum.diagonal()[:-1] += penalty * candidate_count
    return torch.linalg.solve(outer_product_sum, cross_product_sum)
