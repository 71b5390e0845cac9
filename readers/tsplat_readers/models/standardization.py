"""A fixed affine scaling of a reader's input, estimated from training data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_MIN_RELATIVE_VARIANCE = 1e-4
"""The lower bound of a dimension's variance, as a fraction of its layer's mean variance."""


class Standardizer(nn.Module):
    """Centers, scales and clips [..., layer, width] inputs. It is the identity until `fit_statistics` is called."""

    offset: torch.Tensor
    scale: torch.Tensor
    limit: torch.Tensor

    def __init__(self, n_layers: int, width: int) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(n_layers, width))
        self.register_buffer("scale", torch.ones(n_layers, width))
        self.register_buffer("limit", torch.tensor(torch.inf))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return a new tensor with the shape and the memory layout of `inputs`."""
        return torch.addcmul(self.offset, inputs, self.scale).clamp_(-self.limit, self.limit)

    @torch.no_grad()
    def fit_statistics(self, samples: Iterable[torch.Tensor], norm: float, max_deviations: float) -> None:
        """Give each dimension of each layer mean 0 and the same variance. A constant layer is mapped to 0.

        Args:
            samples: [token, layer, width] tensors.
            norm: The root mean square of the outputs' norms over the width, before clipping.
            max_deviations: The number of standard deviations at which outputs are clipped.
        """
        token_count = 0
        mean, squared_deviation_sum = torch.zeros_like(self.scale), torch.zeros_like(self.scale)
        for sample in samples:
            # Chan's update, which stays accurate in float32 when the mean is much larger than the deviations.
            token_count += len(sample)
            sample_fraction = len(sample) / token_count
            sample_mean = sample.mean(0)
            mean_shift = sample_mean - mean
            squared_deviation_sum += (sample - sample_mean).square_().sum(0)
            squared_deviation_sum += mean_shift.square() * len(sample) * (1 - sample_fraction)
            mean += mean_shift * sample_fraction
        variance = squared_deviation_sum / token_count
        variance = variance.maximum(_MIN_RELATIVE_VARIANCE * variance.mean(1, keepdim=True))
        output_deviation = norm / mean.shape[1] ** 0.5
        self.scale.copy_(torch.where(variance > 0, output_deviation * variance.rsqrt(), 0))
        self.offset.copy_(-mean * self.scale)
        self.limit.fill_(max_deviations * output_deviation)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # A detector of algorithm version 1 has no statistics, and reads its input unchanged.
        if not any(name.startswith(prefix) for name in state_dict):
            state_dict.update(Standardizer(*self.scale.shape).state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
