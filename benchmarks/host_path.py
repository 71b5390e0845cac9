"""The host's throughput in writing, quantizing and reading shards, at the shapes of two large models.

It needs no model and no GPU. Throughput counts the bytes of float16 states. Each value is the best of --rounds.
The last two columns need two idle cores. The shard is written to the temporary directory, which TMPDIR selects.

    python benchmarks/host_path.py [--rounds 5] [--tokens 4096]
"""

import argparse
import hashlib
import json
import mmap
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tsplat.cache.settings import CacheSettings
from tsplat.cache.shard_reader import STATES_FILE, Shard
from tsplat.cache.shard_writer import write_shard
from tsplat.io.hashing import compute_crc32c
from tsplat.io.storage import Storage
from tsplat.tree import TokenTree, TreeStates

SHAPES = {"Llama-3.1-8B": (32, 4096), "Qwen3-30B-A3B": (48, 2048)}
"""Each model's layer count and width."""
BATCH_ITEMS = 8
MAX_ROW_SECONDS = 3
"""The time limit for starting another round of one measurement."""


class NullStorage(Storage):
    """Consumes every buffer and stores none."""

    def write_files(self, contents: Mapping[str, bytes | memoryview | Iterable[bytes | memoryview]]) -> None:
        for data in contents.values():
            if not isinstance(data, bytes | memoryview):
                deque(data, maxlen=0)


def make_settings(layer_count: int, width: int, bits: int = 16) -> CacheSettings:
    identity_fields = dict.fromkeys(("model", "model_source", "model_revision", "weights_id", "tokenizer_id"), "random")
    shape = {"layers": tuple(range(layer_count)), "n_layers": layer_count, "width": width}
    return CacheSettings(
        **identity_fields, **shape, template="{question}", max_tokens=None, dtype="bfloat16", tokens="all", bits=bits
    )


def make_states(settings: CacheSettings, token_count: int) -> TreeStates:
    """Return random states of at most `token_count` tokens, for questions of 20 to 50 tokens with four answers."""
    generator = np.random.default_rng(0)
    trees = []
    while sum(map(len, trees)) <= token_count:
        question = generator.integers(100_000, size=generator.integers(20, 51)).tolist()
        answers = [generator.integers(100_000, size=length).tolist() for length in generator.integers(3, 12, 4)]
        sequences = [question + answer for answer in answers]
        trees.append(TokenTree.merge(sequences, [len(question)] * len(answers), list(map(len, answers))))
    trees.pop()
    shape = (sum(map(len, trees)), settings.width)
    first_layer = generator.standard_normal(shape, np.float32).astype(np.float16)
    by_layer = np.empty((settings.n_layers, *shape), np.float16)
    for layer in settings.layers:
        by_layer[layer] = np.roll(first_layer, layer, axis=0)
    return TreeStates(trees, settings.selection, by_layer, [np.zeros(len(tree), np.float32) for tree in trees])


def allocate_buffer(byte_count: int) -> np.ndarray:
    """Return a resident buffer that is page-aligned, as pinned memory is."""
    allocation = np.ones(byte_count + mmap.PAGESIZE, np.uint8)
    start = -allocation.ctypes.data % mmap.PAGESIZE
    return allocation[start : start + byte_count]


def write_states(storage: Storage, settings: CacheSettings, states: TreeStates) -> dict:
    return write_shard(storage, settings, [f"{index:020x}" for index in range(len(states.trees))], states, "benchmark")


def read_file(path: Path, buffer: np.ndarray) -> None:
    """Read a file sequentially into a reused `buffer`, with no checksum."""
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def read_batches(shard: Shard, batches: Sequence[Sequence[int]], buffer: np.ndarray) -> None:
    """Read and verify each batch of items into a reused `buffer`, as [layer, node, width]."""
    layers = list(shard.settings.layers)
    for item_indices in batches:
        end_offsets = shard.counts[item_indices, :3].sum(1).cumsum()
        states = np.ndarray((len(layers), end_offsets[-1], shard.settings.width), np.float16, buffer)
        shard.read_states(item_indices, "all", layers, np.split(states, end_offsets[:-1], axis=1))


def time_tasks(tasks: Sequence[Callable[[], object]]) -> tuple[float, float]:
    """Run each task on its own thread. Return the elapsed seconds and the process's CPU seconds."""
    with ThreadPoolExecutor(len(tasks)) as pool:
        start = time.perf_counter()
        cpu_start = time.process_time()
        for future in [pool.submit(task) for task in tasks]:
            future.result()
        return time.perf_counter() - start, time.process_time() - cpu_start


def measure_gil_wait(task: Callable[[], object]) -> float:
    """Return the fraction of the duration of `task` that another thread spends waiting for the GIL.

    Like the thread that launches kernels, that thread needs the GIL about every 0.1 ms.
    """
    thread = threading.Thread(target=task)
    payload = bytes(2**17)
    start = time.perf_counter()
    cpu_start = time.thread_time()
    thread.start()
    while thread.is_alive():
        hashlib.sha256(payload)
    return 1 - (time.thread_time() - cpu_start) / (time.perf_counter() - start)


def measure_model(settings: CacheSettings, token_count: int, round_count: int, directory: str) -> list[list[object]]:
    """Return the table's rows for one model."""
    states = make_states(settings, token_count)
    storage = Storage(directory)
    record = write_states(storage, settings, states)
    shard = Shard(storage, settings, record["path"], json.loads(record["files"]))
    item_count = len(states.trees)
    ordered_batches = list(map(list, batched(range(item_count), BATCH_ITEMS)))
    # A shuffled batch of a large dataset has one item from each shard.
    single_items = np.random.default_rng(0).permutation(item_count)[:, None].tolist()
    item_bytes = max(map(len, states.trees)) * settings.node_bytes
    buffers = [allocate_buffer(BATCH_ITEMS * item_bytes) for _ in range(2)]
    write_to_null = partial(write_states, NullStorage(directory))
    # Threads that read the same array would share the processor's cache.
    thread_states = [states, replace(states, by_layer=states.by_layer.copy())]
    states_path = Path(directory, shard.path, STATES_FILE)
    tasks = {
        "One checksum call over the states": [partial(compute_crc32c, copy.by_layer) for copy in thread_states],
        "Write to a null sink": [partial(write_to_null, settings, copy) for copy in thread_states],
        "Write to a null sink, 8 bits": [
            partial(write_to_null, replace(settings, bits=8), copy) for copy in thread_states
        ],
        "Plain read from the page cache": [partial(read_file, states_path, buffer) for buffer in buffers],
        f"Read, {BATCH_ITEMS} consecutive items a call": [
            partial(read_batches, shard, ordered_batches, buffer) for buffer in buffers
        ],
        "Read, 1 random item a call": [partial(read_batches, shard, single_items, buffer) for buffer in buffers],
    }
    gigabytes = states.by_layer.nbytes / 1e9
    rows = []
    for name, (task, second_task) in tasks.items():
        timings = []
        gil_waits = []
        deadline = time.perf_counter() + MAX_ROW_SECONDS
        while len(timings) < round_count and (not timings or time.perf_counter() < deadline):
            timings.append((*time_tasks([task]), time_tasks([task, second_task])[0]))
            gil_waits.append(measure_gil_wait(task))
        seconds, cpu_seconds, pair_seconds = np.min(timings, axis=0)
        rows.append([name, gigabytes / seconds, gigabytes / cpu_seconds, 2 * seconds / pair_seconds, min(gil_waits)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=4096, help="the shard's size; the default is that of extract")
    arguments = parser.parse_args()
    headers = ["GB/s", "GB a CPU second", "Speedup on 2 threads", "Other thread stalled"]
    for model, shape in SHAPES.items():
        settings = make_settings(*shape)
        # Compiles the 8-bit encoder.
        write_states(NullStorage(os.devnull), replace(settings, bits=8), make_states(settings, 128))
        with tempfile.TemporaryDirectory() as directory:
            rows = measure_model(settings, arguments.tokens, arguments.rounds, directory)
        print(tabulate(rows, [model, *headers], floatfmt=("", ".2f", ".2f", ".2f", ".0%")), end="\n\n")


if __name__ == "__main__":
    main()
