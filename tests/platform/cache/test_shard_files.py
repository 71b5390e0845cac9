"""A shard's files against the zarr package and an independent CRC-32C, and reads of every selection."""

import json
import subprocess
import sys
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import zarr
from zarr.codecs import Crc32cCodec

from tsplat.cache import quantization
from tsplat.cache.settings import CacheSettings
from tsplat.cache.shard_reader import STATES_FILE, Shard
from tsplat.cache.shard_writer import write_shard
from tsplat.errors import CorruptShardError
from tsplat.io.storage import Storage
from tsplat.tree import TOKENS, Selection, TokenTree, TreeStates

LAYERS = (0, 2, 3)
WIDTH = 24
# The second tree has no answer nodes, and the third has no question nodes.
TREES = [
    TokenTree.merge([[1, 2, 3, 4, 5], [1, 2, 3, 6], [1, 2, 7, 8, 9]], [2, 2, 2], [3, 2, 3]),
    TokenTree.merge([[1, 2, 3, 4], [1, 2, 3, 5]], [3, 3], [1, 1]),
    TokenTree.merge([[6, 7, 8], [9]], [0, 0], [3, 1]),
]
ITEM_IDS = ["a", "b", "é"]


def make_settings(tokens="all", bits=16):
    names = dict.fromkeys(("model", "model_source", "model_revision", "weights_id", "tokenizer_id", "template"), "x")
    layers = () if tokens == "none" else LAYERS
    return CacheSettings(
        **names, max_tokens=None, dtype="float32", tokens=tokens, layers=layers, bits=bits, n_layers=4, width=WIDTH
    )


def make_states(layers=LAYERS, dtype=np.float16):
    generator = np.random.default_rng(0)
    by_layer = generator.normal(size=(len(layers), sum(map(len, TREES)), WIDTH)).astype(dtype)
    logprobs = [generator.normal(size=len(tree)).astype(np.float32) for tree in TREES]
    return TreeStates(TREES, Selection("all", layers), by_layer, logprobs)


def create_shard(directory, settings, states):
    storage = Storage(str(directory))
    record = write_shard(storage, settings, ITEM_IDS, states, "test")
    return Shard(storage, settings, record["path"], json.loads(record["files"]))


def split_blocks(by_layer, tokens):
    """Return each item's three [layer, node, width] parts. Those that `tokens` excludes are empty."""
    parts = np.split(by_layer, np.cumsum([tree.part_sizes for tree in TREES])[:-1], axis=1)
    parts = [part if index % 3 >= TOKENS.index(tokens) else part[:, :0] for index, part in enumerate(parts)]
    return [parts[start : start + 3] for start in range(0, len(parts), 3)]


def write_with_zarr(settings, states):
    """Return the content of each file of the shard that docs/format.md specifies."""
    store = {}
    group = zarr.create_group(
        store, attributes={"tsplat_format": 1, "settings": settings.to_row(), "item_ids": ITEM_IDS}
    )
    options = {
        "compressors": Crc32cCodec(),
        "chunk_key_encoding": {"name": "default", "separator": "."},
        "config": {"write_empty_chunks": True},
    }
    arrays = {
        "counts": np.int32([(*tree.part_sizes, len(tree.last_nodes)) for tree in TREES]),
        "nodes": np.vstack([np.column_stack([tree.token_ids, tree.parents]) for tree in TREES]),
        "logprobs": np.concatenate(states.logprobs),
        "candidates": np.vstack(
            [np.column_stack([tree.last_nodes, tree.answer_starts, tree.bare_lengths]) for tree in TREES]
        ),
    }
    if settings.layers:
        by_layer = np.stack(list(quantization.encode(states.by_layer))) if settings.bits == 8 else states.by_layer
        blocks = split_blocks(by_layer, settings.tokens)
        arrays["checksums"] = np.uint32(
            [[[google_crc32c.value(layer.tobytes()) for layer in part] for part in parts] for parts in blocks]
        )
        inner_blocks = [part for parts in blocks for part in parts[:2]]
        data = np.concatenate(inner_blocks + [parts[2] for parts in blocks], axis=1).swapaxes(0, 1)
        group.create_array("states", data=data, chunks=(len(data), 1, data.shape[2]), shards=data.shape, **options)
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=array.shape, **options)
    return {name: buffer.to_bytes() for name, buffer in store.items()}


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("bits", "dtype"), [(16, np.float16), (16, np.float32), (8, np.float16)])
def test_every_file_equals_what_zarr_writes(tmp_path, tokens, bits, dtype):
    settings = make_settings(tokens, bits)
    states = make_states(settings.layers, dtype)
    shard = create_shard(tmp_path, settings, states)
    expected = write_with_zarr(settings, states)
    directory = tmp_path / shard.path
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert {str(path.relative_to(directory)): path.read_bytes() for path in paths} == expected
    assert shard.manifest == {name: [len(data), google_crc32c.value(data)] for name, data in expected.items()}


@pytest.mark.parametrize("tokens", ["all", "answer", "last"])
@pytest.mark.parametrize(("items", "positions"), [([0, 1, 2], [0, 1, 2]), ([2, 0, 2], [2, 0])])
def test_a_read_fills_slices_of_one_buffer(tmp_path, tokens, items, positions):
    states = make_states()
    shard = create_shard(tmp_path, make_settings(), states)
    blocks = split_blocks(states.by_layer[positions], tokens)
    expected = [np.concatenate(blocks[item], axis=1) for item in items]
    buffer = np.zeros_like(np.concatenate(expected, axis=1))
    ends = np.cumsum([item_states.shape[1] for item_states in expected])
    shard.read_states(items, tokens, positions, np.split(buffer, ends[:-1], axis=1))
    np.testing.assert_array_equal(buffer, np.concatenate(expected, axis=1))


def read_all_states(shard):
    buffers = [np.empty((len(LAYERS), len(tree), WIDTH), np.float16) for tree in TREES]
    shard.read_states(range(len(TREES)), "all", list(range(len(LAYERS))), buffers)


def test_a_flipped_bit_in_any_row_is_detected(tmp_path):
    states = make_states()
    shard = create_shard(tmp_path, make_settings(), states)
    path = Path(tmp_path, shard.path, STATES_FILE)
    content = path.read_bytes()
    for row in states.by_layer.reshape(-1, WIDTH):
        corrupt_content = bytearray(content)
        corrupt_content[content.index(row.tobytes()) + WIDTH] ^= 1
        path.write_bytes(corrupt_content)
        with pytest.raises(CorruptShardError, match=f"is corrupt: {STATES_FILE} does not match its checksum"):
            read_all_states(shard)


def test_verify_detects_the_states_file_of_another_shard_with_the_same_size(tmp_path):
    shard = create_shard(tmp_path, make_settings(), make_states())
    shard.verify()
    other_states = make_states()
    other_states.by_layer[-1, -1] += 1
    other_shard = create_shard(tmp_path, make_settings(), other_states)
    Path(tmp_path, other_shard.path, STATES_FILE).replace(tmp_path / shard.path / STATES_FILE)
    with pytest.raises(CorruptShardError, match="does not match its checksum"):
        shard.verify()


def test_16_bit_shards_do_not_import_numba(tmp_path):
    code = (
        "import sys; from test_shard_files import *; "
        "read_all_states(create_shard(sys.argv[1], make_settings(), make_states())); "
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=Path(__file__).parent)
