"""Measures how much of the correct answer's text can be recovered from each representation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tsplat.cache.batch import Batch
from tsplat.cache.cache import Cache
from tsplat.catalog.records import MeasureRecord, RunRecord
from tsplat.io.storage import Storage
from tsplat.tree import Selection
from tsplat_jobs.detectors.stored import read_detector_files
from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison, compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.published import get_published_mean
from tsplat_jobs.results.variants import MOTION, PROBE, THREE_STREAM, THREE_STREAM_PLUS
from tsplat_jobs.studies.base import MeasuredValues, Measurement, Study, get_measured_version, select_runs
from tsplat_jobs.train.plan import Grid
from tsplat_readers.analysis import representations
from tsplat_readers.metric import get_candidate_labels, selection_accuracy
from tsplat_readers.models.three_stream import STREAMS
from tsplat_readers.scorer import collect_outputs, get_default_device, merge_selections
from tsplat_readers.serialization import unpack_scorer

logger = logging.getLogger(__name__)

_NAME = "wording"
_MEAN_STATE = "state, mean over the answer"
_LAST_STATE = "state, last token"
_REPRESENTATIONS = {
    PROBE: [_LAST_STATE],
    MOTION: ["motion"],
    THREE_STREAM: STREAMS,
    THREE_STREAM_PLUS: [THREE_STREAM_PLUS.method],
}
"""The representations that each variant reads, as they are named in the `subject` column."""


def _plan_measurements(grid: Grid, finished_runs: Mapping[str, RunRecord]) -> Iterator[Measurement]:
    for donor, (train, _) in grid.donors.items():
        if donor not in grid.targets:
            logger.warning("Skipped: wording is measured on the donor's own test split, and %s is not a target.", donor)
            continue
        run_ids = [
            next(run.id for run in select_runs(grid, variant) if run.donor == donor)
            for variant in (THREE_STREAM, THREE_STREAM_PLUS, PROBE)
        ]
        if all(run_id in finished_runs for run_id in run_ids):
            three_stream_run, plus_run, probe_run = (finished_runs[run_id] for run_id in run_ids)
            measure_leakage = partial(
                _measure_leakage, run_records=[three_stream_run, plus_run], train=train, layer=probe_run.layer or 0
            )
            versions = {run.method: run.algorithm_version or 1 for run in (plus_run, probe_run)}
            yield Measurement(_NAME, grid.targets[donor], measure_leakage, three_stream_run.run_id, versions)


def _measure_leakage(
    target: Cache, storage: Storage, *, run_records: Sequence[RunRecord], train: Cache, layer: int
) -> Iterator[MeasuredValues]:
    """Measure the stream embeddings of the detectors in `run_records`, and the raw states at `layer`."""
    device = get_default_device()
    detectors: list[Any] = [unpack_scorer(read_detector_files(storage, record)).to(device) for record in run_records]

    def read_states(batch: Batch) -> dict[str, torch.Tensor]:
        means = [batch.tokens(rows, [layer])[:, 0].mean(0) for rows in batch.trees.rows("answer")]
        return {_MEAN_STATE: torch.stack(means), _LAST_STATE: batch.last([layer])[:, 0]}

    def read_representations(batch: Batch) -> dict[str, torch.Tensor]:
        features_by_name = read_states(batch)
        for detector in detectors:
            features_by_name |= detector.embed(batch)[0]
        return features_by_name

    (test_features,) = collect_outputs([read_representations], target, merge_selections(detectors), device)
    (train_features,) = collect_outputs([read_states], train, Selection("answer", (layer,)), device)
    scores = representations.compute_probe_scores(
        train_features[_MEAN_STATE], get_candidate_labels(train.items), test_features[_MEAN_STATE]
    )
    texts = [item.candidates[item.label] for item in target.items]
    folds, is_correct = representations.assign_folds(target.items), get_candidate_labels(target.items)
    for name, features in test_features.items():
        metrics = representations.measure_wording_leakage(features[is_correct], texts, folds) | {
            "size": features.shape[1]
        }
        if name == _MEAN_STATE:
            metrics |= asdict(selection_accuracy(scores, target.items))
        yield MeasuredValues(layer, metrics, subject=name)


def _present_leakage(study: Study, results: ModelResults) -> Iterator[Output]:
    """Present each donor's largest training setup that has been measured with its runs' algorithm versions."""
    measures = results.load_measures(_NAME)
    measurements_by_donor: dict[str, tuple[Comparison, dict[str, MeasureRecord]]] = {}
    for comparison in compare_variants(results, study.variants, all_setups=True):
        is_smaller_test_set = (
            comparison.donor in measurements_by_donor
            and measurements_by_donor[comparison.donor][0].setup == comparison.setup
        )
        if is_smaller_test_set or not comparison.get_in_domain_targets():
            continue
        matching_measures = [measure for measure in measures if _has_same_versions(measure, comparison)]
        for run in comparison.runs[THREE_STREAM]:
            run_id = run.first_evaluation.run_id
            if measures_by_subject := {
                measure.subject or "": measure for measure in matching_measures if measure.run_id == run_id
            }:
                measurements_by_donor[comparison.donor] = (comparison, measures_by_subject)
                break
    for comparison, measures_by_subject in measurements_by_donor.values():
        yield _build_leakage_table(comparison, measures_by_subject)
        yield _build_tradeoff_plot(comparison, measures_by_subject)


def _has_same_versions(measure: MeasureRecord, comparison: Comparison) -> bool:
    """Return whether `measure` was computed from the algorithm versions of the runs in `comparison`."""
    return all(
        get_measured_version(measure, variant.method) == comparison.runs[variant][0].first_evaluation.algorithm_version
        for variant in (THREE_STREAM_PLUS, PROBE)
    )


def _build_leakage_table(comparison: Comparison, measures: Mapping[str, MeasureRecord]) -> Table:
    get_published_value = partial(get_published_mean, comparison.results.model, _NAME, [comparison.donor])
    rows = [
        (
            name,
            int(measures[name].figures["size"]),
            Number(measures[name].figures["r2"], published=get_published_value(name, ["r2"]), digits=3),
            Number(measures[name].figures["retrieval"], published=get_published_value(name, ["retrieval"]), digits=2),
        )
        for name in (_MEAN_STATE, _LAST_STATE, *STREAMS, THREE_STREAM_PLUS.method)
    ]
    caption = (
        f"Trained on {comparison}, on the correct answers of {measures[_LAST_STATE].n_items:,} of its test items. "
        f"States are at the probe's layer, {measures[_LAST_STATE].layer}. An R² of 0 and a retrieval ratio of 1 "
        "mean that no wording is recovered."
    )
    return Table(caption, ("Representation", "Size", "R²", "Retrieval"), rows)


def _build_tradeoff_plot(comparison: Comparison, measures: Mapping[str, MeasureRecord]) -> Plot:
    targets = comparison.get_in_domain_targets()
    series = {}
    for variant, names in _REPRESENTATIONS.items():
        r2 = max(measures[name].figures["r2"] for name in names)
        series[comparison.get_label(variant)] = ([r2], [100 * comparison.estimate_accuracy(variant, targets).value])
    series["probe on the answer's mean"] = (
        [measures[_MEAN_STATE].figures["r2"]],
        [100 * measures[_MEAN_STATE].figures["accuracy"]],
    )
    caption = f"The trade-off on {targets[0].label}. three-stream is shown at the highest R² of its streams."
    return Plot(
        caption, partial(plots.draw_scatter, series, "Wording recovered (held-out R²)", "Selection accuracy (%)")
    )


STUDY = Study(
    name=_NAME,
    title="Wording recoverable from each representation (Table 13, Figure 3)",
    variants=list(_REPRESENTATIONS),
    plan_measurements=_plan_measurements,
    present=_present_leakage,
)
