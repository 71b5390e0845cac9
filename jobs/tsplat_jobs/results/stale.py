"""Tables of the results that must be computed again, each with the command that does so."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tsplat.catalog import Catalog
from tsplat_jobs.results import queries
from tsplat_jobs.results.commands import GridOptions, format_command
from tsplat_jobs.results.comparison import is_outdated
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Table
from tsplat_jobs.results.queries import Evaluation
from tsplat_jobs.results.variants import StudyVariant
from tsplat_readers.registry import METHODS, STANDARD_VARIANT


def build_stale_tables(catalog: Catalog, models: Sequence[ModelResults]) -> Iterator[Table]:
    """Yield a table of the withheld evaluations and one of the outdated runs of `models`, unless they are empty."""
    caption = (
        "Withheld results. An earlier tsplat scored these on items that the donor trains on, so they are in no table "
        "or mean until they are scored again."
    )
    yield from _build_table(catalog, caption, queries.list_withheld_results(catalog))
    caption = "Outdated runs. An earlier version of their method's algorithm trained them."
    evaluations = [row for results in models for row in results.list_grid_evaluations() if is_outdated(row)]
    yield from _build_table(catalog, caption, evaluations)


def _build_table(catalog: Catalog, caption: str, evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    groups: dict[tuple[str, str | None, StudyVariant], list[Evaluation]] = defaultdict(list)
    for row in evaluations:
        groups[row.model, row.grid_cache_id, StudyVariant(row.method, row.variant)].append(row)
    rows = []
    for (model, cache_id, variant), group in groups.items():
        # The catalog has neither a custom reader's path, nor the file of recorded scores, nor a variant's study.
        is_builtin = variant.method in METHODS and variant.variant == STANDARD_VARIANT and group[0].kind != "recorded"
        for options in GridOptions(catalog, model, cache_id).infer_options(group):
            command = "Repeat the command that produced it."
            if is_builtin:
                command = format_command(catalog, "train-grid", {**options, "methods": variant.method})
            rows.append((model, options["donors"], options["targets"], str(variant), command))
    if rows:
        yield Table(caption, ("Model", "Donor", "Target", "Method", "Command"), rows)
