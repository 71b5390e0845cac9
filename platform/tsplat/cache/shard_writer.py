"""Writes one shard. The states are neither copied nor checksummed more than once."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tsplat.cache import quantization
from tsplat.cache.settings import SHARD_FORMAT, CacheSettings
from tsplat.cache.shard_reader import CRC_BYTES, STATES_FILE, compute_block_rows, format_chunk_path
from tsplat.cache.step_pooling import count_pooled_rows, pool_steps
from tsplat.cache.zarr_metadata import serialize_array_metadata, serialize_group_metadata
from tsplat.io.crc_combination import CrcCombiner
from tsplat.io.hashing import compute_crc32c, compute_crc32c_batch, make_unique_name
from tsplat.io.storage import Storage
from tsplat.tree import TokenTree, TreeStates

_CRC_RESIDUE = 0x48674BC7
"""The CRC-32C of any data followed by its own little-endian CRC-32C."""


def write_shard(
    storage: Storage, settings: CacheSettings, item_ids: Sequence[str], states: TreeStates, writer: str
) -> dict[str, Any]:
    """Write a shard's files. Readers ignore them until the shard's record is published. Thread-safe.

    Args:
        storage: The workspace's storage.
        settings: The cache's settings, which select the tokens to store and their bit width.
        item_ids: The id of each tree of `states`.
        states: The engine's output at `settings.layers`, with at least `settings.tokens`. It may be encoded already.
        writer: The job's `Writer.name`, which becomes part of the shard's path.

    Returns:
        The columns of the shard's record, without provenance.
    """
    trees = states.trees
    counts = np.array([(*tree.part_sizes, len(tree.last_nodes)) for tree in trees], np.int32)
    arrays = {
        "counts": counts,
        "nodes": _concatenate_columns((tree.token_ids, tree.parents) for tree in trees),
        "logprobs": np.concatenate(states.logprobs),
        "candidates": _concatenate_columns(map(_list_candidate_columns, trees)),
    }
    if states.entropies is not None:
        arrays["entropies"] = np.concatenate(states.entropies)
    if settings.is_pooled or any(tree.step_lengths for tree in trees):
        arrays["steps"] = _list_steps(trees)
    attributes = {"tsplat_format": SHARD_FORMAT, "settings": settings.to_row(), "item_ids": list(item_ids)}
    contents = {"zarr.json": serialize_group_metadata(attributes)}
    path = f"{settings.directory}/{writer}-{make_unique_name()}.zarr"
    manifest = {}
    row_counts, by_layer, item_ends = counts, states.by_layer, states.starts[1:]
    if settings.is_pooled:
        row_counts, by_layer = np.array(list(map(count_pooled_rows, trees))), pool_steps(states)
        item_ends = row_counts.sum(1).cumsum()
    block_rows = compute_block_rows(row_counts, settings.selection.tokens)
    if settings.layers:
        states_file = _StatesFile(settings, by_layer, item_ends, block_rows)
        storage.write_files({f"{path}/{STATES_FILE}": states_file})
        manifest[STATES_FILE] = (states_file.size, states_file.checksum)
        arrays["checksums"] = states_file.block_checksums
        contents["states/zarr.json"] = states_file.metadata
    for name, array in arrays.items():
        contents[f"{name}/zarr.json"] = serialize_array_metadata(array.shape, array.dtype)
        contents[format_chunk_path(name, array.ndim)] = _serialize_chunk(array)
    storage.write_files({f"{path}/{name}": data for name, data in contents.items()})

    manifest |= {name: (len(data), compute_crc32c(data)) for name, data in contents.items()}
    byte_count = sum(size for size, _ in manifest.values())
    item_rows = np.diff(block_rows).sum((1, 2)) if settings.layers else counts[:, :3].sum(1)
    return {
        "cache_id": settings.id,
        "path": path,
        "bytes": byte_count,
        "files": json.dumps(manifest),
        "item_ids": list(item_ids),
        "item_tokens": [len(tree) for tree in trees],
        "item_path_tokens": [tree.path_tokens for tree in trees],
        "item_bytes": np.diff(item_rows.cumsum() * byte_count // item_rows.sum(), prepend=0).tolist(),
    }


def _list_steps(trees: Sequence[TokenTree]) -> np.ndarray:
    """Return [step, (candidate index in the shard, token count)]."""
    all_lengths = [tree.get_step_lengths(candidate) for tree in trees for candidate in range(len(tree.last_nodes))]
    return np.array([(index, length) for index, lengths in enumerate(all_lengths) for length in lengths], np.int32)


def _list_candidate_columns(tree: TokenTree) -> list[np.ndarray]:
    columns = [tree.last_nodes, tree.answer_starts, tree.bare_lengths]
    return columns if tree.answer_ends is None else [*columns, tree.answer_ends]


def _concatenate_columns(tables: Iterable[Sequence[np.ndarray]]) -> np.ndarray:
    """Return one [row, column] array from tables that are each a sequence of columns."""
    return np.stack([np.concatenate(column) for column in zip(*tables, strict=True)], 1)


def _serialize_chunk(array: np.ndarray) -> bytes:
    """Return the bytes of `array`, followed by their checksum."""
    data = array.tobytes()
    return data + compute_crc32c(data).to_bytes(CRC_BYTES, "little")


class _StatesFile:
    """A Zarr shard file in which each layer is one chunk, so that any part of any item is a few byte ranges.

    Iterating yields the file's bytes, as views of one layer after another, and fills `block_checksums`.
    """

    def __init__(
        self, settings: CacheSettings, by_layer: np.ndarray, item_ends: np.ndarray, block_rows: np.ndarray
    ) -> None:
        """`by_layer` is [layer, row, width], and `item_ends` has the index after each item's last row in it."""
        layer_count = len(settings.layers)
        row_count = int(block_rows.max())
        _, width = settings.get_stored_positions(settings.layers)
        dtype = np.dtype(np.int8) if settings.bits == 8 else by_layer.dtype
        self.metadata = serialize_array_metadata((row_count, layer_count, width), dtype, (row_count, 1, width))
        self.block_checksums = np.zeros((*block_rows.shape[:2], layer_count), np.uint32)
        """[item, part, layer]. The checksum of an empty block is 0."""

        sizes = block_rows[..., 1] - block_rows[..., 0]
        # An item's stored blocks are its last rows in `by_layer`.
        source_starts = item_ends[:, None] - sizes[:, ::-1].cumsum(1)[:, ::-1]
        nonempty_blocks = np.argwhere(sizes)
        self._blocks = tuple(nonempty_blocks[block_rows[sizes > 0, 0].argsort()].T)
        """The item indices and part indices of the non-empty blocks, in file order."""
        sizes = sizes[self._blocks]
        starts = source_starts[self._blocks]
        self._layers: Iterable[np.ndarray] = by_layer
        if by_layer.dtype != dtype:
            # The encoder selects the stored rows, and outputs them in file order.
            file_starts = block_rows[..., 0][self._blocks]
            source_rows = np.arange(row_count) + np.repeat(starts - file_starts, sizes)
            self._layers = quantization.encode(by_layer, source_rows)
            starts = file_starts
        row_bytes = width * dtype.itemsize
        self._byte_slices = list(map(slice, (starts * row_bytes).tolist(), ((starts + sizes) * row_bytes).tolist()))
        self._combiner = CrcCombiner(sizes * row_bytes)

        chunk_bytes = row_count * row_bytes + CRC_BYTES
        index = np.array([(position * chunk_bytes, chunk_bytes) for position in range(layer_count)], "<u8")
        self._index = _serialize_chunk(index)
        segment_sizes = [chunk_bytes] * layer_count + [len(self._index)]
        self.size = sum(segment_sizes)
        # Each segment ends in its own checksum, so the file's checksum depends only on their sizes.
        self.checksum = int(CrcCombiner(segment_sizes).combine_checksums([_CRC_RESIDUE] * len(segment_sizes)))

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for position, layer in enumerate(self._layers):
            layer_bytes = np.ascontiguousarray(layer).data.cast("B")
            blocks = [layer_bytes[byte_slice] for byte_slice in self._byte_slices]
            checksums = compute_crc32c_batch(blocks)
            self.block_checksums[..., position][self._blocks] = checksums
            yield from blocks
            yield int(self._combiner.combine_checksums(checksums)).to_bytes(CRC_BYTES, "little")
        yield self._index
