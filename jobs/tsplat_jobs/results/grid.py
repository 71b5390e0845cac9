"""The details of one model's grid: differences by target, a table for each donor, probe layers and seed spread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import stdev

from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.published import get_published_mean
from tsplat_jobs.results.transfer import GRID, build_transfer_tables
from tsplat_jobs.results.variants import MOTION, PROBE, THREE_STREAM

_MAX_EXPANDED_TABLES = 6


def build_grid_outputs(comparisons: Sequence[Comparison], auc_comparisons: Sequence[Comparison]) -> Iterator[Output]:
    """Yield the tables and plots of a model's grid, given its `compare_grid` for each metric."""
    yield from _build_difference_heatmap(comparisons)
    all_comparisons = [*comparisons, *auc_comparisons]
    tables = [table for comparison in all_comparisons for table in build_transfer_tables(comparison, GRID)]
    yield from (replace(table, collapsed=len(tables) > _MAX_EXPANDED_TABLES) for table in tables)
    yield from _build_probe_layer_table(all_comparisons)
    yield from _build_seed_spread_table(comparisons)


def _build_difference_heatmap(comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    comparisons = [
        comparison for comparison in comparisons if THREE_STREAM in comparison.runs and MOTION in comparison.runs
    ]
    names = list(dict.fromkeys(target.name for comparison in comparisons for target in comparison.targets))
    if not names:
        return
    differences, in_domain_cells = {}, set()
    for row_index, comparison in enumerate(comparisons):
        for target in comparison.targets:
            cell = (row_index, names.index(target.name))
            differences[cell] = Number.from_estimate(comparison.estimate_difference(THREE_STREAM, MOTION, [target]))
            if target.name in comparison.donor_datasets:
                in_domain_cells.add(cell)
    row_labels, column_labels = list(map(str, comparisons)), list(map(get_dataset_title, names))
    caption = (
        "three-stream minus motion, in percentage points (Figure 5). A hatched cell is within noise: its paired 95% "
        "interval includes zero. The intervals are not corrected for multiple comparisons."
    )
    yield Plot(caption, partial(plots.draw_heatmap, differences, row_labels, column_labels, in_domain_cells))


def _build_probe_layer_table(comparisons: Sequence[Comparison]) -> Iterator[Table]:
    rows_by_run: dict[str, tuple[str, Number]] = {}
    for comparison in comparisons:
        for run in comparison.runs.get(PROBE, ()):
            published_value = get_published_mean(comparison.results.model, GRID, [comparison.donor], "probe", ["layer"])
            rows_by_run.setdefault(
                run.first_evaluation.run_id,
                (str(comparison), Number(run.first_evaluation.layer or 0, published=published_value, digits=0)),
            )
    if rows_by_run:
        caption = "The probe's layer, selected on validation data (Table 7)."
        yield Table(caption, ("Donor", "Layer"), list(rows_by_run.values()))


def _build_seed_spread_table(comparisons: Sequence[Comparison]) -> Iterator[Table]:
    rows = []
    for comparison in comparisons:
        targets = comparison.get_averaged_targets("reasoning") or comparison.get_averaged_targets()
        for variant, runs in comparison.runs.items():
            if len(runs) < 2 or not targets:
                continue
            means = [100 * comparison.estimate_run_accuracy(run, targets).value for run in runs]
            published_value = get_published_mean(
                comparison.results.model, GRID, [comparison.donor], str(variant), ["spread"]
            )
            statistics = (Number(stdev(means), published=published_value), Number(min(means)), Number(max(means)))
            rows.append((str(comparison), comparison.get_label(variant), len(runs), *statistics))
    if rows:
        caption = "Spread over seeds of the mean accuracy, on the reasoning targets if there are any (Table 8)."
        yield Table(caption, ("Donor", "Method", "Seeds", "Standard deviation", "Lowest", "Highest"), rows)
