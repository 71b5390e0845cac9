"""Mean accuracies across models and donors, with unseen and in-domain targets reported separately."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from tsplat.data.datasets import OWN_FAMILY
from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.means import build_chance_cell
from tsplat_jobs.results.outputs import Number, Table, mark_best
from tsplat_jobs.results.published import SUMMARY_DONORS, SUMMARY_FACTUAL_TARGETS, load_published_values
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.transfer import GRID, build_accuracy_cell
from tsplat_readers.analysis.bootstrap import Estimate

_Column = tuple[str, Sequence[tuple[Comparison, Sequence[Target]]]]
"""A heading, and the comparisons and targets that the column averages."""


def build_summary_tables(grids: Sequence[Sequence[Comparison]]) -> Iterator[Table]:
    """Yield tables with a row for each method, given the results of `compare_grid` for each model and metric.

    The tables of unseen and in-domain accuracy hold the `ood_accuracy` and `id_accuracy` of the `transfer` view, as
    means over seeds. The last table lists the targets of every mean.
    """
    summaries: list[tuple[str, str, list[_Column]]] = []
    scopes = {"Unseen": Comparison.get_unseen_targets, "In-domain": Comparison.get_in_domain_targets}
    for scope, get_targets in scopes.items():
        for grid in grids:
            comparisons = [comparison for comparison in grid if comparison.donor] or grid
            columns: list[_Column] = [
                (str(comparison), [(comparison, targets)])
                for comparison in comparisons
                if (targets := get_targets(comparison))
            ]
            summaries.append((f"{scope} targets", "by donor", columns))
    for group in (group for grid in grids for group in _group_donors(grid)):
        donors = "; ".join(map(str, group))
        summaries.append(("Mean over donors (Table 16)", f"over {donors}", list(_list_donor_mean_columns(group))))

    target_rows = []
    for title, description, columns in summaries:
        if columns:
            yield _build_table(title, description, columns)
        for heading, selections in columns:
            labels = dict.fromkeys(target.label for _, targets in selections for target in targets)
            target_rows.append((title, selections[0][0].results.model, heading, "; ".join(labels)))
    if target_rows:
        yield Table("The targets of each mean.", ("Table", "Model", "Column", "Targets"), target_rows, collapsed=True)


def _build_table(title: str, description: str, columns: Sequence[_Column]) -> Table:
    means_by_column = [_compute_method_means(selections) for _, selections in columns]
    methods = list(dict.fromkeys(method for means in means_by_column for method in means))
    cells_by_column = [mark_best([means.get(method) for method in methods]) for means in means_by_column]
    chance_cells = [
        Number(fmean(build_chance_cell(targets).value for _, targets in selections)) for _, selections in columns
    ]
    rows = [*zip(methods, *cells_by_column, strict=True), ("(chance)", *chance_cells)]
    comparison, _ = columns[0][1][0]
    caption = (
        f"{title}: mean {comparison.metric} of {comparison.results.model} in percent, {description}, with 95% "
        "intervals. The best of each column is bold."
    )
    return Table(caption, ("Method", *(heading for heading, _ in columns)), rows, footer_row_count=1)


def _compute_method_means(selections: Sequence[tuple[Comparison, Sequence[Target]]]) -> dict[str, Number]:
    """Return the mean over `selections` of each method that all of them have, by label."""
    estimates: dict[str, list[Estimate]] = defaultdict(list)
    published_values: dict[str, list[float]] = defaultdict(list)
    for comparison, targets in selections:
        for variant in comparison.runs:
            label = comparison.get_label(variant)
            estimates[label].append(comparison.estimate_accuracy(variant, targets))
            if (value := build_accuracy_cell(comparison, GRID, variant, targets).published) is not None:
                published_values[label].append(value)
    selection_count = len(selections)
    return {
        label: Number.from_estimate(
            Estimate.compute_mean(estimates[label]),
            fmean(published_values[label]) if len(published_values[label]) == selection_count else None,
        )
        for label in estimates
        if len(estimates[label]) == selection_count
    }


def _group_donors(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Group the donors of a model that share an epoch count and target subsets, each at its largest setup."""
    groups: dict[tuple[object, ...], dict[str, Comparison]] = defaultdict(dict)
    for comparison in comparisons:
        model = comparison.results.model
        if comparison.donor and (comparison.donor in SUMMARY_DONORS or not load_published_values(model)):
            subset_sizes = frozenset((name, item_set.n_sampled) for name, item_set in comparison.coverage.items())
            groups[model, comparison.setup.epochs, subset_sizes][comparison.donor] = comparison
    return [list(group.values()) for group in groups.values()]


def _list_donor_mean_columns(group: Sequence[Comparison]) -> Iterator[_Column]:
    model = group[0].results.model
    is_paper_model = bool(load_published_values(model))
    if len(group) == 1 and not is_paper_model:
        return
    for family in ("reasoning", "factual", OWN_FAMILY):
        scopes: dict[str, list[tuple[Comparison, list[Target]]]] = defaultdict(list)
        for comparison in group:
            targets = comparison.get_averaged_targets(family)
            if is_paper_model and family == "factual":
                targets = [target for target in targets if target.name in SUMMARY_FACTUAL_TARGETS]
            in_domain_targets = [target for target in targets if target.name in comparison.donor_datasets]
            scopes["unseen"].append((comparison, [target for target in targets if target not in in_domain_targets]))
            scopes["in-domain"].append((comparison, in_domain_targets))
            if is_paper_model and family == "reasoning":
                scopes["unseen and in-domain, as in the paper"].append((comparison, targets))
        for scope, selections in scopes.items():
            if selections := [(comparison, targets) for comparison, targets in selections if targets]:
                yield f"{family}: {scope}", selections
