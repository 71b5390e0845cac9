"""Runs extraction plans on an executor, and publishes their shards."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from tsplat.catalog import Catalog
from tsplat.catalog.records import ShardRecord
from tsplat.io.hashing import make_unique_name
from tsplat.io.timings import describe_timings
from tsplat.workspace import Workspace
from tsplat_jobs.display import format_size
from tsplat_jobs.executor.context import JobContext, start_job
from tsplat_jobs.executor.interface import Executor, Placement, WorkerPool
from tsplat_jobs.executor.placement import plan_placement
from tsplat_jobs.extract.plan import SHARDS_PER_WORKER, ModelPlan, count_concurrent_shards, require_disk_space
from tsplat_jobs.progress import ProgressTracker

logger = logging.getLogger(__name__)

# Several shard records share a file, or a large cache would slow every query. A killed driver loses at most this
# fraction of its run time, and at most this many seconds.
_FLUSH_FRACTION = 0.05
_MAX_FLUSH_INTERVAL_SECONDS = 60


def plan_placements(
    workspace: Workspace,
    executor: Executor,
    plans: Sequence[ModelPlan],
    workers: int | None = None,
    gpus: int | None = None,
) -> list[tuple[ModelPlan, Placement]]:
    """Return the plans that have work, each with its workers' placement.

    Raises:
        TsplatError: A model cannot be loaded, or the nodes or the disk are too small.
    """
    placed_plans = []
    for plan in plans:
        if plan.trees:
            plan.model.require_loadable()
            placed_plans.append((plan, plan_placement(plan.model, plan.settings.dtype, executor, workers, gpus)))
    require_disk_space(workspace.storage, plans)
    return placed_plans


def run_plans(
    workspace: Workspace,
    executor: Executor,
    plans: Sequence[ModelPlan],
    workers: int | None = None,
    gpus: int | None = None,
) -> None:
    """Record the plans' requests and extract the missing items. `workers` and `gpus` are as in `plan_placement`."""
    placed_plans = plan_placements(workspace, executor, plans, workers, gpus)
    subset_plans = [subset_plan for plan in plans for subset_plan in plan.subsets]
    with start_job(workspace.storage, "extract", (plan.settings.id for plan in plans)) as context:
        if placed_plans:
            executor.check_nodes(context)
        for plan in plans:
            for subset_plan in plan.subsets:
                plan.index.record_request(subset_plan.subset)
        if not placed_plans:
            logger.info("Everything is cached already.")
            return
        pools = [_prepare_pool(workspace, executor, context, plan, placement) for plan, placement in placed_plans]
        _run_pools(workspace.catalog, executor, context, pools)
        workspace.catalog.compact()
    item_count, byte_count = (
        sum(subset_plan.missing_count for subset_plan in subset_plans),
        sum(subset_plan.byte_count for subset_plan in subset_plans),
    )
    logger.info("Extracted %s items, %s.", f"{item_count:,}", format_size(byte_count))


def _prepare_pool(
    workspace: Workspace, executor: Executor, context: JobContext, plan: ModelPlan, placement: Placement
) -> WorkerPool:
    from tsplat_jobs.extract.worker import create_worker

    name = plan.settings.model
    logger.info("%s: up to %d workers with %s each.", name, placement.worker_count, placement.resources)
    if not executor.is_remote:
        plan.model.download()
    shards = plan.split_into_shards(SHARDS_PER_WORKER * placement.worker_count)
    factory = partial(create_worker, plan.settings, workspace.storage, context.writer)
    return WorkerPool(name, factory, shards, placement, concurrency=count_concurrent_shards(placement.resources))


def _run_pools(catalog: Catalog, executor: Executor, context: JobContext, pools: Sequence[WorkerPool]) -> None:
    """Run `pools` and publish their shard records. Only the driver publishes, so no requeued shard is duplicated."""
    unpublished_records: list[ShardRecord] = []
    timings = []
    started_at = published_at = time.monotonic()
    total_tokens = sum(work.token_count for pool in pools for work in pool.inputs)
    try:
        with (
            ProgressTracker("Extracting", total_tokens, "tokens") as progress,
            closing(executor.run_pools(context, pools)) as result_lists,
        ):
            for results in result_lists:
                for result in results:
                    timings.append(result.value.timings)
                    origin = {"node_id": result.node_id, "gpu_ids": result.gpu_ids}
                    unpublished_records.append(replace(result.value, record_id=make_unique_name(), **origin))
                progress.advance(sum(result.pool.inputs[result.index].token_count for result in results))
                flush_interval = min(_MAX_FLUSH_INTERVAL_SECONDS, _FLUSH_FRACTION * (time.monotonic() - started_at))
                if unpublished_records and time.monotonic() - published_at >= flush_interval:
                    records, unpublished_records = unpublished_records, []
                    catalog.publish(records)
                    published_at = time.monotonic()
    finally:
        if unpublished_records:
            catalog.publish(unpublished_records)
    logger.info("%s", describe_timings("Extraction", time.monotonic() - started_at, timings))
