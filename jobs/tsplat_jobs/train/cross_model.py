"""The `evaluate` job: scores a trained detector on another model's cache."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from tsplat.cache.settings import CacheSettings
from tsplat.catalog import queries
from tsplat.catalog.records import RunRecord
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.workspace import Workspace
from tsplat_jobs.detectors.stored import find_run, read_detector_files
from tsplat_jobs.display import JobResult, Section, TextTable, format_percent
from tsplat_jobs.executor.interface import Executor
from tsplat_jobs.train.evaluation import compute_evaluation_id
from tsplat_jobs.train.plan import GridConfig, plan_grids, require_step_targets
from tsplat_jobs.train.runner import describe_failures, run_grids
from tsplat_jobs.train.runs import Run
from tsplat_jobs.train.variants import format_cross_model_variant
from tsplat_readers.registry import ScorerConfig
from tsplat_readers.serialization import unpack_scorer

_CACHE_COLUMNS = ("run_id", "model", "variant", "cache_id", "grid_cache_id", "prompt", "model_revision")
_METRIC_HEADINGS = {"accuracy": "Accuracy", "ci_low": "Low", "ci_high": "High", "auc": "AUC"}


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossModelRun(Run):
    """A run that reuses the detector of `original` on another cache."""

    original: RunRecord

    @cached_property
    def id(self) -> str:
        return compute_digest(self.original.run_id, self.settings.model, self.settings.id)

    @property
    def reads_steps(self) -> bool:
        return self.original.step_threshold is not None

    def to_record(self) -> RunRecord:
        cross_model_record = super().to_record()
        return replace(
            self.original, record_id=None, **{name: getattr(cross_model_record, name) for name in _CACHE_COLUMNS}
        )


@dataclass(frozen=True)
class CrossModelResult(JobResult):
    method: str
    variant: str
    results: pa.Table
    """Rows of the `all_results` view."""

    def list_sections(self) -> Sequence[Section]:
        rows = [
            (row["model"], row["target"], row["n_items"], *(format_percent(row[name]) for name in _METRIC_HEADINGS))
            for row in self.results.to_pylist()
        ]
        title = f"{self.method}, variant {self.variant} in `all_results`, in percent"
        return [TextTable(("Model", "Target", "Items", *_METRIC_HEADINGS.values()), rows, 2, title)]


def evaluate_on_other_models(
    workspace: Workspace, executor: Executor, run_id: str, config: GridConfig, trust_code: bool = False
) -> CrossModelResult:
    """Score a run's detector on the models and targets of `config`. The selection in `results` does not change.

    Raises:
        TsplatError: A model has another shape or lacks the states that the detector reads, or scoring failed.
    """
    record = find_run(workspace.catalog, run_id)
    files = read_detector_files(workspace.storage, record)
    selection, description = unpack_scorer(files, trust_code).needs, json.loads(files["detector.json"])
    trained_settings = CacheSettings.from_row(description["cache"])
    variant = format_cross_model_variant(trained_settings.model, record.variant)
    grids = plan_grids(
        workspace, replace(config, prompt=record.prompt, shots=trained_settings.parsed_template.shot_count)
    )
    for grid in grids:
        settings = grid.settings
        trained_settings.require_shape(settings.model, settings.n_layers, settings.width)
        if settings.id == trained_settings.id:
            raise TsplatError(f"{settings.model} is this detector's own model. `tsplat train-grid` scores it there.")
        scorer_config = ScorerConfig(**description["design"])
        if not scorer_config.can_read_cache(settings, selection):
            raise TsplatError(
                f"This detector reads {selection}, but cache {settings.id} keeps {settings.describe_states()}."
            )
        grid.runs = [CrossModelRun(settings, record.method, variant, scorer_config, original=record)]
        require_step_targets(grid)
    run_grids(workspace, executor, grids, select_caches=False)
    if failure_message := describe_failures(workspace.catalog, grids):
        raise TsplatError(failure_message)
    evaluation_ids = [
        compute_evaluation_id(grid.runs[0].id, cache.subset) for grid in grids for cache in grid.targets.values()
    ]
    return CrossModelResult(
        record.method, variant, queries.select_results(workspace.catalog, evaluation_ids, "all_results")
    )
