"""The most that the host can feed a GPU: extraction and training with the model and the reader replaced by stubs.

The worker, the storage, the loader and the trainer are the real ones. Shards go to the directory that TMPDIR selects.

    python benchmarks/host_ceiling.py [--rounds 3] [--shards 3]
"""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from common import create_parser, measure_median_seconds, measure_seconds
from host_path import SHAPES, NullStorage, allocate_buffer, make_settings, make_states
from tsplat.cache.batch import Batch
from tsplat.cache.cache import Cache, ShardLocation
from tsplat.cache.resident_shard import keep_in_memory
from tsplat.cache.settings import CacheSettings
from tsplat.cache.shard_reader import Shard
from tsplat.catalog.records import ShardRecord
from tsplat.data.datasets import DatasetSubset
from tsplat.data.items import make_item
from tsplat.io.buffers import use_allocator
from tsplat.io.storage import Storage
from tsplat.io.threads import map_prefetched
from tsplat.tree import Selection, TreeStates
from tsplat_jobs.display import TextTable
from tsplat_jobs.executor.node_resources import Resources, detect_local_node
from tsplat_jobs.extract.plan import ShardWork, count_concurrent_shards
from tsplat_jobs.extract.worker import Extractor
from tsplat_readers import scorer
from tsplat_readers.learner import Learner, TrainingConfig
from tsplat_readers.training.group import GroupMember, RunGroup

SHARD_TOKENS = 2048
RUN_COUNT = 4
BATCH_BYTES = 2**29


class StubLearner(Learner):
    """Requests every state, and computes with one value of each candidate."""

    is_pure = True

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self.needs = selection
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.weight * batch.last([0])[:, 0, 0]


def extract_shards(
    storage: Storage, settings: CacheSettings, states: TreeStates, shard_count: int
) -> list[ShardRecord]:
    """Run a GPU worker whose engine returns `states` at once."""
    engine = SimpleNamespace(device=torch.device("cuda"), run=lambda *arguments: states)
    resources = Resources(detect_local_node().cpus, gpus=1)
    extractor = Extractor(engine, settings, storage, "benchmark", resources.cpus)
    work = ShardWork([f"{index:020x}" for index in range(len(states.trees))], states.trees)
    return list(map_prefetched(extractor.extract_shard, [work] * shard_count, count_concurrent_shards(resources)))


def open_cache(storage: Storage, settings: CacheSettings, records: Sequence[ShardRecord]) -> Cache:
    shards = [Shard(storage, settings, record.path, json.loads(record.files)) for record in records]
    locations = [
        ShardLocation(shard, index, token_count)
        for shard, record in zip(shards, records, strict=True)
        for index, token_count in enumerate(record.item_path_tokens)
    ]
    items = [make_item(str(index), list("abcd"), index % 4) for index in range(len(locations))]
    return Cache(settings, DatasetSubset(dataset="random", split="train", version="", items=items), locations)


def train_epoch(train: Cache, buffers: Sequence[np.ndarray]) -> None:
    """Train with a GPU's batch size. `buffers` are reused in turn, as pinned memory is."""
    members = [GroupMember(StubLearner(train.settings.selection)) for _ in range(RUN_COUNT)]
    buffer_cycle = cycle(buffers)
    with (
        patch.object(scorer, "_CPU_BATCH_STATES", scorer._GPU_BATCH_STATES),
        use_allocator(lambda byte_count: next(buffer_cycle)[:byte_count]),
    ):
        RunGroup(train, train[:1], TrainingConfig(epochs=1), 0, torch.device("cpu")).train_members(members)
    assert all(member.summary for member in members), members[0].error


def measure_model(settings: CacheSettings, shard_count: int, rounds: int) -> dict[str, float]:
    """Return each kind of work's tokens a second."""
    states = make_states(settings, SHARD_TOKENS)

    def time_extraction(storage_type: type[Storage]) -> float:
        with tempfile.TemporaryDirectory() as directory:
            return measure_seconds(partial(extract_shards, storage_type(directory), settings, states, shard_count))

    def time_plain_writes() -> float:
        with tempfile.TemporaryDirectory() as directory:
            contents = {str(index): states.by_layer.data for index in range(shard_count)}
            return measure_seconds(partial(Storage(directory).write_files, contents))

    with tempfile.TemporaryDirectory() as cache_directory:
        storage = Storage(cache_directory)
        cache = open_cache(storage, settings, extract_shards(storage, settings, states, shard_count))
        resident_cache = keep_in_memory(cache, settings.selection)
        buffers = [allocate_buffer(BATCH_BYTES) for _ in range(4)]
        train_epoch(resident_cache, buffers)
        timers = {
            "Extraction to a null sink": partial(time_extraction, NullStorage),
            "Extraction to the disk, synced": partial(time_extraction, Storage),
            "Plain writes to the disk, synced": time_plain_writes,
            "An epoch from the page cache": partial(measure_seconds, partial(train_epoch, cache, buffers)),
            "An epoch from memory": partial(measure_seconds, partial(train_epoch, resident_cache, buffers)),
        }
        durations = measure_median_seconds(timers, rounds)
    return {name: shard_count * states.by_layer.shape[1] / seconds for name, seconds in durations.items()}


if __name__ == "__main__":
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--shards", type=int, default=3)
    arguments = argument_parser.parse_args()
    for model, shape in SHAPES.items():
        model_settings = make_settings(*shape)
        rows = [
            (name, f"{rate:,.0f}", f"{rate * model_settings.node_bytes / 1e9:.2f}")
            for name, rate in measure_model(model_settings, arguments.shards, arguments.rounds).items()
        ]
        print(TextTable((model, "Tokens a second", "GB/s"), rows), end="\n\n")
