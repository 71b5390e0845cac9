"""The `train-grid` job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import pyarrow as pa

from tsplat.catalog import Catalog, queries
from tsplat.workspace import Workspace
from tsplat_jobs.display import JobError, JobResult, Section, TextTable, format_size
from tsplat_jobs.executor.interface import Executor
from tsplat_jobs.train.groups import plan_tasks
from tsplat_jobs.train.plan import Grid, GridConfig, plan_grids
from tsplat_jobs.train.runner import describe_failures, list_missing_evaluations, list_missing_runs, log_grid, run_grids
from tsplat_jobs.train.runs import Run
from tsplat_jobs.train.table import build_grid_sections, list_evaluation_ids


@dataclass(frozen=True)
class GridResult(JobResult):
    results: pa.Table
    """This grid's rows of the `results` view. In a dry run, those that exist already."""
    sections: Sequence[Section]
    """The transfer tables or, in a dry run, the table of pending work."""

    def list_sections(self) -> Sequence[Section]:
        return self.sections


def train_grid(workspace: Workspace, executor: Executor, config: GridConfig) -> GridResult:
    """Train each method on each donor, and score it on each target. Work that is stored is not repeated.

    Raises:
        JobError: Some runs or evaluations failed. The others are stored, and are in the error's `result`.
        TsplatError: The configuration is invalid, or needs states that are not cached.
    """
    catalog, grids = workspace.catalog, plan_grids(workspace, config)
    evaluation_ids = [id for grid in grids for id in list_evaluation_ids(grid, grid.targets)]
    if config.dry_run:
        return GridResult(
            queries.select_results(catalog, evaluation_ids), [build_pending_table(catalog, grids, executor)]
        )
    run_grids(workspace, executor, grids)
    results = queries.select_results(catalog, evaluation_ids)
    sections = [section for grid in grids for section in build_grid_sections(catalog, grid)]
    failure_message = describe_failures(catalog, grids)
    if failure_message:
        raise JobError(failure_message, GridResult(results, sections))
    if len(results) < len(evaluation_ids):
        sections.append("`results` keeps larger runs than some of these, which are in `all_results`.")
    return GridResult(results, sections)


def build_pending_table(catalog: Catalog, grids: Sequence[Grid], executor: Executor) -> TextTable:
    """Return the tasks that the grids still need, with the bytes that each reads. `executor` may split tasks."""
    for grid in grids:
        log_grid(grid)
    runs = [run for run in list_missing_runs(catalog, grids) if run.train]
    evaluations = list_missing_evaluations(catalog, grids)
    tasks = []
    for task in plan_tasks(runs, executor, grids[0].memory_gb) if runs else []:
        tasks.append((task.runs[0].settings.model, _describe_runs(task.runs), task.count_read_bytes(catalog.storage)))
    for target, scored_runs in evaluations:
        description = f"score {len(scored_runs)} runs on {target.subset.dataset} {target.subset.split}"
        selection = reduce(or_, (run.trained_needs for run in scored_runs))
        tasks.append((target.settings.model, description, target.count_bytes(selection)))
    total_bytes = sum(byte_count for _, _, byte_count in tasks)
    tasks.append(("Total", f"{len(runs)} to train, {len(evaluations)} to score", total_bytes))
    rows = [(model, description, format_size(byte_count)) for model, description, byte_count in tasks]
    return TextTable(("Model", "Task", "Reads"), rows, text_columns=2)


def _describe_runs(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        return f"train {runs[0]}"
    methods = ", ".join(dict.fromkeys(run.method for run in runs))
    description = f"train {len(runs)} runs ({methods}) on {runs[0].donor}"
    seeds = [str(seed) for seed in dict.fromkeys(run.seed for run in runs) if seed is not None]
    return f"{description}, seed {','.join(seeds)}" if seeds else description
