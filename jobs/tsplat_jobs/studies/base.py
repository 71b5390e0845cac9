"""The definition of a study: its runs, its measurements and its presentation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tsplat.cache.cache import Cache
from tsplat.catalog import Catalog
from tsplat.catalog.records import MeasureRecord, RunRecord
from tsplat.io.hashing import compute_digest
from tsplat.io.provenance import get_utc_now
from tsplat.io.storage import Storage
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.results.comparison import compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Output, Table
from tsplat_jobs.results.transfer import build_difference_table, build_overview_plot, build_transfer_tables
from tsplat_jobs.results.variants import THREE_STREAM, StudyVariant
from tsplat_jobs.train.plan import Grid
from tsplat_jobs.train.runs import Run


@dataclass(frozen=True)
class MeasuredValues:
    """One row of the `measures` view."""

    layer: int
    metrics: Mapping[str, Any]
    """Numbers by name, stored in the `figures` column."""
    subject: str | None = None


@dataclass(frozen=True)
class Measurement:
    """A unit of work that reads a target's cached states. It runs once for each `id`."""

    analysis: str
    """The study's name."""
    target: Cache
    compute: Callable[[Cache, Storage], Iterable[MeasuredValues]]
    """Takes `target` and the workspace's storage. It runs on a worker, so it must be picklable."""
    run_id: str | None = None
    """The run that is measured, if any."""
    algorithm_versions: Mapping[str, int] = field(default_factory=dict)
    """The version of each other method whose run `compute` reads. They are part of `id`, and stored with the rows."""

    @property
    def id(self) -> str:
        settings = self.target.settings
        # Version 1 is omitted, so that the measurements that format 1 stored keep their ids.
        versions = [f"{method}/{version}" for method, version in sorted(self.algorithm_versions.items()) if version > 1]
        return compute_digest(self.analysis, settings.model, settings.id, self.target.subset.id, self.run_id, *versions)

    def execute(self, context: JobContext, report_progress: Callable[[float], None]) -> None:
        """Compute the rows and publish them as one record."""
        assert context.storage
        started_at = get_utc_now()
        rows = list(self.compute(self.target, context.storage))
        versions = {_format_version_key(method): version for method, version in self.algorithm_versions.items()}
        records = [
            MeasureRecord(
                measure_id=self.id,
                analysis=self.analysis,
                model=self.target.settings.model,
                cache_id=self.target.settings.id,
                run_id=self.run_id,
                target=self.target.subset.dataset,
                version=self.target.subset.version,
                n_items=len(self.target),
                subject=row.subject,
                layer=row.layer,
                figures={**row.metrics, **versions},
                started_at=started_at,
            )
            for row in rows
        ]
        Catalog(context.storage).publish(records)


def _format_version_key(method: str) -> str:
    return f"{method} version"


def get_measured_version(measure: MeasureRecord, method: str) -> int:
    """Return the algorithm version of the run of `method` that `measure` was computed from."""
    return int(measure.figures.get(_format_version_key(method), 1))


def select_runs(grid: Grid, variant: StudyVariant) -> list[Run]:
    """Return the planned runs of `variant`, for all donors and seeds."""
    return [run for run in grid.runs if StudyVariant(run.method, run.variant) == variant]


def present_accuracies(study: Study, results: ModelResults) -> Iterator[Output]:
    """Yield the default presentation: accuracies, differences from `study.reference`, and parameter counts."""
    comparisons = compare_variants(results, study.variants)
    if not comparisons:
        return
    yield from build_overview_plot(comparisons)
    for comparison in comparisons:
        yield from build_transfer_tables(comparison, study.name)
    yield from build_difference_table(comparisons, study.reference)
    rows = [
        (comparisons[0].get_label(variant), f"{runs[0].first_evaluation.n_parameters or 0:,}")
        for variant, runs in comparisons[0].runs.items()
    ]
    yield Table("Trainable parameters.", ("Reader", "Parameters"), rows)


@dataclass(frozen=True, kw_only=True)
class Study:
    """A set of runs and measurements, and the tables and plots that present them."""

    name: str
    """The argument of `tsplat study`, and the study's anchor in the report."""
    title: str
    variants: Sequence[StudyVariant] = ()
    """Trained for each donor and seed. Studies that list the same variant share its runs."""
    reference: StudyVariant = THREE_STREAM
    """The variant that the default presentation compares with each other one."""
    plan_measurements: Callable[[Grid, Mapping[str, RunRecord]], Iterable[Measurement]] | None = None
    """Called after training, with one model's grid and the records of the finished runs by run id."""
    present: Callable[[Study, ModelResults], Iterable[Output]] = present_accuracies
    """Builds the tables and plots from the catalog alone. It yields nothing if the study has not been run."""

    def build_outputs(self, results: ModelResults) -> list[Output]:
        """Return the study's tables and plots for one model and cache."""
        return list(self.present(self, results))
