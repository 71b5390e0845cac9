"""Reads one shard, by byte ranges, and verifies every byte that it reads.

The zarr package reads entire chunks and returns zeros for a missing one. Training needs single items in random order
and an error for any corruption, so this module reads the uncompressed chunks directly.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from tsplat.cache.local_shard_cache import LocalShardCache
from tsplat.cache.settings import CacheSettings
from tsplat.errors import CorruptShardError
from tsplat.io.crc_combination import CrcCombiner
from tsplat.io.hashing import compute_crc32c, compute_crc32c_batch
from tsplat.io.storage import Storage
from tsplat.tree import TOKENS, Tokens, TokenTree

STATES_FILE = "states/c.0.0.0"
CRC_BYTES = 4


def format_chunk_path(name: str, dimension_count: int) -> str:
    """Return the path, within a shard, of the only chunk of the array `name`."""
    indices = ".".join(["0"] * dimension_count)
    return f"{name}/c.{indices}"


def compute_block_rows(counts: np.ndarray, tokens: Tokens) -> np.ndarray:
    """Return the [item, part, (start, end)] rows of `states`, for a shard's `counts` and its cache's `tokens`.

    A block is one part of one item. Every item's question and answer blocks come first, then every item's last block.
    """
    sizes = counts[:, :3] * (np.arange(3) >= TOKENS.index(tokens))
    inner_ends = sizes[:, :2].cumsum().reshape(-1, 2)
    ends = np.column_stack([inner_ends, inner_ends[-1, -1] + sizes[:, 2].cumsum()])
    return np.stack([ends - sizes, ends], -1)


@dataclass(frozen=True, eq=False)
class Shard:
    """One published shard. A member that reads a missing, truncated or altered file raises `CorruptShardError`."""

    storage: Storage
    settings: CacheSettings
    path: str
    manifest: dict[str, tuple[int, int]]
    """Each file's size and CRC-32C, from the shard's record."""
    local_cache: LocalShardCache | None = None
    _item_checksums: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def read_tree(self, item: int) -> tuple[TokenTree, np.ndarray]:
        """Return the tree of the item at index `item`, and its [node] log-probabilities."""
        nodes = slice(*self._node_starts[item : item + 2])
        token_ids, parents = self._nodes[nodes].T
        part_sizes = tuple(self.counts[item, :3].tolist())
        tree = TokenTree(token_ids, parents, part_sizes, *self.get_candidates(item).T)
        if format_chunk_path("steps", 2) in self.manifest:
            step_lengths = self._step_lengths[slice(*self._candidate_starts[item : item + 2])]
            tree = replace(tree, step_lengths=step_lengths)
        return tree, self._logprobs[nodes].copy()

    @property
    def has_entropies(self) -> bool:
        """False for a shard that an earlier version wrote."""
        return format_chunk_path("entropies", 1) in self.manifest

    def read_entropies(self, item: int) -> np.ndarray:
        """Return the [node] `TreeStates.entropies` of the item at index `item`. Requires `has_entropies`."""
        return self._entropies[slice(*self._node_starts[item : item + 2])]

    def get_candidates(self, item: int) -> np.ndarray:
        """Return [candidate, (last node, answer start, bare length, any answer end)] for the item at index `item`."""
        return self._candidates[self._candidate_starts[item] : self._candidate_starts[item + 1]]

    @cached_property
    def dtype(self) -> np.dtype:
        """The stored type of the states."""
        return np.dtype(json.loads(self._read_file("states/zarr.json"))["data_type"])

    def read_states(
        self,
        item_indices: Sequence[int],
        tokens: Tokens,
        positions: Sequence[int],
        output_buffers: Sequence[np.ndarray],
    ) -> None:
        """Read states directly into the caller's buffers, and verify them. Thread-safe.

        Args:
            item_indices: Indices of items in this shard.
            tokens: The tokens to read, which the cache must store.
            positions: Indices into `settings.layers`.
            output_buffers: One [position, node, stored width] array of `dtype` per item, contiguous at each position.
        """
        first_part = TOKENS.index(tokens)
        chunk_starts = self._chunk_starts[positions].tolist()
        ranges: list[tuple[int, memoryview]] = []
        buffers: list[memoryview] = []
        for item, states in zip(item_indices, output_buffers, strict=True):
            # The question and answer blocks are adjacent in the file. The last block is stored separately.
            first_row = int(self._block_rows[item, first_part, 0])
            last_start_row, last_end_row = self._block_rows[item, -1].tolist()
            inner_offset = first_row * self._row_bytes
            last_offset = last_start_row * self._row_bytes
            last_bytes = (last_end_row - last_start_row) * self._row_bytes
            for chunk_start, layer in zip(chunk_starts, states, strict=True):
                buffer = layer.data.cast("B")
                buffers.append(buffer)
                ranges.append((chunk_start + inner_offset, buffer[:-last_bytes]))
                ranges.append((chunk_start + last_offset, buffer[-last_bytes:]))
        self._read_state_ranges(ranges)
        expected = self._get_item_checksums(first_part)[item_indices][:, positions]
        if compute_crc32c_batch(buffers) != expected.ravel().tolist():
            raise self._make_corruption_error(STATES_FILE, "does not match its checksum")

    def _get_item_checksums(self, first_part: int) -> np.ndarray:
        """Return the [item, stored layer] CRC-32C of each item's concatenated blocks from `first_part` on."""
        checksums = self._checksums[:, first_part:]
        if checksums.shape[1] == 1:
            return checksums[:, 0]
        if first_part not in self._item_checksums:
            sizes = self.row_counts[:, None, first_part:].astype(np.int64) * self._row_bytes
            self._item_checksums[first_part] = CrcCombiner(sizes).combine_checksums(checksums.swapaxes(1, 2))
        return self._item_checksums[first_part]

    def verify(self) -> None:
        """Check the size and checksum of every file against `manifest`, and the checksum of every block of states."""
        for name in self.manifest:
            data = self._read_file(name)
            if name == STATES_FILE:
                self._verify_blocks(memoryview(data))

    def _verify_blocks(self, content: memoryview) -> None:
        # Each chunk ends in its own CRC, so the file's CRC does not change if a valid chunk replaces another.
        byte_ranges = (self._block_rows.reshape(-1, 2) * self._row_bytes).tolist()
        chunks = [content[start:] for start in self._chunk_starts.tolist()]
        checksums = compute_crc32c_batch([chunk[start:end] for start, end in byte_ranges for chunk in chunks])
        if checksums != self._checksums.ravel().tolist():
            raise self._make_corruption_error(STATES_FILE, "does not match its checksum")

    @cached_property
    def counts(self) -> np.ndarray:
        """[item, (question nodes, answer nodes, last nodes, candidates)]"""
        self._read_file("zarr.json")
        return self._read_array("counts")

    @cached_property
    def row_counts(self) -> np.ndarray:
        """[item, part] the rows of states that each part has if it is stored."""
        if not self.settings.is_pooled:
            return self.counts[:, :3]
        step_counts = np.add.reduceat(list(map(len, self._step_lengths)), self._candidate_starts[:-1])
        return np.column_stack([np.zeros_like(step_counts), step_counts, self.counts[:, 2]])

    @cached_property
    def _step_lengths(self) -> list[list[int]]:
        candidate_indices, lengths = self._read_array("steps").T
        return [part.tolist() for part in np.split(lengths, np.flatnonzero(np.diff(candidate_indices)) + 1)]

    @cached_property
    def _nodes(self) -> np.ndarray:
        return self._read_array("nodes")

    @cached_property
    def _logprobs(self) -> np.ndarray:
        return self._read_array("logprobs")

    @cached_property
    def _entropies(self) -> np.ndarray:
        return self._read_array("entropies")

    @cached_property
    def _candidates(self) -> np.ndarray:
        return self._read_array("candidates")

    @cached_property
    def _checksums(self) -> np.ndarray:
        return self._read_array("checksums")

    @cached_property
    def _node_starts(self) -> np.ndarray:
        return np.append(0, self.counts[:, :3].sum(1).cumsum())

    @cached_property
    def _candidate_starts(self) -> np.ndarray:
        return np.append(0, self.counts[:, 3].cumsum())

    @cached_property
    def _block_rows(self) -> np.ndarray:
        return compute_block_rows(self.row_counts, self.settings.selection.tokens)

    @cached_property
    def _row_bytes(self) -> int:
        _, width = self.settings.get_stored_positions(self.settings.layers)
        return width * self.dtype.itemsize

    @cached_property
    def _chunk_starts(self) -> np.ndarray:
        """[stored layer] byte offsets, from the index that ends a Zarr shard file."""
        index = np.empty(16 * len(self.settings.layers) + CRC_BYTES, np.uint8)
        self._read_state_ranges([(self.manifest[STATES_FILE][0] - len(index), index.data)])
        if compute_crc32c(index[:-CRC_BYTES]) != index[-CRC_BYTES:].view("<u4")[0]:
            raise self._make_corruption_error(STATES_FILE, "does not match its checksum")
        return index[:-CRC_BYTES].view("<u8")[::2]

    def _read_state_ranges(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        path = f"{self.path}/{STATES_FILE}"
        fetch_content = partial(self._read_file, STATES_FILE)
        if self.local_cache and self.local_cache.read_into(path, self.manifest[STATES_FILE], ranges, fetch_content):
            return
        with self._wrap_read_errors(STATES_FILE):
            self.storage.read_into(path, ranges)

    def _read_array(self, name: str) -> np.ndarray:
        metadata = json.loads(self._read_file(f"{name}/zarr.json"))
        chunk = self._read_file(format_chunk_path(name, len(metadata["shape"])))
        return np.frombuffer(chunk[:-CRC_BYTES], metadata["data_type"]).reshape(metadata["shape"])

    def _read_file(self, name: str) -> bytes:
        with self._wrap_read_errors(name):
            data = self.storage.read_bytes(f"{self.path}/{name}")
        size, checksum = self.manifest[name]
        if len(data) != size:
            raise self._make_corruption_error(
                name, f"has an incorrect size: expected {size:,} bytes, got {len(data):,}"
            )
        if compute_crc32c(data) != checksum:
            raise self._make_corruption_error(name, "does not match its checksum")
        return data

    @contextmanager
    def _wrap_read_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._make_corruption_error(name, "is missing") from error
        except EOFError as error:
            raise self._make_corruption_error(name, "is truncated") from error

    def _make_corruption_error(self, name: str, reason: str) -> CorruptShardError:
        return CorruptShardError(
            f"Shard {self.storage.url}/{self.path} is corrupt: {name} {reason}. "
            "Run `tsplat verify --repair` to extract it again."
        )
