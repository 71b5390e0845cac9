"""Runs studies: trains the missing runs, computes the missing measurements, and builds tables."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tsplat.cache.cache import Cache
from tsplat.cache.index import CacheIndex
from tsplat.catalog import queries
from tsplat.data.datasets import Datasets
from tsplat.errors import TsplatError, require_known
from tsplat.workspace import Workspace
from tsplat_jobs.display import JobError, JobResult, Section, TextTable, format_size
from tsplat_jobs.executor.context import start_job
from tsplat_jobs.executor.interface import Executor, Task
from tsplat_jobs.extract.plan import ModelPlan
from tsplat_jobs.extract.runner import run_plans
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Output, Plot, Table
from tsplat_jobs.results.variants import StudyVariant
from tsplat_jobs.studies import STUDIES
from tsplat_jobs.studies.base import Measurement, Study, select_runs
from tsplat_jobs.train.job import build_pending_table
from tsplat_jobs.train.plan import Grid, GridConfig, plan_grids
from tsplat_jobs.train.runner import describe_failures, run_grids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudySection:
    """The tables and plots of one study for one model."""

    study: str
    title: str
    model: str
    outputs: Sequence[Output]


@dataclass(frozen=True)
class StudyResult(JobResult):
    """The result of `run_study`."""

    n_runs: int
    """The number of runs that the studies consist of, including those that were already trained."""
    sections: Sequence[StudySection] = ()
    """One for each model and study. Empty after a dry run."""
    pending: TextTable | None = None
    """After a dry run, the tasks that are missing."""

    @property
    def tables(self) -> list[Table]:
        return [output for section in self.sections for output in section.outputs if isinstance(output, Table)]

    @property
    def plots(self) -> list[Plot]:
        return [output for section in self.sections for output in section.outputs if isinstance(output, Plot)]

    def list_sections(self) -> Sequence[Section]:
        display_sections: list[Section] = [self.pending] if self.pending else []
        for section in self.sections:
            display_sections += [f"{section.title}: {section.model}", *map(_convert_output, section.outputs)]
        return display_sections


def _convert_output(output: Output) -> Section:
    if isinstance(output, Plot):
        return f"`tsplat report` draws: {output.caption}"
    text_columns = [any(isinstance(row[index], str) for row in output.rows) for index in range(len(output.header))]
    return TextTable(output.header, output.rows, text_columns, output.caption)


@dataclass(frozen=True)
class _Control:
    """A variant that repeats its method's standard runs on the same items of a control cache."""

    grid: Grid
    variant: StudyVariant
    extraction: ModelPlan


def run_study(workspace: Workspace, executor: Executor, name: str, config: GridConfig) -> StudyResult:
    """Run a study, computing only the runs and measurements that the workspace lacks.

    Args:
        workspace: The workspace that holds the caches.
        executor: Runs the work.
        name: A key of `STUDIES`, or `all`.
        config: The models, donors, targets, seeds and limits. Its `methods` are ignored.

    Raises:
        JobError: A run or a measurement failed.
        TsplatError: `name` is unknown, or `config` cannot be satisfied by the caches.
    """
    require_known("study", name, [*STUDIES, "all"])
    studies = list(STUDIES.values()) if name == "all" else [STUDIES[name]]
    variants = list(dict.fromkeys(variant for study in studies for variant in study.variants))
    grids = _plan_study_grids(workspace, config, [variant for variant in variants if not variant.has_control_cache])
    control_variants = [variant for variant in variants if variant.has_control_cache]
    controls = [_plan_control(workspace, grid, variant) for grid in grids for variant in control_variants]
    extractions = [control.extraction for control in controls]

    run_count = sum(len(grid.runs) for grid in grids)
    run_count += sum(len(select_runs(control.grid, StudyVariant(control.variant.method))) for control in controls)
    logger.info("Runs in %s: %d.", name, run_count)
    if control_bytes := sum(subset.byte_count for plan in extractions for subset in plan.subsets):
        logger.info("The controls first extract %s to separate caches.", format_size(control_bytes))
    if config.dry_run:
        return StudyResult(run_count, pending=build_pending_table(workspace.catalog, grids, executor))

    if extractions:
        run_plans(workspace, executor, extractions)
    all_grids = grids + [_build_control_grid(workspace, control) for control in controls]
    run_grids(workspace, executor, all_grids)
    measurement_errors = _run_measurements(workspace, executor, studies, grids)

    sections = []
    for grid in grids:
        results = ModelResults(workspace.catalog, grid.settings.model, grid.settings.id)
        sections += [
            StudySection(study.name, study.title, results.model, study.build_outputs(results)) for study in studies
        ]
    result = StudyResult(run_count, sections)

    failure_message = describe_failures(workspace.catalog, all_grids)
    messages = [failure_message] if failure_message else []
    if measurement_errors:
        messages.append("\n  ".join(["Part of the study failed, and the rest is saved:", *measurement_errors]))
    if messages:
        raise JobError("\n".join(messages), result)
    return result


def _plan_study_grids(workspace: Workspace, config: GridConfig, variants: Sequence[StudyVariant]) -> list[Grid]:
    """Plan a grid for each model, with only the multiple-choice datasets."""
    method_variants = [(variant.method, variant.variant, variant.scorer_config) for variant in variants]
    grids = plan_grids(workspace, replace(config, variants=method_variants))
    for grid in grids:
        grid.targets = {name: cache for name, cache in grid.targets.items() if cache.subset.is_multiple_choice}
        grid.donors = {name: splits for name, splits in grid.donors.items() if splits[0].subset.is_multiple_choice}
        grid.runs = [run for run in grid.runs if run.donor is None or run.donor in grid.donors]
        if not grid.targets:
            raise TsplatError("A study needs a multiple-choice target, and these hold statements or labelled answers.")
    return grids


def _plan_control(workspace: Workspace, grid: Grid, variant: StudyVariant) -> _Control:
    settings = replace(grid.settings, control=variant.variant)
    extraction = ModelPlan(settings.find_model(), CacheIndex(workspace.catalog, settings))
    donor_caches = [cache for splits in grid.donors.values() for cache in splits]
    for cache in (*donor_caches, *grid.targets.values()):
        for subset in cache.subset.parts:
            extraction.add_subset(subset)
    return _Control(grid, variant, extraction)


def _build_control_grid(workspace: Workspace, control: _Control) -> Grid:
    """Return the control's runs. Its cache must have been extracted."""
    grid, settings = control.grid, control.extraction.settings
    index, datasets = CacheIndex(workspace.catalog, settings), Datasets(workspace.catalog)

    def open_same_items(cache: Cache) -> Cache:
        subsets = cache.subset.parts
        return Cache.mix(
            [index.open_split(datasets, subset.dataset, subset.split, len(subset.items)) for subset in subsets]
        )

    donors = {name: (open_same_items(train), open_same_items(val)) for name, (train, val) in grid.donors.items()}
    targets = {name: open_same_items(cache) for name, cache in grid.targets.items()}
    runs = []
    for run in select_runs(grid, StudyVariant(control.variant.method)):
        assert run.donor is not None
        train, val = donors[run.donor]
        variant = control.variant.variant
        runs.append(
            replace(run, settings=settings, variant=variant, train=train, val=val, grid_cache_id=grid.settings.id)
        )
    return Grid(settings, donors, targets, runs)


def _run_measurements(
    workspace: Workspace, executor: Executor, studies: Sequence[Study], grids: Sequence[Grid]
) -> list[str]:
    """Execute the measurements that have no record, and return a message for each that fails."""
    recorded_ids = queries.list_measure_ids(workspace.catalog)
    run_records = queries.get_finished_runs(workspace.catalog)
    pending_measurements: list[Measurement] = []
    for grid in grids:
        for study in studies:
            if study.plan_measurements:
                planned_measurements = study.plan_measurements(grid, run_records)
                pending_measurements += [
                    measurement for measurement in planned_measurements if measurement.id not in recorded_ids
                ]
    tasks = [Task(measurement.execute, len(measurement.target)) for measurement in pending_measurements]
    with start_job(workspace.storage, "study", (grid.settings.id for grid in grids)) as context:
        failures = [result for result in executor.run_tasks(context, "Measuring", tasks) if result.error]
    messages = []
    for failure in failures:
        measurement = pending_measurements[failure.index]
        messages.append(f"{measurement.analysis} on {measurement.target.subset.dataset}: {failure.error}")
    return messages
