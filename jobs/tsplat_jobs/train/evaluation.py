"""Scores runs on one target, and turns scores into evaluation records."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from tsplat.cache.batch import Batch
from tsplat.cache.cache import Cache
from tsplat.catalog import Catalog, Row
from tsplat.catalog.records import EvaluationRecord, RunRecord, ScoreRow
from tsplat.data.datasets import DatasetSubset
from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.io.provenance import get_utc_now
from tsplat.io.timings import collect_timings, divide_timings
from tsplat_jobs.detectors.stored import read_detector_files
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import ReportFraction, format_error
from tsplat_readers.metric import compute_item_accuracy, compute_metrics, has_both_labels, has_selection
from tsplat_readers.registry import ScorerConfig
from tsplat_readers.scorer import Outputs, Scorer, collect_outputs, get_default_device, merge_selections
from tsplat_readers.serialization import unpack_scorer
from tsplat_readers.steps import combine_steps, compute_step_metrics, count_steps, split_by_solution


@dataclass(frozen=True)
class EvaluationRequest:
    run: RunRecord
    left_out: Sequence[int] = ()
    """From `OverlapIndex.find_left_out`."""


def compute_evaluation_id(run_id: str, subset: DatasetSubset) -> str:
    return compute_digest(run_id, subset.id)


def make_evaluation_record(run_id: str, subset: DatasetSubset, error: str | None = None) -> EvaluationRecord:
    """Return a record without metrics."""
    return EvaluationRecord(
        evaluation_id=compute_evaluation_id(run_id, subset),
        run_id=run_id,
        target=subset.dataset,
        split=subset.split,
        version=subset.version,
        n_items=len(subset.items),
        error=error,
    )


def summarize_scores(
    request: EvaluationRequest, subset: DatasetSubset, outputs: Outputs
) -> tuple[EvaluationRecord, pa.Table]:
    """Return the evaluation record and the score rows of the items that are not left out.

    Args:
        request: The run, and the items to leave out.
        subset: The scored items.
        outputs: [candidate] arrays over all of `subset`: "score", and optionally "p_correct" and details. For a run
            that was trained on steps, they are [step] arrays.

    Raises:
        TsplatError: A score is NaN.
    """
    run_id = request.run.run_id
    id_order = np.argsort([item.id for item in subset.items])
    is_included = np.ones(len(id_order), bool)
    is_included[id_order[list(request.left_out)]] = False
    items = [item for item, is_item_included in zip(subset.items, is_included, strict=True) if is_item_included]
    candidate_mask = np.repeat(is_included, [len(item.candidates) for item in subset.items])
    record = replace(make_evaluation_record(run_id, subset), n_items=len(items), left_out=request.left_out)
    step_scores = None
    if request.run.step_threshold is not None:
        step_counts = count_steps(subset.items)
        flat_step_scores = outputs["score"][candidate_mask.repeat(step_counts)]
        step_metrics: Row = compute_step_metrics(flat_step_scores, items, request.run.step_threshold)
        record, step_scores = replace(record, **step_metrics), split_by_solution(flat_step_scores, items)
        outputs = combine_steps(outputs, step_counts)
    outputs = {name: values[candidate_mask] for name, values in outputs.items()}

    # Statements need both labels for an AUC, and the omitted items may include every item of one label.
    if items and (has_selection(items) or has_both_labels(items) or not request.left_out):
        metrics: Row = compute_metrics(outputs["score"], items, outputs.get("p_correct"))
        record = replace(record, **metrics)
    if request.run.donor is None and subset.is_multiple_choice:
        outcomes = compute_item_accuracy(outputs["score"], items)[id_order]
        record = replace(record, outcomes="".join("1" if outcome else "0" for outcome in outcomes))
    return record, _build_score_rows(run_id, items, outputs, step_scores)


def _build_score_rows(
    run_id: str, items: Sequence[Item], outputs: Outputs, step_scores: Sequence[np.ndarray] | None
) -> pa.Table:
    row_count, list_type = len(outputs["score"]), pa.list_(pa.float64())
    details = {name: values for name, values in outputs.items() if name not in ("score", "p_correct")}
    return pa.table(
        {
            "run_id": pa.repeat(run_id, row_count),
            "item_id": pa.array([item.id for item in items for _ in item.candidates], pa.string()),
            "candidate": pa.array([index for item in items for index in range(len(item.candidates))], pa.int64()),
            "score": outputs["score"],
            "p_correct": outputs.get("p_correct", pa.nulls(row_count, pa.float64())),
            "details": pa.MapArray.from_arrays(
                len(details) * np.arange(row_count + 1),
                pa.array([*details] * row_count, pa.string()),
                np.ravel([*details.values()], order="F"),
            ),
            "step_scores": pa.array(step_scores, list_type) if step_scores else pa.nulls(row_count, list_type),
        }
    )


def evaluate_runs(
    requests: Sequence[EvaluationRequest], target: Cache, context: JobContext, report_fraction: ReportFraction
) -> dict[str, float]:
    """Score `target` with every run, publish the records, and return the seconds in each phase.

    The runs that score whole answers share one read, as do those that score steps. A run's error affects only itself.
    """
    assert context.storage
    started_at, device, settings = get_utc_now(), get_default_device(), target.settings
    errors: dict[str, str] = {}
    scorers: dict[str, Scorer] = {}
    for run in (request.run for request in requests):
        try:
            if run.path:
                scorer = unpack_scorer(read_detector_files(context.storage, run), trust_code=True)
            else:
                config = json.loads(run.config)
                scorer = ScorerConfig(config["kind"], config["settings"]).build(settings.n_layers, settings.width)
            scorers[run.run_id] = scorer.to(device).eval()
        except TsplatError as error:
            errors[run.run_id] = str(error)

    def score_batch(run_id: str, batch: Batch) -> dict[str, torch.Tensor]:
        try:
            return scorers[run_id].explain(batch)
        except Exception as error:
            # A custom reader can raise any exception type.
            errors.setdefault(run_id, format_error(error))
            return {}

    outputs: dict[str, Outputs] = {}
    reads_steps = {request.run.run_id: request.run.step_threshold is not None for request in requests}
    with collect_timings() as timings:
        for is_step_read in (False, True):
            if run_ids := [run_id for run_id in scorers if reads_steps[run_id] == is_step_read]:
                source = target.view_steps(labelled_only=False) if is_step_read else target
                functions = [partial(score_batch, run_id) for run_id in run_ids]
                selection = merge_selections(scorers[run_id] for run_id in run_ids)
                run_outputs = collect_outputs(functions, source, selection, device, report_fraction)
                outputs.update(zip(run_ids, run_outputs, strict=True))
    records, tables = [], []
    for request in requests:
        run_id = request.run.run_id
        if run_id in errors:
            continue
        try:
            record, score_rows = summarize_scores(request, target.subset, outputs[run_id])
        except TsplatError as error:
            errors[run_id] = str(error)
        else:
            records.append(record)
            tables.append(score_rows)
    records += [make_evaluation_record(run_id, target.subset, error) for run_id, error in errors.items()]
    bulk = (ScoreRow.TABLE, pa.concat_tables(tables)) if tables else None
    columns: Row = {"started_at": started_at, "timings": divide_timings(timings, len(records))}
    Catalog(context.storage).publish([replace(record, **columns) for record in records], bulk=bulk)
    return timings
