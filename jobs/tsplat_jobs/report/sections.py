"""The report's sections, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tsplat.cache.settings import CacheSettings
from tsplat.catalog import Catalog
from tsplat.io.hashing import compute_digest
from tsplat_jobs.results.answers import build_answer_outputs
from tsplat_jobs.results.caches import CacheChoice
from tsplat_jobs.results.calibration import build_calibration_outputs
from tsplat_jobs.results.commands import GridOptions, format_command
from tsplat_jobs.results.comparison import Comparison, compare_grid
from tsplat_jobs.results.diagnostics import build_disagreement_tables, build_training_plots
from tsplat_jobs.results.differences import build_method_differences, build_mixture_differences
from tsplat_jobs.results.finding import build_finding_plot, describe_finding
from tsplat_jobs.results.grid import build_grid_outputs
from tsplat_jobs.results.means import select_means
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Output, Table
from tsplat_jobs.results.provenance import build_audit_tables, build_provenance_tables
from tsplat_jobs.results.stale import build_stale_tables
from tsplat_jobs.results.steps import build_step_tables
from tsplat_jobs.results.summary import build_summary_tables
from tsplat_jobs.studies import STUDIES

_CALIBRATED_METHODS = "ensemble,calibrated-likelihood"
"""The methods to suggest if no run has probabilities."""


@dataclass(frozen=True)
class Section:
    """A heading and its tables and plots."""

    name: str
    """The HTML anchor, and the prefix of the section's file names."""
    title: str
    outputs: Sequence[Output]
    commands: Sequence[str] = ()
    """The commands that produce the section's data, shown if `outputs` is empty."""
    paragraphs: Sequence[str] = ()
    """The text above `outputs`."""


def format_report_command(catalog: Catalog, cache: CacheSettings) -> str:
    """Return the command that reports `cache`."""
    return format_command(catalog, "report", {"cache": cache.id})


def build_sections(catalog: Catalog, choice: CacheChoice) -> list[Section]:
    """Return the sections for the caches in `choice`, with the finding first and the empty ones last."""
    models = [ModelResults(catalog, model, cache_id) for model, cache_id in choice.cache_ids.items()]
    question_grids = [compare_grid(results) for results in models]
    auc_grids = [compare_grid(results, by_auc=True) for results in models]
    sections = list(_build_opening_sections([question_grids, auc_grids]))
    summary = [*build_summary_tables(question_grids + auc_grids), *build_stale_tables(catalog, models)]
    sections.append(Section("summary", "Summary", summary, [format_command(catalog, "train-grid")]))
    if choice.omitted:
        sections.append(Section("caches", "Caches", _build_cache_tables(catalog, choice)))
    for results, grid, auc_grid in zip(models, question_grids, auc_grids, strict=True):
        sections += _build_model_sections(catalog, results, grid, auc_grid, is_only_model=len(models) == 1)
    audits, provenance = list(build_audit_tables(catalog)), list(build_provenance_tables(catalog))
    sections.append(Section("audits", "Audits", audits, [format_command(catalog, "audit-length")]))
    extract_command = format_command(catalog, "extract", {"models": "MODEL"})
    sections.append(Section("provenance", "Provenance", provenance, [extract_command]))
    return sorted(sections, key=lambda section: not section.outputs)


def _build_opening_sections(grids_by_metric: Sequence[Sequence[Sequence[Comparison]]]) -> Iterator[Section]:
    """Yield the finding and the paired comparisons of all models, unless they are empty."""
    plots, paragraphs = [], []
    method_differences: list[Output] = []
    mixture_differences: list[Output] = []
    for grids in grids_by_metric:
        if means := select_means(grids):
            plots.append(build_finding_plot(means, grids))
            paragraphs.append(describe_finding(means))
            method_differences += build_method_differences(means)
            mixture_differences += build_mixture_differences(means)
    if plots:
        yield Section("finding", "Finding", plots, paragraphs=list(filter(None, paragraphs)))
    if method_differences:
        yield Section("paired", "Paired comparisons", method_differences)
    if mixture_differences:
        yield Section("mixtures", "Mixtures against single donors", mixture_differences)


def _build_cache_tables(catalog: Catalog, choice: CacheChoice) -> list[Table]:
    header = ("Model", "Cache", "Extraction options")
    tables = []
    if rows := [(cache.model, cache.id, cache.describe_options()) for cache in choice.included]:
        tables.append(Table("Caches in this report.", header, rows))
    omitted_rows = [
        (cache.model, cache.id, cache.describe_options(), format_report_command(catalog, cache))
        for cache in choice.omitted
    ]
    tables.append(Table("Caches whose results this report leaves out.", (*header, "Command"), omitted_rows))
    return tables


def _build_model_sections(
    catalog: Catalog,
    results: ModelResults,
    grid: Sequence[Comparison],
    auc_grid: Sequence[Comparison],
    is_only_model: bool,
) -> Iterator[Section]:
    model = results.model
    suffix = "" if is_only_model else f"-{compute_digest(model)[:6]}"
    prefix = "" if is_only_model else f"{model}: "
    evaluations, grid_options = results.list_grid_evaluations(), GridOptions(catalog, model, results.cache_id)
    option_sets = grid_options.infer_options(evaluations)
    grid_commands = [format_command(catalog, "train-grid", options) for options in option_sets]
    calibration_commands = [
        format_command(catalog, "train-grid", {**options, "methods": _CALIBRATED_METHODS}) for options in option_sets
    ]
    # A study trains several variants, so it uses one seed, as it does by default.
    study_option_sets = grid_options.infer_options(evaluations, max_seed_count=1)

    grid_outputs = list(build_grid_outputs(grid, auc_grid))
    yield Section(f"grid{suffix}", f"{model}: transfer (Tables 1, 2, 9)", grid_outputs, grid_commands)
    if answer_outputs := list(build_answer_outputs(auc_grid)):
        yield Section(f"answers{suffix}", f"{prefix}Labelled answers", answer_outputs)
    if step_tables := list(build_step_tables(auc_grid)):
        yield Section(f"steps{suffix}", f"{prefix}Steps", step_tables)
    calibration = list(build_calibration_outputs(results))
    yield Section(f"single{suffix}", f"{prefix}Single answers", calibration, calibration_commands)
    training_plots = list(build_training_plots([*grid, *auc_grid]))
    training_section = Section(f"training{suffix}", f"{prefix}Training", training_plots, grid_commands)
    if auc_grid and not grid:
        # Studies and disagreements need multiple choice.
        yield training_section
        return
    for name, study in STUDIES.items():
        commands = [format_command(catalog, f"study {name}", options) for options in study_option_sets]
        yield Section(name + suffix, prefix + study.title, study.build_outputs(results), commands)
    yield training_section
    disagreements = list(build_disagreement_tables(grid))
    yield Section(f"items{suffix}", f"{prefix}Items on which detectors disagree", disagreements, grid_commands)
