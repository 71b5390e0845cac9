"""Keeps the states that are read from a cache in memory, so that later passes read no storage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tsplat.cache.cache import Cache
from tsplat.cache.shard_reader import Shard
from tsplat.io.timings import measure_phase
from tsplat.tree import TOKENS, Selection, Tokens


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidentShard(Shard):
    """Reads an item's `tokens` at the stored `positions` on its first use, and serves any part of them from memory."""

    tokens: Tokens
    positions: Sequence[int]
    _item_states: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def read_states(
        self,
        item_indices: Sequence[int],
        tokens: Tokens,
        positions: Sequence[int],
        output_buffers: Sequence[np.ndarray],
    ) -> None:
        if TOKENS.index(tokens) < TOKENS.index(self.tokens) or not set(positions) <= set(self.positions):
            super().read_states(item_indices, tokens, positions, output_buffers)
            return
        width = output_buffers[0].shape[2]
        node_counts = self.row_counts[:, TOKENS.index(self.tokens) :].sum(1)
        if new_states := {
            item: np.empty((len(self.positions), node_counts[item], width), self.dtype)
            for item in item_indices
            if item not in self._item_states
        }:
            super().read_states(list(new_states), self.tokens, self.positions, list(new_states.values()))
            self._item_states.update(new_states)
        resident_indices = [self.positions.index(position) for position in positions]
        with measure_phase("transfer"):
            for item, output in zip(item_indices, output_buffers, strict=True):
                # Every token selection is a suffix of an item's nodes.
                item_states = self._item_states[item][:, -output.shape[1] :]
                for layer_output, resident_index in zip(output, resident_indices, strict=True):
                    layer_output[:] = item_states[resident_index]


def keep_in_memory(cache: Cache, selection: Selection) -> Cache:
    """Return a copy of `cache` that reads `selection` only once, and holds up to `count_bytes(selection)` bytes."""
    positions, _ = cache.settings.get_stored_positions(selection.resolve_layers(cache.settings.n_layers).layers)
    resident_shards = {
        shard: ResidentShard(
            shard.storage,
            shard.settings,
            shard.path,
            shard.manifest,
            shard.local_cache,
            tokens=selection.tokens,
            positions=positions,
        )
        for shard in {location.shard for location in cache.locations}
    }
    return replace(
        cache, locations=[replace(location, shard=resident_shards[location.shard]) for location in cache.locations]
    )
