"""Cross-validates a linear probe within each target, at each layer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial

from tsplat.cache.cache import Cache
from tsplat.catalog.records import MeasureRecord, RunRecord
from tsplat.io.storage import Storage
from tsplat_jobs.results import plots
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.published import get_published_mean
from tsplat_jobs.results.targets import ItemSet
from tsplat_jobs.studies.base import MeasuredValues, Measurement, Study
from tsplat_jobs.train.plan import Grid
from tsplat_readers.analysis.classification import compute_classification_metrics
from tsplat_readers.analysis.representations import assign_candidate_folds, cross_validate_probe
from tsplat_readers.metric import get_candidate_labels, selection_accuracy

_NAME = "layers"
_FIXED_DEPTH = 14 / 31
"""The relative depth at which the AUC is reported: the paper's layer 14, of layers 0 to 31."""
_CURVE_LABELS = {"accuracy": "selection accuracy", "auc": "AUC", "chance": "chance accuracy"}


def _plan_measurements(grid: Grid, finished_runs: Mapping[str, RunRecord]) -> list[Measurement]:
    return [Measurement(_NAME, target, _probe_layers) for target in grid.targets.values()]


def _probe_layers(target: Cache, storage: Storage) -> Iterator[MeasuredValues]:
    folds, is_correct = assign_candidate_folds(target.items), get_candidate_labels(target.items)
    for layer in target.select("last", None).layers:
        scores = cross_validate_probe(target.array(layers=[layer]).states[:, 0], is_correct, folds)
        yield MeasuredValues(
            layer, asdict(selection_accuracy(scores, target.items)) | compute_classification_metrics(scores, is_correct)
        )


def _present_layers(study: Study, results: ModelResults) -> Iterator[Output]:
    measures_by_target: dict[str, list[MeasureRecord]] = defaultdict(list)
    for measure in results.load_measures(_NAME):
        measures_by_target[measure.target].append(measure)
    rows, panels = [], {}
    for name, measures in sorted(measures_by_target.items()):
        label = results.get_target(name, ItemSet(measures[0].n_items)).label
        layers = [measure.layer or 0 for measure in measures]
        peak_measure = max(measures, key=lambda measure: measure.figures["accuracy"])
        fixed_depth_measure = min(measures, key=lambda measure: abs((measure.layer or 0) - _FIXED_DEPTH * layers[-1]))
        get_published_value = partial(get_published_mean, results.model, _NAME, [""], keys=[name])
        accuracy = Number.from_fractions(
            peak_measure.figures["accuracy"],
            peak_measure.figures["ci_low"],
            peak_measure.figures["ci_high"],
            get_published_value("accuracy"),
        )
        auc = Number(fixed_depth_measure.figures["auc"], published=get_published_value("auc"), digits=2)
        rows.append(
            (
                label,
                peak_measure.layer,
                accuracy,
                Number(100 * peak_measure.figures["chance"]),
                fixed_depth_measure.layer,
                auc,
            )
        )
        panels[label] = {
            curve_label: (layers, [measure.figures[metric] for measure in measures])
            for metric, curve_label in _CURVE_LABELS.items()
        }
    if not rows:
        return
    caption = (
        "Out of fold, in five folds. The peak layer is selected on these same items, so its accuracy is optimistic; "
        "the AUC is at a depth fixed in advance."
    )
    yield Table(caption, ("Target", "Peak layer", "Peak accuracy", "Chance", "Fixed layer", "AUC"), rows)
    caption = "A probe on each layer's last token, out of fold."
    yield Plot(caption, partial(plots.draw_lines, panels, "Layer", "Fraction"))


STUDY = Study(
    name=_NAME,
    title="A probe trained on each target, by layer (Figures 4 and 6)",
    plan_measurements=_plan_measurements,
    present=_present_layers,
)
