"""Heads that map the streams' embeddings, a list of [candidate, size], to [candidate] logits."""

from collections.abc import Sequence

import torch
from torch import nn

_MOMENTUM = 0.1
_EPSILON = 1e-5


class Concatenation(nn.Sequential):
    """The paper's head."""

    def __init__(self, sizes: Sequence[int], hidden: int) -> None:
        super().__init__(nn.Linear(sum(sizes), hidden), nn.GELU(), nn.Linear(hidden, 1))

    def forward(self, embeddings: Sequence[torch.Tensor]) -> torch.Tensor:
        return super().forward(torch.cat(list(embeddings), 1))[:, 0]


class Gate(nn.Module):
    """Each embedding is scaled by a weight that is computed from all of them."""

    def __init__(self, sizes: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.gate, self.head = nn.Linear(sum(sizes), len(sizes)), Concatenation(sizes, hidden)

    def forward(self, embeddings: Sequence[torch.Tensor]) -> torch.Tensor:
        weights = len(embeddings) * self.gate(torch.cat(list(embeddings), 1)).softmax(1)
        return self.head([weight[:, None] * embedding for weight, embedding in zip(weights.T, embeddings, strict=True)])


class Attention(nn.Module):
    """A learned query attends over the embeddings, each projected to one size."""

    def __init__(self, sizes: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(size, hidden) for size in sizes)
        self.query = nn.Parameter(torch.randn(1, 1, hidden) / hidden**0.5)
        self.attention = nn.MultiheadAttention(hidden, num_heads=4)
        self.head = Concatenation([hidden], hidden)

    def forward(self, embeddings: Sequence[torch.Tensor]) -> torch.Tensor:
        streams = torch.stack(
            [projection(embedding) for projection, embedding in zip(self.projections, embeddings, strict=True)]
        )
        return self.head([self.attention(self.query.expand(1, streams.shape[1], -1), streams, streams)[0][0]])


class LateFusion(nn.Module):
    """Appendix J: a linear logit for each stream, standardized, then mixed by learned weights."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, sizes: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.readouts = nn.ModuleList(nn.Linear(size, 1) for size in sizes)
        self.mixture = nn.Parameter(torch.zeros(len(sizes)))
        self.register_buffer("mean", torch.zeros(len(sizes)))
        self.register_buffer("variance", torch.ones(len(sizes)))

    def compute_stream_logits(self, embeddings: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return each stream's [candidate, stream] logits."""
        return torch.cat([readout(embedding) for readout, embedding in zip(self.readouts, embeddings, strict=True)], 1)

    def fuse_logits(self, logits: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
        """Return [candidate] logits from [candidate, stream] ones and their [stream] statistics."""
        return (logits - mean) * (variance + _EPSILON).rsqrt() @ self.mixture.softmax(0)

    def forward(self, embeddings: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.fuse_logits(self.compute_stream_logits(embeddings), self.mean, self.variance)

    def update_statistics(self, mean: torch.Tensor, variance: torch.Tensor, step_index: int) -> None:
        """Update the running statistics. Early steps use a cumulative mean, so the initial values have no effect."""
        momentum = max(_MOMENTUM, 1 / (step_index + 1))
        self.mean.lerp_(mean, momentum)
        self.variance.lerp_(variance, momentum)


HEADS: dict[str, type[nn.Module]] = {
    "concatenation": Concatenation,
    "injection": Concatenation,
    "gate": Gate,
    "attention": Attention,
    "late": LateFusion,
}
