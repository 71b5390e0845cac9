"""Trains the runs that planned grids lack, and scores them where they have not been scored."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tsplat.cache.cache import Cache
from tsplat.catalog import Catalog, queries
from tsplat.catalog.records import GridRecord
from tsplat.io.timings import describe_timings
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.overlap import OverlapIndex
from tsplat_jobs.executor.context import JobContext, start_job
from tsplat_jobs.executor.interface import Executor, Task
from tsplat_jobs.train.evaluation import EvaluationRequest, compute_evaluation_id, evaluate_runs, make_evaluation_record
from tsplat_jobs.train.groups import plan_tasks
from tsplat_jobs.train.plan import Grid
from tsplat_jobs.train.runs import Run
from tsplat_jobs.train.task import TrainingTask, estimate_reading_cost
from tsplat_jobs.train.variants import format_previous_version_variant, is_cross_model
from tsplat_readers.registry import STANDARD_VARIANT, ScorerConfig

logger = logging.getLogger(__name__)


def run_grids(workspace: Workspace, executor: Executor, grids: Sequence[Grid], select_caches: bool = True) -> None:
    """Train and score what is missing. A task that fails is recorded, and the others continue.

    With `select_caches`, `results` then shows these grids' caches.
    """
    catalog = workspace.catalog
    for grid in grids:
        log_grid(grid)
    with start_job(workspace.storage, "train-grid", (grid.settings.id for grid in grids)) as context:
        overlap = OverlapIndex(catalog)
        for grid in grids:
            overlap.add_pairs(grid.donor_datasets, list(grid.targets))
            _relabel_reader_versions(catalog, grid)
        overlap.publish()
        _train_missing_runs(catalog, executor, context, grids)
        _evaluate_missing_targets(catalog, executor, context, grids, overlap)
        for grid in grids:
            # Relabel again, since a concurrent job may have published runs of another reader version.
            _relabel_reader_versions(catalog, grid)
            if select_caches and not grid.settings.control:
                _select_cache(catalog, grid)
        catalog.compact()


def log_grid(grid: Grid) -> None:
    """Log the grid's cache, and the item counts of its donors and targets."""
    donors = [f"{name} {len(train):,} + {len(val):,} val" for name, (train, val) in grid.donors.items()]
    logger.info("Cache %s", grid.settings)
    logger.info("  Donor items: %s", ", ".join(donors) or "none")
    logger.info("  Target items: %s", ", ".join(f"{name} {len(cache):,}" for name, cache in grid.targets.items()))


def list_missing_runs(catalog: Catalog, grids: Sequence[Grid]) -> list[Run]:
    """Return the runs that have no successful record."""
    finished_runs = queries.get_finished_runs(catalog)
    return [run for grid in grids for run in grid.runs if run.id not in finished_runs]


def list_missing_evaluations(catalog: Catalog, grids: Sequence[Grid]) -> list[tuple[Cache, list[Run]]]:
    """Return each split that some runs have not been scored on, with those runs."""
    finished_ids = queries.list_finished_evaluation_ids(catalog)
    return [
        (target, missing_runs)
        for grid in grids
        for target, runs in grid.evaluations
        if (missing_runs := [run for run in runs if compute_evaluation_id(run.id, target.subset) not in finished_ids])
    ]


def _train_missing_runs(catalog: Catalog, executor: Executor, context: JobContext, grids: Sequence[Grid]) -> None:
    missing_runs = list_missing_runs(catalog, grids)
    if baselines := [run.to_record() for run in missing_runs if not run.train]:
        catalog.publish(baselines)
    runs = [run for run in missing_runs if run.train]
    trained_count = sum(bool(run.train) for grid in grids for run in grid.runs) - len(runs)
    logger.info("Runs to train: %d. Trained already: %d.", len(runs), trained_count)
    tasks = plan_tasks(runs, executor, grids[0].memory_gb) if runs else []
    if retry_runs := _run_training_tasks(catalog, executor, context, tasks):
        finished_runs = queries.get_finished_runs(catalog)
        # A task may have failed for lack of memory, so a retry keeps no states in memory.
        retry_tasks = [TrainingTask([run]) for run in retry_runs if run.id not in finished_runs]
        _run_training_tasks(catalog, executor, context, retry_tasks)


def _run_training_tasks(
    catalog: Catalog, executor: Executor, context: JobContext, tasks: Sequence[TrainingTask]
) -> list[Run]:
    """Run `tasks`, and return the runs to retry alone.

    A whole task fails if a shared read fails or its process is lost. One run may cause either, so the failure is
    recorded only for a task with one run.
    """
    retry_runs: list[Run] = []
    timings = []
    started_at = time.monotonic()
    for result in executor.run_tasks(context, "Training", [task.create_executor_task() for task in tasks]):
        if not result.error:
            timings += result.value
            continue
        group = tasks[result.index].runs
        if len(group) == 1:
            catalog.publish([replace(group[0].to_record(), error=result.error)])
        else:
            logger.warning("A group of %d runs failed, so each is retried alone: %s", len(group), result.error)
            retry_runs += group
    if timings:
        logger.info("%s", describe_timings("Training", time.monotonic() - started_at, timings))
    return retry_runs


def _evaluate_missing_targets(
    catalog: Catalog, executor: Executor, context: JobContext, grids: Sequence[Grid], overlap: OverlapIndex
) -> None:
    records = queries.get_finished_runs(catalog)
    pending_evaluations = [
        (target, trained_runs)
        for target, runs in list_missing_evaluations(catalog, grids)
        if (trained_runs := [run for run in runs if run.id in records])
    ]
    tasks = []
    for target, runs in pending_evaluations:
        requests = [
            EvaluationRequest(records[run.id], overlap.find_left_out(records[run.id].donor_versions, target.subset))
            for run in runs
        ]
        cost = sum(estimate_reading_cost(target, run.needs) for run in runs)
        tasks.append(
            Task(partial(evaluate_runs, requests, target), cost, any(run.needs.tokens == "all" for run in runs))
        )
    overlap.publish()
    timings = []
    started_at = time.monotonic()
    for result in executor.run_tasks(context, "Scoring", tasks):
        if result.error:
            target, runs = pending_evaluations[result.index]
            catalog.publish([make_evaluation_record(run.id, target.subset, result.error) for run in runs])
        else:
            timings.append(result.value)
    if timings:
        logger.info("%s", describe_timings("Scoring", time.monotonic() - started_at, timings))


def _select_cache(catalog: Catalog, grid: Grid) -> None:
    """Select the grid's cache for `results`. One cache per model ensures that no mean mixes prompts or weights."""
    model, cache_id = grid.settings.model, grid.settings.id
    previous_id = queries.get_selected_cache_id(catalog, model)
    if previous_id != cache_id:
        superseded_ids = queries.list_record_ids(catalog, GridRecord, model=[model])
        catalog.publish([GridRecord(model=model, cache_id=cache_id)], supersedes=superseded_ids)
        logger.info("`results` now shows cache %s for %s. Cache %s is in `all_results`.", cache_id, model, previous_id)


def _relabel_reader_versions(catalog: Catalog, grid: Grid) -> None:
    """Set `variant` on a custom reader's runs by code version, so that `results` has only the current version."""
    digests = {run.method: run.scorer_config.code_digest for run in grid.runs if run.variant == STANDARD_VARIANT}
    for method, current_digest in digests.items():
        for record in queries.list_method_runs(catalog, grid.settings.model, method) if current_digest else ():
            config = json.loads(record.config)
            digest = ScorerConfig(config["kind"], config.get("settings", {})).code_digest
            if digest is None or is_cross_model(record.variant):
                continue
            variant = STANDARD_VARIANT if digest == current_digest else format_previous_version_variant(digest)
            if record.variant != variant:
                catalog.publish([replace(record, variant=variant, record_id=None)], supersedes=[str(record.record_id)])


def describe_failures(catalog: Catalog, grids: Sequence[Grid]) -> str | None:
    """Return a message that groups the grids' failed tasks by cause, or None if every evaluation exists."""
    unscored_runs = {
        (run.id, target.subset.dataset): run
        for target, runs in list_missing_evaluations(catalog, grids)
        for run in runs
    }
    if not unscored_runs:
        return None
    runs = {run.id: run for run in unscored_runs.values()}
    failures_by_cause: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for failure in queries.list_latest_failures(catalog):
        if failure.target is None and failure.run_id in runs:
            failures_by_cause[failure.error]["training"].add(str(runs[failure.run_id]))
        elif (failure.run_id, failure.target) in unscored_runs:
            failures_by_cause[failure.error][f"scoring {failure.target} with"].add(runs[failure.run_id].method)
    lines = ["Part of the grid failed, and the rest is saved. Running it again retries only these:"]
    for cause, names_by_action in failures_by_cause.items():
        actions = (f"{action} {' and '.join(sorted(names))}" for action, names in names_by_action.items())
        lines.append(f"  {'; '.join(actions)}: {cause}")
    return "\n".join(lines)
