"""The two location readers, which read the direction of the answer's states at a few depths."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tsplat.cache.batch import Batch

ANSWER_TOKENS = 64
"""The maximum number of answer tokens read. A longer answer is truncated to its last tokens."""


def select_layers(window: str, n_layers: int) -> tuple[int, ...]:
    """Return the layers of a `window`.

    "default" gives six layers at 2/8 to 7/8 of the depth. "early", "middle" and "late" give six that are evenly spaced
    over that third of the model. "all" gives every layer.
    """
    if window == "all":
        return tuple(range(n_layers))
    if window == "default":
        depths = [n_layers * eighths / 8 for eighths in range(2, 8)]
    else:
        window_index = ("early", "middle", "late").index(window)
        first_layer = math.ceil(n_layers * window_index / 3)
        end_layer = math.ceil(n_layers * (window_index + 1) / 3)
        depths = np.linspace(first_layer, max(first_layer, end_layer - 1), 6).tolist()
    return tuple(min(round(depth), n_layers - 1) for depth in depths)


class DepthEncoder(nn.Module):
    """[token, depth, width] states to [token, size]: unit length, one projection for all depths, then an MLP."""

    def __init__(self, width: int, n_depths: int, projected_size: int, size: int, unit: bool) -> None:
        super().__init__()
        self.unit = unit
        self.projection = nn.Linear(width, projected_size, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(n_depths * projected_size, size), nn.LayerNorm(size), nn.GELU(), nn.Linear(size, size)
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.projection(functional.normalize(states, dim=-1) if self.unit else states).flatten(1))


class DirectionReader(nn.Module):
    """Embeds the answer's unit-length states at `depths`."""

    def __init__(self, width: int, depths: Sequence[int], hidden: int = 128, unit: bool = True) -> None:
        super().__init__()
        self.depths, self.size = tuple(depths), hidden // 4
        self.encoder = DepthEncoder(width, len(depths), hidden // 16, self.size, unit)
        self.combine = nn.Linear(2 * self.size, self.size)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Return [candidate, size], from the answer's last token and the mean over its tokens."""
        spans = [rows[-ANSWER_TOKENS:] for rows in batch.trees.rows("answer")]
        lengths = batch.tensor([len(rows) for rows in spans])
        token_encodings = self.encoder(batch.tokens(np.concatenate(spans), self.depths))
        # `unsafe` skips the validation of `lengths`, which would synchronize the host with a GPU.
        mean_encoding = torch.segment_reduce(token_encodings, "mean", lengths=lengths, unsafe=True)
        return self.combine(torch.cat([token_encodings[lengths.cumsum(0) - 1], mean_encoding], 1))


class RegionReader(nn.Module):
    """Quantizes an encoding of the last token's states at `depths` to a codebook entry."""

    def __init__(
        self, width: int, depths: Sequence[int], hidden: int = 128, unit: bool = True, n_codes: int = 128
    ) -> None:
        super().__init__()
        self.depths = tuple(depths)
        self.size = size = hidden // 4
        self.encoder = nn.Sequential(DepthEncoder(width, len(depths), hidden // 2, size, unit), nn.Linear(size, size))
        self.codebook = Codebook(n_codes, size)

    def compute_codes(self, batch: Batch) -> torch.Tensor:
        """Return the last token's [candidate, size] code, before quantization."""
        return self.encoder(batch.last(self.depths))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the nearest entry, with a straight-through gradient, and the code. Both are [candidate, size]."""
        codes = self.compute_codes(batch)
        return self.codebook.entries[self.codebook.find_nearest(codes)] + (codes - codes.detach()), codes


class Codebook(nn.Module):
    """Each entry is a moving average of the codes assigned to it. Scoring does not change the entries."""

    entries: torch.Tensor
    weights: torch.Tensor
    idle: torch.Tensor

    def __init__(self, n_codes: int, size: int) -> None:
        super().__init__()
        self.register_buffer("entries", torch.zeros(n_codes, size))
        self.register_buffer("weights", torch.ones(n_codes))
        # For each entry, the number of candidates since it was last assigned one.
        self.register_buffer("idle", torch.zeros(n_codes))

    @torch.no_grad()
    def find_nearest(self, codes: torch.Tensor) -> torch.Tensor:
        """Return the [candidate] indices of the entries nearest to [candidate, size] `codes`."""
        # Unlike a matrix product, explicit differences round the same way in any batch.
        return (codes[:, None] - self.entries).square().sum(-1).argmin(1)

    @torch.no_grad()
    def initialize_entries(
        self, codes: torch.Tensor, rng: np.random.Generator, indices: torch.Tensor | None = None
    ) -> None:
        """Set the entries at `indices`, by default all, to random `codes`. Noise separates repeated codes."""
        if indices is None:
            indices = torch.arange(len(self.entries), device=codes.device)
        sampled_codes = codes[
            torch.as_tensor(np.resize(rng.permutation(len(codes)), len(indices)), device=codes.device)
        ]
        noise = torch.as_tensor(rng.standard_normal(sampled_codes.shape, np.float32), device=codes.device)
        self.entries[indices] = sampled_codes + 0.01 * codes.std(0, correction=0) * noise
        self.weights[indices] = 1.0
        self.idle[indices] = 0.0

    @torch.no_grad()
    def update_entries(self, codes: torch.Tensor, decay: float, rng: np.random.Generator) -> None:
        """Update the moving averages with one step's [candidate, size] codes, and reinitialize unused entries."""
        assignments = functional.one_hot(self.find_nearest(codes), len(self.entries)).float()
        assignment_counts = assignments.sum(0)
        weighted_sums = decay * self.weights[:, None] * self.entries + (1 - decay) * assignments.T @ codes
        self.weights.mul_(decay).add_(assignment_counts, alpha=1 - decay)
        self.entries.copy_(weighted_sums / self.weights[:, None])
        self.idle.add_(len(codes)).masked_fill_(assignment_counts > 0, 0)
        # Under uniform assignment, an entry reaches this `idle` threshold with probability 2%.
        self.initialize_entries(codes, rng, indices=torch.nonzero(self.idle >= 4 * len(self.entries))[:, 0])

    def compute_perplexity(self, codes: torch.Tensor) -> float:
        """Return the effective number of entries in use: 1 if the codebook has collapsed."""
        frequencies = torch.bincount(self.find_nearest(codes)) / len(codes)
        return float(torch.special.entr(frequencies).sum().exp())
