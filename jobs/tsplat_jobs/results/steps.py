"""Tables for step-labelled solutions: how well detectors locate the first error, and example solutions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tsplat.data.items import NO_ERROR
from tsplat_jobs.results.answers import list_answer_targets
from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.outputs import Number, Table, mark_best
from tsplat_jobs.results.queries import Evaluation
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.variants import StudyVariant
from tsplat_readers.analysis.bootstrap import Estimate
from tsplat_readers.models.baselines import STEP_BASELINE_KINDS
from tsplat_readers.steps import (
    compute_first_error_influences,
    compute_step_auc_influences,
    predict_first_error,
    split_by_solution,
)

_BASELINES = [StudyVariant(kind.name) for kind in STEP_BASELINE_KINDS]
_EXAMPLES_PER_LABEL = 3


def build_step_tables(comparisons: Sequence[Comparison]) -> Iterator[Table]:
    """Yield the metrics and the examples for each donor and each target that it has step scores on."""
    for comparison, target in list_answer_targets(comparisons):
        estimates = {
            variant: _estimate_metrics(comparison, variant, target)
            for variant, (run, *_) in comparison.runs.items()
            if run.first_evaluation.step_threshold is not None
        }
        if estimates:
            yield _build_metric_table(comparison, target, estimates)
            # The examples are not selected by test results: this is the method with the best validation metric.
            variant = max(estimates, key=lambda variant: comparison.runs[variant][0].first_evaluation.val_accuracy or 0)
            yield from _build_example_tables(comparison, variant, target)


def _estimate_run(comparison: Comparison, evaluation: Evaluation, target: Target) -> list[Estimate]:
    """Return the step AUC, the F1, and the accuracies on erroneous and on correct solutions."""
    assert evaluation.step_threshold is not None
    scores = comparison.results.get_step_scores(evaluation, target)
    auc = target.estimate_linearized(*compute_step_auc_influences(scores, target.items))
    first_error_metrics = compute_first_error_influences(scores, target.items, evaluation.step_threshold)
    f1, *accuracies = (target.estimate_linearized(*metric) for metric in first_error_metrics.values())
    if comparison.results.get_scored_target(evaluation) is target:
        auc = replace(auc, interval=(evaluation.step_auc_ci_low or 0, evaluation.step_auc_ci_high or 0))
        f1 = replace(f1, interval=(evaluation.step_f1_ci_low or 0, evaluation.step_f1_ci_high or 0))
    return [auc, f1, *accuracies]


def _estimate_metrics(comparison: Comparison, variant: StudyVariant, target: Target) -> list[Estimate]:
    run_estimates = [
        _estimate_run(comparison, run.evaluations[target.name], target) for run in comparison.runs[variant]
    ]
    return [comparison.average_over_seeds(variant, estimates) for estimates in zip(*run_estimates, strict=True)]


def _build_metric_table(comparison: Comparison, target: Target, estimates: dict[StudyVariant, list[Estimate]]) -> Table:
    columns = [mark_best(list(map(Number.from_estimate, column))) for column in zip(*estimates.values(), strict=True)]
    baselines = [baseline for baseline in _BASELINES if baseline in estimates]
    columns += [
        [
            None if variant in baselines else Number.from_estimate(metrics[0] - estimates[baseline][0])
            for variant, metrics in estimates.items()
        ]
        for baseline in baselines
    ]
    header = ["Method", "Step AUROC", "F1", "First error found", "Correct solution accepted"]
    header += [f"AUROC minus {baseline}" for baseline in baselines]
    caption = (
        f"Steps of {target.label}, trained on {comparison}, in percent, with paired 95% intervals over questions. The "
        "AUROC covers each solution's steps up to its first error. F1 is ProcessBench's: the harmonic mean of the "
        "next two columns, at a threshold that was selected on the donor's validation split."
    )
    rows = list(zip(map(comparison.get_label, estimates), *columns, strict=True))
    return Table(caption, header, rows).drop_empty_columns()


def _build_example_tables(comparison: Comparison, variant: StudyVariant, target: Target) -> Iterator[Table]:
    """Yield the first erroneous and the first correct solutions, in item id order."""
    evaluation = comparison.runs[variant][0].evaluations[target.name]
    assert evaluation.step_threshold is not None
    all_scores = comparison.results.get_step_scores(evaluation, target)
    solutions = [(item, index) for item in target.items for index in range(len(item.candidates))]
    scored_solutions = list(zip(solutions, split_by_solution(all_scores, target.items), strict=True))
    for is_correct in (False, True):
        examples = [
            (item, index, scores) for (item, index), scores in scored_solutions if item.labels[index] == is_correct
        ]
        for position, (item, index, scores) in enumerate(examples[:_EXAMPLES_PER_LABEL]):
            predicted_index = predict_first_error(scores, evaluation.step_threshold)
            rows = [
                (
                    step,
                    text,
                    Number(float(score), digits=2),
                    "first error" if step == predicted_index else "",
                    _describe_step_label(step, item.first_errors[index]),
                )
                for step, (text, score) in enumerate(zip(item.get_steps(index), scores, strict=True))
            ]
            caption = (
                f"{'A correct' if is_correct else 'An erroneous'} solution, scored by {comparison.get_label(variant)}. "
                f"A darker step has a lower score, and the threshold is {evaluation.step_threshold:.2f}. "
                f"Question: {item.context}"
            )
            shades = [float(np.mean(all_scores > score)) for score in scores]
            header = ("Step", "Text", "Score", "Prediction", "Label")
            yield Table(caption, header, rows, collapsed=position > 0, row_shades=shades)


def _describe_step_label(step: int, first_error: int) -> str:
    if step == first_error:
        return "first error"
    return "correct" if first_error == NO_ERROR or step < first_error else ""
