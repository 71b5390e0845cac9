"""Reads items once, and gives each of several runs the batches that it would read alone."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice
from operator import or_

import numpy as np
import torch

from tsplat.cache.batch import Batch, BatchSource
from tsplat.data.items import Item
from tsplat.tree import NO_STATES, Selection, TreeStates
from tsplat_readers.models.pooling import PooledSelection
from tsplat_readers.scorer import prefetch_batches, split_into_batches
from tsplat_readers.training.pooled_memory import load_pooled_split


def shuffle_into_steps(items: Sequence[Item], step_items: int, rng: np.random.Generator) -> list[list[int]]:
    """Return the item indices of each step of one epoch. The order of `items` does not affect which items those are."""
    id_order = np.argsort([item.id for item in items])
    order = id_order[rng.permutation(len(items))].tolist()
    return [order[start : start + step_items] for start in range(0, len(order), step_items)]


@dataclass(frozen=True)
class BatchRequest:
    """The selection that one run reads, and its access mode."""

    selection: Selection
    is_read_only: bool
    """Whether the run leaves its batches unmodified. If not, it gets copies."""
    pooled_selection: PooledSelection | None = None
    """If these pooled states fit the memory budget, the run gets them from memory and needs no read."""


class BatchLoader:
    """One prefetched pass over `segments` of item indices, such as an epoch's steps. No batch spans two segments.

    It reads the union of the requests' selections. Batch boundaries depend on the selection and affect rounding, so
    a run with a smaller selection gets its own batches, assembled from those that were read.
    """

    def __init__(
        self,
        source: BatchSource,
        segments: Sequence[Sequence[int]],
        requests: Sequence[BatchRequest],
        device: torch.device,
        max_items: int,
    ) -> None:
        self._source = source
        self._segments = segments
        self._requests = requests
        self._device = device
        self._max_items = max_items
        self._pooled_splits = {
            index: split
            for index, request in enumerate(requests)
            if request.pooled_selection and (split := load_pooled_split(source, request.pooled_selection, device))
        }
        selections = [request.selection for index, request in enumerate(requests) if index not in self._pooled_splits]
        self._selection = reduce(or_, dict.fromkeys(selections or [NO_STATES]))
        self._batch_indices = [
            self._split_segment(segment, self._selection) if selections else [] for segment in segments
        ]
        # Prefetching continues across segments, so that the device does not wait at the start of each.
        self._batches = prefetch_batches(source, chain.from_iterable(self._batch_indices), self._selection, device)

    def close(self) -> None:
        """Stop the reading threads."""
        self._batches.close()

    def load_segment(self, segment_index: int) -> Iterator[tuple[int, Batch]]:
        """Yield a request's index with each of its batches, in order. Segments must be consumed in order."""
        consumers: dict[Selection | int, list[int]] = {}
        for index, request in enumerate(self._requests):
            if split := self._pooled_splits.get(index):
                for indices in self._split_segment(self._segments[segment_index], request.selection):
                    yield index, split.build_batch(indices, self._device)
                continue
            can_share = request.is_read_only or len(self._requests) == 1
            consumers.setdefault(request.selection if can_share else index, []).append(index)
        direct_consumers = consumers.pop(self._selection, [])
        assemblers = []
        for request_indices in consumers.values():
            selection = self._requests[request_indices[0]].selection
            batch_indices = self._split_segment(self._segments[segment_index], selection)
            assemblers.append((_BatchAssembler(selection, batch_indices), request_indices))

        for batch in islice(self._batches, len(self._batch_indices[segment_index])):
            yield from ((index, batch) for index in direct_consumers)
            for assembler, request_indices in assemblers:
                for assembled_batch in assembler.add_batch(batch):
                    yield from ((index, assembled_batch) for index in request_indices)

    def _split_segment(self, segment: Sequence[int], selection: Selection) -> list[list[int]]:
        return split_into_batches(self._source, segment, selection, self._device, self._max_items)


class _BatchAssembler:
    """Copies one selection out of a stream of batches, into batches with the sizes of `batch_indices`."""

    def __init__(self, selection: Selection, batch_indices: Sequence[Sequence[int]]) -> None:
        self._selection = selection
        self._remaining_sizes = deque(map(len, batch_indices))
        self._buffered_items: list[tuple] = []
        """Each buffered item, with its tree, its [layer, node, width] states and its log-probabilities."""

    def add_batch(self, batch: Batch) -> Iterator[Batch]:
        """Buffer the items of `batch`, and yield each batch that they complete."""
        states = batch.trees
        layer_indices = [states.selection.layers.index(layer) for layer in self._selection.layers]
        for item, tree, end, logprobs in zip(
            batch.items, states.trees, states.starts[1:], states.logprobs, strict=True
        ):
            # Every token selection is a suffix of a tree's nodes.
            node_count = len(tree) - tree.get_first_node(self._selection.tokens)
            item_states = states.by_layer[layer_indices, end - node_count : end]
            self._buffered_items.append((item, tree, item_states, logprobs.copy()))
            if len(self._buffered_items) == self._remaining_sizes[0]:
                self._remaining_sizes.popleft()
                yield self._flush_items(batch.device)

    def _flush_items(self, device: torch.device | str) -> Batch:
        items, trees, item_states, logprobs = zip(*self._buffered_items, strict=True)
        self._buffered_items = []
        by_layer = np.ascontiguousarray(np.concatenate(item_states, axis=1))
        return Batch(list(items), TreeStates(trees, self._selection, by_layer, logprobs), device)
