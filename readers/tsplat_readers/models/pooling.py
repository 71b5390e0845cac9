"""Reduces a candidate's token states to one vector for each layer, for one batch or for a whole split."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Literal, Self

import numpy as np
import torch
from torch.nn import functional

from tsplat.cache.batch import Batch, BatchSource
from tsplat.cache.memory_budget import get_memory_budget
from tsplat.data.items import Item
from tsplat.tree import NO_STATES, Selection, TokenTree, TreeStates
from tsplat_readers.metric import count_candidates
from tsplat_readers.scorer import map_batches, split_into_batches

Pooling = Literal["last", "unit-last", "unit-mean"]
"""The last token's state, that state at unit length, or the mean of the answer's unit-length states."""

_CHUNK_VALUES = 2**24
_MAX_RESIDENT_VALUES = 2**26
"""A solver keeps up to this many values (256 MB) between its passes without reserving them from the memory budget."""
_MAX_RESIDENT_GPU_VALUES = 2**29


@dataclass(frozen=True)
class PooledSelection:
    """The vectors that a method reads for a candidate: each of `poolings` at each of `layers`, which may repeat."""

    poolings: tuple[Pooling, ...]
    layers: tuple[int, ...]
    width: int

    @property
    def needs(self) -> Selection:
        """The states from which the vectors are computed."""
        return Selection("answer" if "unit-mean" in self.poolings else "last", tuple(sorted(set(self.layers))))

    @property
    def value_count(self) -> int:
        """The number of float32 values for one candidate."""
        return len(self.poolings) * len(self.layers) * self.width


@dataclass(frozen=True, eq=False, kw_only=True)
class PooledBatch(Batch):
    """Items with their token trees, log-probabilities and pooled states, but no token states."""

    pooled_selection: PooledSelection
    pooled_states: torch.Tensor
    """[candidate, pooling, layer, width] in float32."""

    @classmethod
    def from_trees(
        cls,
        items: Sequence[Item],
        trees: Sequence[TokenTree],
        logprobs: Sequence[np.ndarray],
        selection: PooledSelection,
        pooled_states: torch.Tensor,
    ) -> Self:
        """Return a batch on the device of `pooled_states`. `trees` and `logprobs` are as in `TreeStates`."""
        tree_states = TreeStates(trees, NO_STATES, np.empty((0, 0, selection.width), np.float16), logprobs)
        return cls(items, tree_states, pooled_states.device, pooled_selection=selection, pooled_states=pooled_states)


def pool_states(batch: Batch, selection: PooledSelection) -> torch.Tensor:
    """Return [candidate, pooling, layer, width] in float32. Raises `TsplatError` if `batch` lacks the states."""
    if isinstance(batch, PooledBatch) and batch.pooled_selection == selection:
        return batch.pooled_states
    return torch.stack([_apply_pooling(batch, pooling, selection.layers) for pooling in selection.poolings], 1)


def _apply_pooling(batch: Batch, pooling: Pooling, layers: Sequence[int]) -> torch.Tensor:
    if pooling == "last":
        return batch.last(layers)
    if pooling == "unit-last":
        return functional.normalize(batch.last(layers), dim=-1)
    if batch.trees.step_means is not None:
        return _combine_step_means(batch, batch.trees.step_means, layers)
    spans = batch.trees.rows("answer")
    # Spans may overlap, so each state is normalized once and no span's states are copied.
    rows, row_indices = np.unique(np.concatenate(spans), return_inverse=True)
    unit_states = functional.normalize(batch.tokens(rows, layers), dim=-1)
    offsets = batch.tensor(np.cumsum([0, *map(len, spans[:-1])]))
    means = functional.embedding_bag(batch.tensor(row_indices), unit_states.flatten(1), offsets, mode="mean")
    return means.unflatten(1, unit_states.shape[1:])


def _combine_step_means(batch: Batch, step_means: np.ndarray, layers: Sequence[int]) -> torch.Tensor:
    """Return each candidate's [candidate, layer, width] mean over its tokens, from [layer, step, width] means."""
    step_lengths = [
        tree.get_step_lengths(candidate) for tree in batch.trees.trees for candidate in range(len(tree.last_nodes))
    ]
    weights = batch.tensor([length / sum(lengths) for lengths in step_lengths for length in lengths])
    positions = [batch.trees.selection.layers.index(layer) for layer in layers]
    means = batch.tensor(step_means[positions]).float().transpose(0, 1)
    return torch.segment_reduce(
        means * weights.float()[:, None, None], "sum", lengths=batch.tensor(list(map(len, step_lengths)))
    )


def read_pooled_batch(
    source: BatchSource, indices: Sequence[int], selection: PooledSelection, device: torch.device
) -> PooledBatch:
    """Read and pool the items at `indices`. Only a few batches of their token states are in memory at once."""

    def pool_batch(batch: Batch) -> tuple:
        return batch.trees.trees, batch.trees.logprobs, pool_states(batch, selection)

    items = [source.items[index] for index in indices]
    shape = (count_candidates(items).sum(), len(selection.poolings), len(selection.layers), selection.width)
    pooled_states = torch.empty(shape, device=device)
    trees, logprobs, offset = [], [], 0
    batches = split_into_batches(source, indices, selection.needs, device)
    for batch_trees, batch_logprobs, states in map_batches(pool_batch, source, batches, selection.needs, device):
        trees += batch_trees
        logprobs += batch_logprobs
        pooled_states[offset : offset + len(states)] = states
        offset += len(states)
    return PooledBatch.from_trees(items, trees, logprobs, selection, pooled_states)


@dataclass(frozen=True)
class PooledChunks:
    """A split as consecutive batches of about `_CHUNK_VALUES` pooled values. Each iteration reads the source."""

    source: BatchSource
    selection: PooledSelection
    device: torch.device

    def __iter__(self) -> Iterator[PooledBatch]:
        items = self.source.items
        item_value_count = self.selection.value_count * int(count_candidates(items).max())
        for indices in batched(range(len(items)), max(1, _CHUNK_VALUES // item_value_count)):
            yield read_pooled_batch(self.source, indices, self.selection, self.device)


def split_layers(source: BatchSource, selection: PooledSelection) -> list[PooledSelection]:
    """Split `selection` into groups of layers whose values over `source` fit one chunk, or else into single layers."""
    layer_value_count = int(count_candidates(source.items).sum()) * len(selection.poolings) * selection.width
    layer_groups = batched(selection.layers, max(1, _CHUNK_VALUES // layer_value_count))
    return [replace(selection, layers=layers) for layers in layer_groups]


@contextmanager
def hold_chunks(
    source: BatchSource, selection: PooledSelection, device: torch.device
) -> Iterator[Iterable[PooledBatch]]:
    """Yield the chunks of `source` for a solver that makes several passes.

    They are read once if they are small or fit the memory budget, and otherwise on each pass.
    """
    chunks = PooledChunks(source, selection, device)
    value_count = int(count_candidates(source.items).sum()) * selection.value_count
    byte_count = value_count * torch.float32.itemsize
    is_small = value_count <= (_MAX_RESIDENT_VALUES if device.type == "cpu" else _MAX_RESIDENT_GPU_VALUES)
    is_reserved = not is_small and device.type == "cpu" and get_memory_budget().try_reserve(byte_count)
    resident_chunks: list[PooledBatch] = []
    try:
        if is_small or is_reserved:
            resident_chunks += chunks
        yield resident_chunks or chunks
    finally:
        resident_chunks.clear()
        if is_reserved:
            get_memory_budget().release(byte_count)
