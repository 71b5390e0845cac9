"""The motion reader: a two-layer bidirectional LSTM over the displacements between layers."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from tsplat.cache.batch import Batch
from tsplat_readers.kernels.lstm import project_inputs, run_lstm
from tsplat_readers.models.standardization import Standardizer

_MAX_DEVIATIONS = 4.0
"""The clipping threshold. A sequence's first token has displacements hundreds of times larger than the others."""
_SATURATION_THRESHOLD = 4.0
"""Beyond this input, a sigmoid has less than a tenth of its maximum slope."""
_SATURATION_STRIDE = 16
"""Saturation is estimated from every n-th displacement."""


@dataclass
class _CachedDisplacements:
    lock: threading.Lock = field(default_factory=threading.Lock)
    values: torch.Tensor | None = None


_displacement_cache: WeakKeyDictionary[Batch, _CachedDisplacements] = WeakKeyDictionary()


def compute_displacements(batch: Batch) -> torch.Tensor:
    """Return the [node, layer - 1, width] differences between consecutive layers in float32, layer-major in memory."""
    states = batch.states.transpose(0, 1)
    return states[1:].to(torch.float32, copy=True).sub_(states[:-1]).transpose(0, 1)


def get_displacements(batch: Batch) -> torch.Tensor:
    """Return `compute_displacements(batch)`, computed once for all readers of `batch`. Callers must not modify it."""
    entry = _displacement_cache.setdefault(batch, _CachedDisplacements())
    with entry.lock:
        if entry.values is None:
            entry.values = compute_displacements(batch)
        return entry.values


class MotionReader(nn.Module):
    """Equal to running `self.lstm` on each candidate alone, but it projects a shared token's displacements once."""

    def __init__(self, n_layers: int, width: int, hidden: int = 128, unit: bool = False) -> None:
        super().__init__()
        self.unit = unit
        self.standardizer = Standardizer(n_layers - 1, width)
        self.lstm = nn.LSTM(width, hidden, num_layers=2, bidirectional=True)
        self.size = 2 * hidden

    def fit_standardizer(self, batches: Iterable[Batch], norm: float) -> None:
        """Scale each layer's displacements to the root mean square `norm`, from the tokens of `batches`."""
        self.standardizer.fit_statistics(map(self._read_inputs, batches), norm, _MAX_DEVIATIONS)

    def forward(self, batch: Batch, injected_gates: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the LSTM over each candidate's displacements.

        Args:
            batch: It must hold every token and layer.
            injected_gates: [candidate, 8 hidden], added to the first layer's gates at every step.

        Returns:
            The top layer's two final states, [candidate, 2 hidden], and the scalar fraction of the first layer's
            gates that the displacements saturate.
        """
        inputs = self.standardizer(self._read_inputs(batch)).transpose(0, 1)
        n_steps, n_nodes, _ = inputs.shape
        # A candidate's sequence is ordered by token, then by layer.
        sequences = [(path[:, None] + n_nodes * np.arange(n_steps)).ravel() for path in batch.trees.rows("all")]
        projections = project_inputs(self.lstm, inputs.flatten(0, 1), 0)
        saturation = self._compute_saturation(projections)
        if injected_gates is not None:
            lengths, rows = list(map(len, sequences)), np.concatenate(sequences)
            gate_offsets = injected_gates.repeat_interleave(batch.tensor(lengths), 0).chunk(2, 1)
            projections = [
                projection[batch.tensor(rows)] + offset
                for projection, offset in zip(projections, gate_offsets, strict=True)
            ]
            sequences = np.split(np.arange(len(rows)), np.cumsum(lengths)[:-1])
        return run_lstm(self.lstm, projections, sequences), saturation

    def _read_inputs(self, batch: Batch) -> torch.Tensor:
        displacements = get_displacements(batch)
        return nn.functional.normalize(displacements, dim=-1) if self.unit else displacements

    @torch.no_grad()
    def _compute_saturation(self, projections: list[torch.Tensor]) -> torch.Tensor:
        """Return the fraction of the gate inputs in `projections`, without their biases, beyond the threshold."""
        biases = [
            getattr(self.lstm, f"bias_ih_l0{direction}") + getattr(self.lstm, f"bias_hh_l0{direction}")
            for direction in ("", "_reverse")
        ]
        gate_inputs = torch.stack([projection[::_SATURATION_STRIDE] for projection in projections], 1)
        return ((gate_inputs - torch.stack(biases)).abs() > _SATURATION_THRESHOLD).float().mean()
