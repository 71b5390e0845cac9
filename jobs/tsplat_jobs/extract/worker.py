"""The worker that turns token trees into shards."""

import gc
from collections.abc import Callable
from queue import SimpleQueue

import torch

from tsplat.cache.quantization_gpu import TorchEncoder
from tsplat.cache.settings import RANDOM_WEIGHTS, CacheSettings
from tsplat.cache.shard_writer import write_shard
from tsplat.catalog.records import ShardRecord
from tsplat.io.provenance import collect_provenance, get_utc_now
from tsplat.io.storage import Storage
from tsplat.io.timings import collect_timings, measure_phase
from tsplat.model.engine import Engine, load_engine
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.extract.plan import SHARDS_PER_WORKER, ShardWork

_loaded_engine: dict[tuple[object, ...], Engine] = {}
"""The last engine that this process loaded, so that a notebook's next extraction reuses it."""


def get_engine(settings: CacheSettings, gpu_count: int) -> Engine:
    """Return the engine for a cache's model, on at most `gpu_count` GPUs. The most recent engine is cached."""
    is_random = settings.control == RANDOM_WEIGHTS
    key = (settings.weights_id, settings.dtype, is_random, gpu_count)
    if key not in _loaded_engine:
        if _loaded_engine:
            unload_model()
        source, revision = settings.model_source, settings.model_revision
        _loaded_engine[key] = load_engine(source, revision, settings.dtype, is_random, max_gpu_count=gpu_count)
    return _loaded_engine[key]


def unload_model() -> None:
    """Free the model that `executor="local"` keeps loaded between calls."""
    _loaded_engine.clear()
    gc.collect()
    torch.cuda.empty_cache()


class Extractor:
    """Computes and writes shards, with up to `count_concurrent_shards` concurrent calls."""

    def __init__(self, engine: Engine, settings: CacheSettings, storage: Storage, writer: str, cpu_count: int) -> None:
        self._settings, self._storage, self._writer = settings, storage, writer
        # Threads in one matrix product incur synchronization overhead, so on a CPU each shard uses separate cores.
        should_partition_cores = engine.device.type == "cpu" and cpu_count % SHARDS_PER_WORKER == 0
        engine_count = SHARDS_PER_WORKER if should_partition_cores else 1
        self._thread_count = cpu_count // engine_count
        should_encode_on_device = settings.bits == 8 and engine.device.type == "cuda"
        self._create_encoder = TorchEncoder if should_encode_on_device else None
        self._idle_engines: SimpleQueue[Engine] = SimpleQueue()
        self._idle_engines.put(engine)
        for _ in range(engine_count - 1):
            self._idle_engines.put(engine.clone_with_shared_weights())

    def extract_shard(self, work: ShardWork) -> ShardRecord:
        """Write one shard, and return its record for the driver to publish."""
        # The setting applies to the calling thread.
        torch.set_num_threads(self._thread_count)
        settings = self._settings
        with collect_timings() as timings:
            engine, started_at = self._idle_engines.get(), get_utc_now()
            try:
                with measure_phase("compute"):
                    states = engine.run(work.trees, settings.layers, settings.selection.tokens, self._create_encoder)
            finally:
                self._idle_engines.put(engine)
            columns = write_shard(self._storage, settings, work.item_ids, states, self._writer)
        return ShardRecord(**columns | collect_provenance(started_at), timings=timings)


def create_worker(
    settings: CacheSettings, storage: Storage, writer: str, resources: Resources
) -> Callable[[ShardWork], ShardRecord]:
    """Load the model, and return the function that extracts one shard."""
    engine = get_engine(settings, int(resources.gpus))
    return Extractor(engine, settings, storage, writer, resources.cpus).extract_shard
