"""The `verify` job: checks the catalog, shards and detectors against their checksums, and states against the model."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from tsplat.cache.cache import Cache
from tsplat.cache.index import CacheIndex, list_caches
from tsplat.cache.settings import CacheSettings
from tsplat.cache.shard_reader import Shard
from tsplat.catalog import queries
from tsplat.catalog.records import RunRecord, ShardRecord
from tsplat.catalog.repair import verify_catalog
from tsplat.data.datasets import Datasets, DatasetSubset
from tsplat.errors import CorruptFileError, TsplatError
from tsplat.io.threads import map_prefetched
from tsplat.workspace import Workspace
from tsplat_jobs.admin.recompute import get_tolerance, recompute_items
from tsplat_jobs.detectors.stored import read_detector_files
from tsplat_jobs.display import JobError, JobResult, Section, format_size
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, Task
from tsplat_jobs.executor.placement import plan_placement
from tsplat_jobs.extract.plan import ModelPlan
from tsplat_jobs.extract.runner import run_plans
from tsplat_jobs.progress import ProgressTracker

logger = logging.getLogger(__name__)

_VERIFYING_THREADS = 2


@dataclass(frozen=True)
class CacheVerification:
    settings: CacheSettings
    shard_count: int
    byte_count: int
    corruptions: Sequence[str]
    """A message for each corrupt shard."""
    recomputed_errors: Sequence[float]
    """Each recomputed item's relative error."""

    def __str__(self) -> str:
        lines = [*self.corruptions, f"Cache {self.settings}"]
        lines.append(
            f"  {self.shard_count:,} shards, {format_size(self.byte_count)}, {len(self.corruptions):,} corrupt"
        )
        if errors := self.recomputed_errors:
            lines.append(
                f"  {len(errors):,} items differ from the model by at most {max(errors):.2g}; "
                f"the tolerance is {get_tolerance(self.settings):g}."
            )
        return "\n".join(lines)


@dataclass
class VerifyResult(JobResult):
    catalog_corruptions: list[str] = field(default_factory=list)
    caches: list[CacheVerification] = field(default_factory=list)
    detector_count: int = 0
    detector_corruptions: list[str] = field(default_factory=list)

    def list_sections(self) -> Sequence[Section]:
        lines = [*self.catalog_corruptions, *map(str, self.caches), *self.detector_corruptions]
        return ["\n".join([*lines, f"{self.detector_count:,} detectors checked."])]


def verify_workspace(
    workspace: Workspace, executor: Executor, recompute: int = 0, repair: bool = False
) -> VerifyResult:
    """Check every stored file. `tsplat.verify` documents the arguments.

    Raises:
        JobError: Corruption remains. The error's `result` lists it.
    """
    corruptions = verify_catalog(workspace.catalog, repair)
    result = VerifyResult([corruption.message for corruption in corruptions])
    # The other checks read their checksums from the catalog.
    if unrepaired_messages := [corruption.message for corruption in corruptions if not corruption.repaired]:
        raise JobError(f"Corrupt catalog files: {len(unrepaired_messages):,}. {unrepaired_messages[0]}", result)
    if repair:
        workspace.catalog.compact()
    for settings in {settings.id: settings for settings in list_caches(workspace.catalog)}.values():
        result.caches.append(_verify_cache(workspace, executor, settings, recompute, repair))
    for run in queries.list_trained_runs(workspace.catalog):
        result.detector_count += 1
        if message := _verify_detector(workspace, run, repair):
            result.detector_corruptions.append(message)
    corrupt_count = len(result.detector_corruptions) + sum(len(cache.corruptions) for cache in result.caches)
    if corrupt_count and not repair:
        message = f"Corrupt shards and detectors: {corrupt_count:,}. `tsplat verify --repair` recomputes them."
        raise JobError(message, result)
    return result


def _verify_detector(workspace: Workspace, run: RunRecord, repair: bool) -> str | None:
    try:
        read_detector_files(workspace.storage, run)
    except CorruptFileError as error:
        if not repair:
            return str(error)
        # The run's scores are retained, since they were computed while its files were intact.
        record_ids = queries.list_record_ids(workspace.catalog, RunRecord, run_id=[run.run_id])
        workspace.catalog.tombstone(RunRecord, record_ids)
        return f"{error}\nRun {run.run_id} is withdrawn. Repeat the command that trained it."
    return None


def _verify_shard(shard: Shard) -> str | None:
    try:
        shard.verify()
    except CorruptFileError as error:
        return str(error)
    return None


def _verify_cache(
    workspace: Workspace, executor: Executor, settings: CacheSettings, recompute: int, repair: bool
) -> CacheVerification:
    index = CacheIndex(workspace.catalog, settings)
    shard_sizes = {shard: sum(size for size, _ in shard.manifest.values()) for shard in index.shards.values()}
    corruptions: dict[Shard, str] = {}
    with ProgressTracker("Verifying", sum(shard_sizes.values()), "bytes") as progress:
        for shard, message in zip(
            shard_sizes, map_prefetched(_verify_shard, shard_sizes, _VERIFYING_THREADS), strict=True
        ):
            if message:
                corruptions[shard] = message
            progress.advance(shard_sizes[shard])
    errors = _recompute_sample(workspace, executor, index, recompute, corruptions) if recompute else {}
    for item_id, error in errors.items():
        # The negated comparison is also true for NaN.
        if not error <= get_tolerance(settings):
            shard = index.locations[item_id].shard
            corruptions[shard] = (
                f"Shard {workspace.location}/{shard.path} is corrupt: "
                f"item {item_id} differs from the model by {error:.2g}."
            )
    if corruptions and repair:
        _repair_shards(workspace, executor, index, corruptions)
    return CacheVerification(
        settings, len(shard_sizes), sum(shard_sizes.values()), [*corruptions.values()], [*errors.values()]
    )


def _load_requested_subsets(workspace: Workspace, cache_id: str) -> list[DatasetSubset]:
    datasets, requests = Datasets(workspace.catalog), queries.list_requests(workspace.catalog, cache_id)
    keys = {
        (request.dataset, request.split, request.n_items)
        for request in requests
        if request.latest and not request.outdated
    }
    return [datasets.load_subset(*key) for key in sorted(keys)]


def _recompute_sample(
    workspace: Workspace, executor: Executor, index: CacheIndex, item_count: int, corrupt_shards: Collection[Shard]
) -> dict[str, float]:
    """Return the relative errors of the `item_count` intact items with the smallest ids, by id."""
    settings = index.settings
    items = {item.id: item for subset in _load_requested_subsets(workspace, settings.id) for item in subset.items}
    item_ids = [id for id in sorted(items.keys() & index.locations) if index.locations[id].shard not in corrupt_shards]
    item_ids = item_ids[:item_count]
    if not item_ids:
        return {}
    subset = DatasetSubset("", "", "", [items[id] for id in item_ids])
    cache = Cache(settings, subset, [index.locations[id] for id in item_ids])
    resources = plan_placement(settings.find_model(), settings.dtype, executor).resources
    task = Task(partial(recompute_items, cache, int(resources.gpus)), resources=resources)
    (result,) = executor.run_tasks(JobContext(), "Recomputing", [task])
    if result.error:
        raise TsplatError(f"Cannot recompute with {settings.model}: {result.error}")
    return dict(zip(item_ids, result.value, strict=True))


def _repair_shards(workspace: Workspace, executor: Executor, index: CacheIndex, shards: Collection[Shard]) -> None:
    settings = index.settings
    # Resolve the model before deleting any file, since this raises if the model is unavailable.
    model = settings.find_model()
    corrupt_item_ids = {item_id for item_id, location in index.locations.items() if location.shard in shards}
    workspace.catalog.tombstone(ShardRecord, [id for id, shard in index.shards.items() if shard in shards])
    prefixes = tuple(f"{shard.path}/" for shard in shards)
    stored_paths = workspace.storage.list_sizes(settings.directory)
    workspace.storage.delete([path for path in stored_paths if path.startswith(prefixes)])
    plan = ModelPlan(model, CacheIndex(workspace.catalog, settings))
    for subset in _load_requested_subsets(workspace, settings.id):
        plan.add_subset(subset, corrupt_item_ids)
    run_plans(workspace, executor, [plan])
