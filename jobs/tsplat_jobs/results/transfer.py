"""Tables and plots of selection accuracy by donor, method and target."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from tsplat.data.datasets import AUC_FAMILIES
from tsplat_jobs.datasets.titles import FAMILY_TITLES, get_dataset_title
from tsplat_jobs.results.comparison import Comparison, ScoredRun, is_outdated
from tsplat_jobs.results.means import TargetMean, build_accuracy_plot, build_chance_cell
from tsplat_jobs.results.outputs import Number, Plot, Table, mark_best
from tsplat_jobs.results.published import MEAN_TARGETS, get_published_mean, load_published_values
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.variants import StudyVariant

_COMPARED_FAMILIES = ("reasoning", "factual")

GRID = "grid"
"""The section of `published.toml` that holds the grid's values. Each other section is named after a study."""


def build_accuracy_cell(comparison: Comparison, study: str, variant: StudyVariant, targets: Sequence[Target]) -> Number:
    """Return the variant's mean accuracy over `targets` in percent, with the paper's value for `study`."""
    names = [target.name for target in targets]
    published_value = get_published_mean(comparison.results.model, study, [comparison.donor], str(variant), names)
    return Number.from_estimate(comparison.estimate_accuracy(variant, targets), published_value)


def build_training_cells(comparison: Comparison, variant: StudyVariant) -> tuple[Number | None, Number | None]:
    """Return the optimizer step count and the training accuracy in percent, as means over seeds.

    A value is None unless every run records it.
    """
    evaluations = [run.first_evaluation for run in comparison.runs[variant]]
    step_count = compute_complete_mean([evaluation.n_steps for evaluation in evaluations])
    accuracy = compute_complete_mean([evaluation.train_accuracy for evaluation in evaluations])
    return (
        None if step_count is None else Number(step_count, digits=0),
        None if accuracy is None else Number(100 * accuracy),
    )


def compute_complete_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of `values`, or None if any of them is None."""
    non_null_values = [value for value in values if value is not None]
    return fmean(non_null_values) if len(non_null_values) == len(values) else None


def describe_training(run: ScoredRun) -> str:
    """Return sentences to append to the caption of one run's table: its step count, training accuracy and status."""
    text, evaluation = "", run.first_evaluation
    if evaluation.n_steps is not None and evaluation.train_accuracy is not None:
        text += f" Optimizer steps: {evaluation.n_steps:,}. Training accuracy: {100 * evaluation.train_accuracy:.1f}."
    if is_outdated(evaluation):
        text += " The run's algorithm version is outdated."
    return text


def build_transfer_tables(comparison: Comparison, study: str) -> Iterator[Table]:
    """Yield a table for each family of targets, with a row for each variant and a column for each target and mean."""
    model = comparison.results.model
    for family, heading in FAMILY_TITLES.items():
        targets = [target for target in comparison.targets if target.family == family]
        if not targets:
            continue
        title = heading.partition(",")[0] if family in AUC_FAMILIES else heading
        caption = (
            f"{title}, trained on {comparison}: {comparison.metric} of {model} in percent, with 95% intervals. "
            "The best of each column is bold."
        )
        targets_by_mean = {"Avg": comparison.get_averaged_targets(family)}
        if comparison.donor:
            targets_by_mean["OOD"] = comparison.get_unseen_targets(family)
        paper_targets = MEAN_TARGETS.get(study, {}).get(family)
        if paper_targets and load_published_values(model):
            targets_by_mean["Paper's mean"] = [target for target in targets if target.name in paper_targets]
            titles = ", ".join(map(get_dataset_title, paper_targets))
            caption += f" The paper's mean covers {titles}, and is shown when all of them are present."
        columns = {target.label: [target] for target in targets}
        columns |= {
            f"{name} of {len(column_targets)}": column_targets
            for name, column_targets in targets_by_mean.items()
            if column_targets
        }

        header = ["Method", "Seeds", "Steps", "Train accuracy", *columns]
        accuracy_columns = [
            mark_best([build_accuracy_cell(comparison, study, variant, column_targets) for variant in comparison.runs])
            for column_targets in columns.values()
        ]
        rows: list[list[object]] = [
            [comparison.get_label(variant), len(runs), *build_training_cells(comparison, variant), *cells]
            for (variant, runs), *cells in zip(comparison.runs.items(), *accuracy_columns, strict=True)
        ]
        footer: list[list[object]] = [["(chance)", None, None, None, *map(build_chance_cell, columns.values())]]
        if any(shortcut_cells := [_build_shortcut_cell(comparison, target) for target in targets]):
            mean_cells = [None] * (len(columns) - len(targets))
            footer.append(["(shortcut, whole split)", None, None, None, *shortcut_cells, *mean_cells])
        yield Table(caption, header, rows + footer, footer_row_count=len(footer)).drop_empty_columns()
    yield from _build_left_out_table(comparison)


def _build_shortcut_cell(comparison: Comparison, target: Target) -> Number | None:
    verdict = comparison.results.verdicts.get(target.name)
    return None if verdict is None or verdict.shortcut_accuracy is None else Number(100 * verdict.shortcut_accuracy)


def _build_left_out_table(comparison: Comparison) -> Iterator[Table]:
    rows = [
        (get_dataset_title(name), item_set.n_sampled, len(item_set.left_out), item_set.n_items)
        for name, item_set in comparison.coverage.items()
        if item_set.left_out
    ]
    if rows:
        caption = (
            f"Test items that occur in the training or validation data of {comparison}. They are left out for every "
            "method, baselines included. A target with no remaining items has no column and is in no mean."
        )
        yield Table(caption, ("Target", "Items", "Left out", "Remaining"), rows)


def build_difference_table(comparisons: Sequence[Comparison], subject: StudyVariant) -> Iterator[Table]:
    """Yield a table of the accuracy of `subject` minus that of each other variant, unless it would be empty."""
    pairs = [
        (comparison, subject, variant)
        for comparison in comparisons
        for variant in comparison.runs
        if subject in comparison.runs and variant != subject
    ]
    yield from build_pair_table(f"{subject} minus each other method", pairs)


def build_pair_table(title: str, pairs: Sequence[tuple[Comparison, StudyVariant, StudyVariant]]) -> Iterator[Table]:
    """Yield a table with a row for each pair: the first variant's accuracy minus the second's, on each scope.

    A family has a value only if the unseen targets are of several families, since it would repeat their mean.
    """
    rows = []
    for comparison, variant, other_variant in pairs:
        unseen_targets = comparison.get_unseen_targets()
        family_targets = [comparison.get_unseen_targets(family) for family in _COMPARED_FAMILIES]
        scopes = [
            unseen_targets,
            *([] if targets == unseen_targets else targets for targets in family_targets),
            comparison.get_in_domain_targets(),
        ]
        cells = [
            Number.from_estimate(comparison.estimate_difference(variant, other_variant, targets)) if targets else None
            for targets in scopes
        ]
        if any(cells):
            labels = (str(comparison), comparison.get_label(variant), comparison.get_label(other_variant))
            training_cells = [build_training_cells(comparison, member) for member in (variant, other_variant)]
            rows.append((*labels, *cells, *training_cells[0], *training_cells[1]))
    if rows:
        caption = (
            f"{title}, in percentage points, with paired 95% intervals over items and seeds. "
            "Few optimizer steps, or a training accuracy near chance, indicate an undertrained run."
        )
        scope_header = ("Unseen", *(f"Unseen {family}" for family in _COMPARED_FAMILIES), "In-domain")
        training_header = ("Steps", "Train accuracy", "Its steps", "Its train accuracy")
        yield Table(caption, ("Donor", "Method", "Against", *scope_header, *training_header), rows).drop_empty_columns()


def build_overview_plot(comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    """Yield a plot of each variant's mean accuracy on unseen targets, if any comparison has such targets."""
    means = [
        TargetMean(comparison, targets) for comparison in comparisons if (targets := comparison.get_unseen_targets())
    ]
    if means:
        labels = [label for mean in means for label in mean.accuracies]
        yield build_accuracy_plot(means, list(dict.fromkeys(labels)))
