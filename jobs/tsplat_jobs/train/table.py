"""Formats a grid as the paper's Table 1. The cells and means come from the SQL of the `transfer` views."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean

from tsplat.catalog import Catalog, queries
from tsplat.catalog.queries import TransferCell, Verdict
from tsplat.catalog.records import SplitRecord
from tsplat.data.benchmarks import BENCHMARKS
from tsplat.data.datasets import ANSWER_FAMILY, AUC_FAMILIES, MIXTURE_SEPARATOR, Datasets
from tsplat_jobs.datasets.overlap import describe_overlap
from tsplat_jobs.datasets.titles import FAMILY_TITLES, get_dataset_title
from tsplat_jobs.display import Section, TextTable, format_percent
from tsplat_jobs.train.answer_tables import build_answer_tables
from tsplat_jobs.train.evaluation import compute_evaluation_id
from tsplat_jobs.train.plan import Grid
from tsplat_readers.registry import STANDARD_VARIANT

_MEANS = {"Avg": "mean_accuracy", "ID": "id_accuracy", "OOD": "ood_accuracy"}


def list_evaluation_ids(grid: Grid, targets: Iterable[str]) -> list[str]:
    """Return the evaluation ids of the grid's standard variants on `targets`."""
    runs = [run for run in grid.runs if run.variant == STANDARD_VARIANT]
    return [
        compute_evaluation_id(run.id, grid.targets[name].subset)
        for name in targets
        for run in runs
        if run.can_score(grid.targets[name])
    ]


def build_grid_sections(catalog: Catalog, grid: Grid) -> list[Section]:
    """Return a title, a table for each family of targets, a table of means over the families, and notes."""
    datasets, stored_verdicts = Datasets(catalog), queries.get_verdicts(catalog)
    verdicts = {name: stored_verdicts.get(name, Verdict(name)) for name in (*grid.targets, *grid.donor_datasets)}
    excluded_datasets = {name for name, verdict in verdicts.items() if verdict.excluded}
    dataset_order = [*BENCHMARKS, *grid.targets]
    records = {name: datasets.get_record(name, "test") for name in sorted(grid.targets, key=dataset_order.index)}

    has_only_answers = all(record.family == ANSWER_FAMILY for record in records.values())
    title = f"{grid.settings.model}: {'results' if has_only_answers else 'selection accuracy'} in percent"
    seeds = dict.fromkeys(str(run.seed) for run in grid.runs if run.seed is not None)
    sections: list[Section] = [f"{title}, mean over seeds {', '.join(seeds)}" if len(seeds) > 1 else title]
    for family, family_title in FAMILY_TITLES.items():
        targets = [name for name, record in records.items() if record.family == family]
        if family == ANSWER_FAMILY:
            for name in targets:
                sections += build_answer_tables(catalog, list_evaluation_ids(grid, [name]), grid.targets[name].items)
        elif targets:
            header = ["Train", "Method", *(_format_label(name, excluded_datasets) for name in targets), *_MEANS]
            rows = _build_rows(catalog, grid, targets, excluded_datasets) + _build_footer(grid, targets, verdicts)
            sections.append(TextTable(header, rows, 2, family_title))
    averaged_families = {
        name: record.family for name, record in records.items() if record.family not in ("other", *AUC_FAMILIES)
    }
    if len(set(averaged_families.values())) > 1:
        rows = [
            row[:2] + row[-len(_MEANS) :]
            for row in _build_rows(catalog, grid, list(averaged_families), excluded_datasets)
        ]
        sections.append(TextTable(["Train", "Method", *_MEANS], rows, 2, "All families"))
    return [*sections, "\n".join(_list_notes(catalog, grid, records, verdicts))]


def _format_label(dataset: str, excluded_datasets: Collection[str]) -> str:
    is_excluded = any(name in excluded_datasets for name in dataset.split(MIXTURE_SEPARATOR))
    return get_dataset_title(dataset) + ("!" if is_excluded else "")


def _average_values(values: Sequence[float | None], expected_count: int) -> float | None:
    """Return the mean of `values`, or None unless exactly `expected_count` of them are not None."""
    non_null_values = [value for value in values if value is not None]
    return fmean(non_null_values) if len(non_null_values) == expected_count else None


def _build_rows(
    catalog: Catalog, grid: Grid, targets: Sequence[str], excluded_datasets: Collection[str]
) -> list[list[object]]:
    """Return a row for each donor and method: the labels, each target's metric and the `_MEANS`, over seeds."""
    cells: dict[tuple[str | None, str], list[TransferCell]] = defaultdict(list)
    for cell in queries.list_transfer_cells(catalog, list_evaluation_ids(grid, targets)):
        cells[cell.donor, cell.method].append(cell)
    runs = [run for run in grid.runs if run.variant == STANDARD_VARIANT]
    donors: list[str | None] = list(dict.fromkeys(run.donor for run in runs if run.donor))
    # Baselines have no donor only where no trained run has a result.
    if not donors or any(donor is None for donor, _ in cells):
        donors.insert(0, None)
    rows: list[list[object]] = []
    for donor in donors:
        for method, seed_count in Counter(run.method for run in runs if run.donor in (donor, None)).items():
            row_cells, values = cells[donor, method], []
            for name in targets:
                seed_values = [cell.accuracy for cell in row_cells if cell.target == name]
                values.append(_average_values(seed_values, seed_count))
            # Every cell of a seed contains that seed's means.
            for mean_column in _MEANS.values():
                values.append(
                    _average_values([getattr(cell, mean_column) for cell in row_cells], seed_count * len(targets))
                )
            rows.append([donor and _format_label(donor, excluded_datasets), method, *map(format_percent, values)])
    return rows


def _build_footer(grid: Grid, targets: Sequence[str], verdicts: Mapping[str, Verdict]) -> list[list[object]]:
    # A statement's chance level is an AUC of one half.
    chance_levels = [fmean(1 / max(2, len(item.candidates)) for item in grid.targets[name].items) for name in targets]
    footer = {"(chance)": list(map(format_percent, chance_levels))}
    if any(verdicts[name].shortcut for name in targets):
        footer["(shortcut)"] = [format_percent(verdicts[name].shortcut_accuracy) for name in targets]
    footer["(items)"] = [f"{len(grid.targets[name]):,}" for name in targets]
    return [[None, label, *values, *[None] * len(_MEANS)] for label, values in footer.items()]


def _list_notes(
    catalog: Catalog, grid: Grid, records: Mapping[str, SplitRecord], verdicts: Mapping[str, Verdict]
) -> list[str]:
    notes = [describe_overlap(record) for record in queries.list_overlaps(catalog, grid.donor_datasets, list(records))]
    for name, record in records.items():
        if rule := verdicts[name].shortcut:
            notes.append(f"The shortcut on {name} is {rule}, which needs no model; its score is on the whole split.")
        if record.is_subset:
            notes.append(f"{name} was read from {record.n_rows:,} of its {record.n_published:,} published rows.")
    if any(verdict.excluded for verdict in verdicts.values()):
        notes.append("! marks a dataset that the audit excludes. As a target, it is left out of Avg and OOD.")
    return notes
