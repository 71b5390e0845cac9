"""Keeps a split's pooled states in memory, so that all epochs and seeds share one read and one pooling."""

import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from tsplat.cache.batch import Batch, BatchSource
from tsplat.cache.memory_budget import get_memory_budget
from tsplat.tree import TokenTree
from tsplat_readers.learner import Learner
from tsplat_readers.metric import count_candidates
from tsplat_readers.models.pooling import PooledBatch, PooledChunks, PooledSelection
from tsplat_readers.scorer import Scorer, map_batches, map_parallel, split_into_batches

_TREE_BYTES_PER_TOKEN = 20
"""A token's id, parent and log-probability, and its index in a candidate's path."""


class PooledLearner(Learner):
    """A learner that reads states only through `pool_states(batch, self.pooled_needs)`."""

    pooled_needs: PooledSelection


def get_pooled_needs(scorer: Scorer) -> PooledSelection | None:
    """Return the pooled states that may replace the token states in `scorer`'s training batches, if any."""
    return scorer.pooled_needs if isinstance(scorer, PooledLearner) and scorer.is_pure else None


def count_pooled_bytes(source: BatchSource, selection: PooledSelection) -> int:
    """Return the bytes that a `PooledSplit` reserves from the memory budget."""
    value_count = int(count_candidates(source.items).sum()) * selection.value_count
    return value_count * torch.float32.itemsize + _TREE_BYTES_PER_TOKEN * int(source.path_tokens.sum())


class PooledSplit:
    """The pooled states of all of a source's items, in host memory. It holds no reference to the source."""

    def __init__(self, source: BatchSource, selection: PooledSelection, device: torch.device) -> None:
        self._items, self._selection = source.items, selection
        self._trees: list[TokenTree] = []
        self._logprobs: list[np.ndarray] = []
        self._item_states: list[torch.Tensor] = []
        for chunk in PooledChunks(source, selection, device):
            self._trees += chunk.trees.trees
            self._logprobs += chunk.trees.logprobs
            self._item_states += chunk.pooled_states.cpu().split(count_candidates(chunk.items).tolist())

    def build_batch(self, indices: Sequence[int], device: torch.device) -> PooledBatch:
        """Return the items at `indices`, with a copy of their pooled states on `device`."""
        return PooledBatch.from_trees(
            [self._items[index] for index in indices],
            [self._trees[index] for index in indices],
            [self._logprobs[index] for index in indices],
            self._selection,
            torch.cat([self._item_states[index] for index in indices]).to(device),
        )


# Keyed by `id(source)`, since a source need not be hashable.
_POOLED_SPLITS: dict[int, dict[PooledSelection, PooledSplit]] = {}


def load_pooled_split(source: BatchSource, selection: PooledSelection, device: torch.device) -> PooledSplit | None:
    """Return the pooled states of `source`, which are read on the first call, or None if they exceed the budget.

    They stay in memory until `source` is garbage-collected or passed to `discard_pooled_splits`. Its states and items
    must not change until then.
    """
    if id(source) not in _POOLED_SPLITS:
        _POOLED_SPLITS[id(source)] = {}
        weakref.finalize(source, _POOLED_SPLITS.pop, id(source))
    splits = _POOLED_SPLITS[id(source)]
    if selection not in splits:
        budget, byte_count = get_memory_budget(), count_pooled_bytes(source, selection)
        if not budget.try_reserve(byte_count):
            return None
        try:
            splits[selection] = PooledSplit(source, selection, device)
        except BaseException:
            budget.release(byte_count)
            raise
        weakref.finalize(splits[selection], budget.release, byte_count)
    return splits[selection]


def discard_pooled_splits(source: BatchSource) -> None:
    """Free the pooled states of `source`, which returns their bytes to the memory budget."""
    _POOLED_SPLITS.get(id(source), {}).clear()


def map_pooled_batches[Result](
    function: Callable[[Batch], Result], source: BatchSource, selection: PooledSelection, device: torch.device
) -> Iterator[Result]:
    """Apply `function` to all of `source` in order. The batches are the same whether they are in memory or read."""
    batches = split_into_batches(source, range(len(source.items)), selection.needs, device)
    if split := load_pooled_split(source, selection, device):
        return map_parallel(lambda indices: function(split.build_batch(indices, device)), batches, device)
    return map_batches(function, source, batches, selection.needs, device)
