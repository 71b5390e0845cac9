"""Tables and curves for labelled answers: ranking metrics, best-of-n accuracy, and risk against coverage."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tsplat.data.datasets import ANSWER_FAMILY
from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.outputs import Number, Output, Plot, Table, mark_best
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.variants import StudyVariant
from tsplat_readers.analysis.best_of_n import compute_best_of_n
from tsplat_readers.analysis.classification import compute_ranking_areas, compute_risk_curve
from tsplat_readers.metric import (
    compute_chance_accuracy,
    compute_reference_accuracies,
    expand_samples,
    get_candidate_labels,
)

_AREA_HEADINGS = {"auprc": "AUPRC", "error_auprc": "AUPRC of errors", "aurc": "AURC"}
_MAX_CURVE_POINTS = 100
_MAX_BEST_OF_N_POINTS = 8
_MAJORITY_VOTE = StudyVariant("majority-vote")


def list_answer_targets(comparisons: Sequence[Comparison]) -> list[tuple[Comparison, Target]]:
    """Return each target of labelled answers once for each training setup, with the comparison of the most methods."""
    pairs = {
        (comparison.setup, target): (comparison, target)
        for comparison in sorted(comparisons, key=lambda comparison: len(comparison.runs))
        for target in comparison.targets
        if target.family == ANSWER_FAMILY
    }
    return sorted(pairs.values(), key=lambda pair: (pair[0].setup, pair[1].label))


def build_answer_outputs(comparisons: Sequence[Comparison]) -> Iterator[Output]:
    """Yield a table and the curves for each donor and each target of labelled answers."""
    for comparison, target in list_answer_targets(comparisons):
        has_samples = any(item.has_several_samples for item in target.items)
        yield _build_metric_table(comparison, target, has_samples)
        yield _build_risk_plot(comparison, target)
        if has_samples:
            yield _build_best_of_n_plot(comparison, target)


def _estimate_best_of_n(comparison: Comparison, variant: StudyVariant, target: Target) -> Number:
    evaluations = [run.evaluations[target.name] for run in comparison.runs[variant]]
    estimates = [comparison.results.estimate_selection_accuracy(evaluation, target) for evaluation in evaluations]
    return Number.from_estimate(comparison.average_over_seeds(variant, estimates))


def _compute_areas(comparison: Comparison, variant: StudyVariant, target: Target) -> list[Number]:
    """Return the `_AREA_HEADINGS` metrics, as means over seeds."""
    all_scores = (
        comparison.results.get_ranking_scores(run.evaluations[target.name], target) for run in comparison.runs[variant]
    )
    areas = [compute_ranking_areas(*expand_samples(target.items, scores)) for scores in all_scores]
    return [Number(100 * float(np.mean([seed_areas[name] for seed_areas in areas]))) for name in _AREA_HEADINGS]


def _build_metric_table(comparison: Comparison, target: Target, has_samples: bool) -> Table:
    variants = list(comparison.runs)
    aucs = [Number.from_estimate(comparison.estimate_accuracy(variant, [target])) for variant in variants]
    auprcs, error_auprcs, aurcs = zip(
        *(_compute_areas(comparison, variant, target) for variant in variants), strict=True
    )
    accuracies = [_estimate_best_of_n(comparison, variant, target) if has_samples else None for variant in variants]
    columns = [*map(mark_best, (aucs, auprcs, error_auprcs)), mark_best(aurcs, min), mark_best(accuracies)]
    rows: list[Sequence[object]] = list(zip(map(comparison.get_label, variants), *columns, strict=True))

    correct_percent = 100 * float(expand_samples(target.items)[0].mean())
    chance_cells = map(Number, (50, correct_percent, 100 - correct_percent, 100 - correct_percent))
    footer = [["(chance)", *chance_cells, Number(100 * compute_chance_accuracy(target.items)) if has_samples else None]]
    if has_samples:
        references = compute_reference_accuracies(target.items).values()
        for label, outcomes in zip(("(first sample)", "(oracle)"), references, strict=True):
            footer.append([label, None, None, None, None, Number.from_estimate(target.estimate_mean(outcomes))])
    caption = (
        f"{target.label}, trained on {comparison}, in percent, with 95% intervals over questions. AURC is the area "
        "under the risk-coverage curve, and lower is better. The best of each column is bold."
    )
    header = ("Method", "AUROC", *_AREA_HEADINGS.values(), "Best-of-n")
    return Table(caption, header, [*rows, *footer], footer_row_count=len(footer)).drop_empty_columns()


def _build_risk_plot(comparison: Comparison, target: Target) -> Plot:
    series = {}
    for variant, (run, *_) in comparison.runs.items():
        scores = comparison.results.get_ranking_scores(run.evaluations[target.name], target)
        risks = compute_risk_curve(*expand_samples(target.items, scores))
        accepted_counts = np.unique(np.ceil(np.linspace(0, len(risks), _MAX_CURVE_POINTS + 1)[1:]).astype(int))
        series[comparison.get_label(variant)] = (100 * accepted_counts / len(risks), 100 * risks[accepted_counts - 1])
    caption = (
        f"Risk against coverage on {target.label}, trained on {comparison}, at the first seed: the error rate of the "
        "answers that remain when those with the lowest scores are withheld. Lower is better."
    )
    return Plot(caption, partial(plots.draw_lines, {"": series}, "Coverage (%)", "Error rate (%)"))


def _build_best_of_n_plot(comparison: Comparison, target: Target) -> Plot:
    max_sample_count = max(len(item.samples) for item in target.items)
    sample_counts = np.unique(np.linspace(1, max_sample_count, _MAX_BEST_OF_N_POINTS).round().astype(int)).tolist()
    scores_by_label: dict[str, np.ndarray | None] = {
        comparison.get_label(variant): comparison.get_first_seed_scores(variant, target) for variant in comparison.runs
    }
    # A stored vote covers all samples, so it is counted again among each n of them.
    scores_by_label |= {str(_MAJORITY_VOTE): None, "oracle": get_candidate_labels(target.items)}
    series = {
        label: (sample_counts, [100 * compute_best_of_n(target.items, scores, n) for n in sample_counts])
        for label, scores in scores_by_label.items()
    }
    caption = (
        f"Best-of-n on {target.label}, trained on {comparison}, at the first seed: the accuracy of the answer with "
        "the highest score among n samples. The oracle selects a correct answer whenever there is one."
    )
    return Plot(caption, partial(plots.draw_lines, {"": series}, "Samples (n)", "Accuracy (%)"))
