"""The cached states of one dataset split: by candidate, as one array, as batches, or as a torch dataset."""

from __future__ import annotations

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from tsplat.cache import quantization
from tsplat.cache.cached_item import CachedCandidate, CachedItem
from tsplat.cache.preview import render_preview
from tsplat.cache.settings import CacheSettings
from tsplat.cache.shard_reader import Shard
from tsplat.cache.state_array import Pooling, StateArray, concatenate_states, gather_candidate_states, validate_pooling
from tsplat.cache.statistics import read_statistic
from tsplat.cache.step_pooling import separate_step_means
from tsplat.data.datasets import DatasetSubset
from tsplat.data.items import Item
from tsplat.data.steps import StepItem, make_step_item
from tsplat.errors import TsplatError
from tsplat.io.buffers import allocate_array
from tsplat.io.hashing import compute_digest
from tsplat.io.threads import map_prefetched
from tsplat.spans import select_steps
from tsplat.tree import NO_STATES, TOKENS, Selection, Tokens, TreeStates

if TYPE_CHECKING:
    from tsplat.cache.batch import Batch
    from tsplat.cache.torch_dataset import CandidateDataset

_MAX_READ_ITEMS = 64
_MAX_READ_VALUES = 2**25
"""`Cache.array` reads at most this many state values at once (64 MiB in float16), or else a single item."""
_PREFETCH_THREAD_COUNT = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class ShardLocation:
    """Where one item is stored: its shard, and its index in that shard."""

    shard: Shard
    index: int
    path_tokens: int
    """The total token count of the item's candidates, each with its question."""
    has_shuffled_choices: bool = False
    """Whether the prompt lists the item's choices in a shuffled order."""
    statistics: Mapping[str, ShardLocation] = field(default_factory=dict, hash=False)
    """By baseline, where its values for this item are stored. `CacheIndex.attach_statistics` sets it."""

    def count_nodes(self, tokens: Tokens) -> int:
        """Return how many of the item's rows of states a read of `tokens` covers."""
        return int(self.shard.row_counts[self.index, TOKENS.index(tokens) :].sum())


@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A sequence of items with their states, which are read on demand. `Workspace.activations` returns one.

    Layer k is the output of block k, from 0, before any final norm. Layer -1 is the model's last layer.
    """

    settings: CacheSettings
    subset: DatasetSubset
    locations: Sequence[ShardLocation]

    @classmethod
    def mix(cls, caches: Sequence[Cache]) -> Cache:
        """Concatenate several datasets of one cache. Raises `TsplatError` if their cache ids differ."""
        cache_ids = sorted({cache.settings.id for cache in caches})
        if len(cache_ids) > 1:
            raise TsplatError(f"caches: expected splits of one cache, got the cache ids {', '.join(cache_ids)}.")
        if len(caches) == 1:
            return caches[0]
        locations = [location for cache in caches for location in cache.locations]
        return cls(caches[0].settings, DatasetSubset.mix([cache.subset for cache in caches]), locations)

    @property
    def items(self) -> Sequence[Item]:
        """The items' texts, labels and metadata. Using them reads no shard."""
        return self.subset.items

    @cached_property
    def path_tokens(self) -> np.ndarray:
        """[item] the total token count of the item's candidates, each with its question."""
        return np.array([location.path_tokens for location in self.locations])

    @property
    def has_shuffled_choices(self) -> bool:
        """Whether the prompt lists choices in a shuffled order, because their order in a dataset predicts the label."""
        return any(location.has_shuffled_choices for location in self.locations)

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        """Each item's index, by item id and by `source_id` where that is unique."""
        source_id_counts = Counter(item.source_id for item in self.items)
        index_by_id = {}
        for index, item in enumerate(self.items):
            if item.source_id and source_id_counts[item.source_id] == 1:
                index_by_id[item.source_id] = index
            index_by_id[item.id] = index
        return index_by_id

    def __repr__(self) -> str:
        return f"<Cache of {len(self):,} {self.subset.dataset} {self.subset.split} items; {self.settings}>"

    def _repr_html_(self) -> str:
        return render_preview(self.settings, self.subset)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[CachedItem]:
        return map(self._read_item, range(len(self)))

    @overload
    def __getitem__(self, key: int | str) -> CachedItem: ...

    @overload
    def __getitem__(self, key: slice | list[int] | list[str] | range | np.ndarray) -> Cache: ...

    def __getitem__(self, key: int | str | slice | list[int] | list[str] | range | np.ndarray) -> CachedItem | Cache:
        """Return the item at an index or id, or a `Cache` of the items in a slice, list or boolean mask.

        Raises:
            IndexError: An index is out of range, or a mask's length is not the item count.
            KeyError: No item has the id.
        """
        if isinstance(key, slice):
            return self._take_items(range(len(self))[key])
        keys = np.asarray(key)
        if keys.ndim == 0:
            return self._read_item(self._resolve_index(keys.item()))
        if keys.dtype == bool:
            if keys.shape != (len(self),):
                raise IndexError(f"mask: expected the shape ({len(self)},), got {keys.shape}")
            keys = np.flatnonzero(keys)
        return self._take_items([self._resolve_index(element) for element in keys.tolist()])

    def _resolve_index(self, key: int | str) -> int:
        if isinstance(key, str):
            return self._index_by_id[key]
        index = operator.index(key)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a cache of {len(self)} items")
        return index % len(self)

    def _take_items(self, indices: Sequence[int]) -> Cache:
        items = [self.items[index] for index in indices]
        # A subset's id hashes its version and item count, so the original version would identify a `limit` sample.
        version = compute_digest(self.subset.id, [item.id for item in items])
        subset = replace(self.subset, version=version, items=items, components=())
        return Cache(self.settings, subset, [self.locations[index] for index in indices])

    def _read_item(self, index: int) -> CachedItem:
        item = self.items[index]
        tree_states = self.read([index], NO_STATES)
        (tree,), (logprobs,) = tree_states.trees, tree_states.logprobs
        candidates = []
        for candidate_index, (text, path) in enumerate(zip(item.candidates, tree.paths, strict=True)):
            answer_start = int(tree.answer_starts[candidate_index])
            answer_logprobs = logprobs[tree.get_answer_nodes(candidate_index)]
            candidates.append(
                CachedCandidate(text, tree.token_ids[path], answer_start, answer_logprobs, self, index, candidate_index)
            )
        return CachedItem(
            item.id, item.context, item.label, candidates, item.source_id, item.labels, item.sample_counts
        )

    def select(self, tokens: Tokens | None, layers: Iterable[int] | None) -> Selection:
        """Return the selection of `tokens` and `layers`, with non-negative layers. None means all that are stored.

        Raises:
            TsplatError: An argument is invalid, or the cache does not store the selection.
        """
        stored_selection = self.settings.selection
        if layers is None and stored_selection.layers:
            layers = stored_selection.layers
        selection = Selection.validate(tokens or stored_selection.tokens, layers, self.settings.n_layers)
        if not stored_selection.covers(selection):
            raise TsplatError(
                f"Cache {self.settings.id} keeps {self.settings.describe_states()}, but the request is for {selection}."
            )
        return selection

    def count_bytes(self, selection: Selection) -> int:
        """Return the number of bytes of states that one pass over `selection` reads."""
        if not selection.layers:
            return 0
        positions, width = self.settings.get_stored_positions(selection.resolve_layers(self.settings.n_layers).layers)
        byte_counts = (
            location.count_nodes(selection.tokens) * location.shard.dtype.itemsize for location in self.locations
        )
        return len(positions) * width * sum(byte_counts)

    def read(self, indices: Sequence[int], selection: Selection) -> TreeStates:
        """Return the token trees of the items at `indices`, with their states for `selection`.

        Raises:
            TsplatError: The cache does not store `selection`.
            CorruptShardError: A file does not match its checksum.
        """
        n_layers = self.settings.n_layers
        selection = selection.resolve_layers(n_layers)
        locations = [self.locations[index] for index in indices]
        trees, logprobs = zip(*(location.shard.read_tree(location.index) for location in locations), strict=True)
        states = self._read_states(locations, selection)
        tree_states = TreeStates(trees, selection, states, logprobs, n_layers, statistics=_read_statistics(locations))
        if self.settings.is_pooled and selection.tokens == "answer":
            tree_states = separate_step_means(tree_states, states)
        if self.is_step_view:
            return select_steps(tree_states, [cast(StepItem, self.items[index]).step_counts for index in indices])
        return tree_states

    @property
    def is_step_view(self) -> bool:
        """Whether this is a result of `view_steps`."""
        return bool(self.items) and isinstance(self.items[0], StepItem)

    def view_steps(self, labelled_only: bool = True) -> Cache:
        """Return this cache with each step of each solution as a candidate, whose question includes the earlier steps.

        Args:
            labelled_only: Whether to end each solution at its first error, after which steps have no label.

        Raises:
            TsplatError: The items have no steps, or the cache's prompt has text after the answer.
        """
        if not self.has_steps:
            raise TsplatError(f"Expected step-labelled solutions and a prompt that ends in the answer, got {self!r}.")
        items = [make_step_item(item, labelled_only) for item in self.items]
        return replace(self, subset=replace(self.subset, items=items))

    @property
    def has_steps(self) -> bool:
        """Whether `view_steps` is possible."""
        return self.subset.has_steps and not self.settings.parsed_template.suffix

    def _read_states(self, locations: Sequence[ShardLocation], selection: Selection) -> np.ndarray:
        """Return the [layer, node, width] states of the items at `locations`, concatenated along the node axis."""
        settings = self.settings
        if not selection.layers:
            return np.empty((0, 0, settings.width), np.float16)
        positions, width = settings.get_stored_positions(self.select(selection.tokens, selection.layers).layers)
        offsets = np.cumsum([0, *(location.count_nodes(selection.tokens) for location in locations)])
        indices_by_shard = defaultdict(list)
        for index, location in enumerate(locations):
            indices_by_shard[location.shard].append(index)
        dtype = np.result_type(*{shard.dtype for shard in indices_by_shard})
        states = allocate_array((len(positions), offsets[-1], width), dtype)
        for shard, indices in indices_by_shard.items():
            shard_indices = [locations[index].index for index in indices]
            outputs = [states[:, offsets[index] : offsets[index + 1]] for index in indices]
            if shard.dtype == dtype:
                shard.read_states(shard_indices, selection.tokens, positions, outputs)
                continue
            # This shard is float16, and another one is float32 because its values exceed that range.
            buffers = [np.empty(output.shape, shard.dtype) for output in outputs]
            shard.read_states(shard_indices, selection.tokens, positions, buffers)
            for output, buffer in zip(outputs, buffers, strict=True):
                output[:] = buffer
        if settings.bits == 8:
            layer_positions = [settings.layers.index(layer) for layer in selection.layers]
            return quantization.decode(states, settings.width, layer_positions)
        return states

    def array(
        self,
        tokens: Tokens | None = None,
        layers: Iterable[int] | None = None,
        dtype: DTypeLike = np.float32,
        *,
        pooling: Pooling | None = None,
    ) -> StateArray:
        """Read every candidate's states into one array.

        Args:
            tokens: "all", "answer" or "last". The default is "last", or "all" with `pooling`.
            layers: Layer indices. Negative ones count from the model's end. None means all stored layers.
            dtype: The floating-point type of the states. Norms and squares can overflow in float16.
            pooling: "mean" averages each candidate's `tokens` in float32. Only the means accumulate in memory.

        Returns:
            [row, layer, width] states with their labels: a row for each token, or with `pooling` for each candidate.

        Raises:
            TsplatError: An argument is invalid, the cache lacks the selection, or `dtype` cannot represent the states.
        """
        selection = self.select(validate_pooling(tokens, pooling), layers)
        if self.settings.is_pooled and selection.tokens != "last":
            raise TsplatError(
                f"Cache {self.settings.id} keeps {self.settings.describe_states()}, so it has only last tokens."
            )
        chunks = [np.empty((0, len(selection.layers), self.settings.width), np.float16)]
        row_counts: list[int] = []
        for indices in self._partition_items(selection):
            if selection.tokens == "last" and not self.is_step_view:
                chunks.append(self._read_last_states(indices, selection))
                row_counts += [1] * len(chunks[-1])
            else:
                candidate_states = gather_candidate_states(self.read(indices, selection), pooling)
                chunks += candidate_states
                row_counts += map(len, candidate_states)

        candidate_counts = [len(item.candidates) for item in self.items]
        item_indices = np.repeat(np.arange(len(self)), candidate_counts).repeat(row_counts)
        candidates = np.array(
            [index for candidate_count in candidate_counts for index in range(candidate_count)], int
        ).repeat(row_counts)
        return StateArray(
            states=concatenate_states(chunks, dtype),
            labels=np.array([label for item in self.items for label in item.labels], bool).repeat(row_counts),
            item_ids=np.array([item.id for item in self.items], str)[item_indices],
            candidates=candidates,
        )

    def _partition_items(self, selection: Selection) -> Iterator[list[int]]:
        """Yield consecutive item indices, in groups within `_MAX_READ_ITEMS` and `_MAX_READ_VALUES`."""
        positions, width = self.settings.get_stored_positions(selection.layers)
        indices: list[int] = []
        total_value_count = 0
        for index, location in enumerate(self.locations):
            value_count = location.count_nodes(selection.tokens) * len(positions) * width
            if indices and (len(indices) == _MAX_READ_ITEMS or total_value_count + value_count > _MAX_READ_VALUES):
                yield indices
                indices = []
                total_value_count = 0
            indices.append(index)
            total_value_count += value_count
        if indices:
            yield indices

    def _read_last_states(self, indices: Sequence[int], selection: Selection) -> np.ndarray:
        """Return [candidate, layer, width]. Skips the token trees, which can be larger than one layer's states."""
        locations = [self.locations[index] for index in indices]
        rows = []
        offset = 0
        for location in locations:
            question_count, answer_count, last_count, _ = location.shard.counts[location.index]
            last_nodes = location.shard.get_candidates(location.index)[:, 0]
            rows.append(last_nodes + (offset - question_count - answer_count))
            offset += last_count
        return self._read_states(locations, selection).swapaxes(0, 1)[np.concatenate(rows)]

    def batches(
        self, size: int, seed: int | None = None, tokens: Tokens | None = None, layers: Iterable[int] | None = None
    ) -> Iterator[Batch]:
        """Iterate once over the items in torch batches, which threads prefetch.

        Args:
            size: The number of items in a batch. The last batch may be smaller.
            seed: Shuffles the items. None keeps their order.
            tokens: "all", "answer" or "last". None means all stored tokens.
            layers: As in `array`.

        Raises:
            TsplatError: An argument is invalid, or the cache lacks the selection.
        """
        from tsplat.cache.batch import read_batch

        if size < 1:
            raise TsplatError(f"size: expected at least 1 item per batch, got {size}.")
        selection = self.select(tokens, layers)
        order = np.arange(len(self)) if seed is None else np.random.default_rng(seed).permutation(len(self))
        return map_prefetched(
            lambda indices: read_batch(self, indices, selection, "cpu"),
            batched(order.tolist(), size),
            _PREFETCH_THREAD_COUNT,
        )

    def to_dataset(
        self, tokens: Tokens | None = None, layers: Iterable[int] | None = None, *, pooling: Pooling | None = None
    ) -> CandidateDataset:
        """Return a `torch.utils.data.Dataset` with one sample for each candidate, which reads states on demand.

        The arguments and errors are those of `array`.
        """
        from tsplat.cache.torch_dataset import CandidateDataset

        return CandidateDataset(self, self.select(validate_pooling(tokens, pooling), layers), pooling)


def _read_statistics(locations: Sequence[ShardLocation]) -> dict[str, np.ndarray]:
    """Return the [candidate] values of each baseline that is attached to all of `locations`."""
    statistics = {}
    for baseline in set.intersection(*(set(location.statistics) for location in locations)):
        sources = [location.statistics[baseline] for location in locations]
        statistics[baseline] = np.concatenate(
            [read_statistic(baseline, source.shard, source.index) for source in sources]
        )
    return statistics
