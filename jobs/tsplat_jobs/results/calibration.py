"""Metrics of single candidates, without their alternatives: AUC, Brier score and calibration."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import numpy as np

from tsplat.data.datasets import STATEMENT_FAMILY
from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import format_run_label
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Output, Plot, Table, mark_best
from tsplat_jobs.results.queries import Evaluation
from tsplat_jobs.results.transfer import compute_complete_mean
from tsplat_readers.analysis.classification import compute_reliability
from tsplat_readers.metric import expand_samples

_METRICS = {"auc": "AUC", "brier": "Brier score", "calibration_error": "Calibration error"}
_MIN_BIN_COUNT = 10
_MAX_EXPANDED_ROWS = 40

_EvaluationGroups = dict[tuple[str, str, str], list[Evaluation]]
"""An evaluation for each seed, by donor, target label and method label."""


def build_calibration_outputs(results: ModelResults) -> Iterator[Output]:
    """Yield the metrics of calibrated methods and of any method on statements, then reliability plots."""
    groups: _EvaluationGroups = defaultdict(list)
    for row in results.list_grid_evaluations():
        if row.n_items > 0 and (row.brier is not None or row.family == STATEMENT_FAMILY):
            groups[row.donor or "", results.get_scored_target(row).label, format_run_label(row)].append(row)
    if groups:
        groups = dict(sorted(groups.items()))
        yield _build_metrics_table(groups)
        yield from _build_reliability_plots(results, groups)


def _build_metrics_table(groups: _EvaluationGroups) -> Table:
    rows = []
    for (donor, target_label), key_group in groupby(groups, key=lambda key: key[:2]):
        keys = list(key_group)
        columns = [
            mark_best([_build_metric_cell(groups[key], metric) for key in keys], max if metric == "auc" else min)
            for metric in _METRICS
        ]
        for key, *cells in zip(keys, *columns, strict=True):
            rows.append((get_dataset_title(donor) or None, target_label, key[2], len(groups[key]), *cells))
    caption = (
        "Means over seeds, with the best of each donor and target in bold. The calibration error is the mean absolute "
        "difference between predicted probability and observed frequency, in ten bins."
    )
    header = ("Donor", "Target", "Method", "Seeds", *_METRICS.values())
    return Table(caption, header, rows, collapsed=len(rows) > _MAX_EXPANDED_ROWS)


def _build_metric_cell(evaluations: list[Evaluation], metric: str) -> Number | None:
    mean = compute_complete_mean([getattr(evaluation, metric) for evaluation in evaluations])
    return None if mean is None else Number(mean, digits=3)


def _build_reliability_plots(results: ModelResults, groups: _EvaluationGroups) -> Iterator[Plot]:
    curves: dict[str, dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]] = defaultdict(lambda: defaultdict(dict))
    for (donor, target_label, method), (evaluation, *_) in groups.items():
        if evaluation.brier is not None:
            samples = expand_samples(
                results.get_scored_target(evaluation).items, results.load_probabilities(evaluation)
            )
            bin_counts, predicted_probabilities, observed_frequencies = compute_reliability(*samples)
            is_shown = bin_counts >= _MIN_BIN_COUNT
            curves[donor][target_label][method] = (predicted_probabilities[is_shown], observed_frequencies[is_shown])
    for donor, panels in curves.items():
        caption = (
            f"Reliability, calibrated on {get_dataset_title(donor)}, at the first seed. "
            "Below the diagonal, a probability is "
            f"too high. Bins of fewer than {_MIN_BIN_COUNT} answers are omitted."
        )
        yield Plot(caption, partial(plots.draw_reliability, panels))
