"""The `score` job: scores new rows with a trained detector."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch

from tsplat.data.items import Item
from tsplat.data.userfiles import FailedRow, InputRow, ItemReader, ReadOptions
from tsplat.errors import TsplatError
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, WorkerPool
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.executor.placement import plan_placement
from tsplat_readers import detector_format
from tsplat_readers.answer_scoring import Unit
from tsplat_readers.live import LiveDetector
from tsplat_readers.steps import predict_first_error

_MAX_BATCH_ITEMS = 256
_ItemResult = dict[str, Any] | str
"""An item's scores, or the message of its error."""


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """`tsplat.score` documents the fields."""

    read_options: ReadOptions = field(default_factory=ReadOptions)
    per: Unit | None = None
    model: str | None = None
    other_model: bool = False
    completion: bool | None = None
    trust_code: bool = False
    workers: int | None = None


@dataclass(frozen=True)
class ScoredRow:
    """The lists have an entry for each choice, in the input's order, and None for an empty column."""

    id: str
    scores: list[float | None]
    selected: int
    """The index of the highest score."""
    p_correct: list[float | None] | None
    """None from a detector that is not calibrated."""
    candidates: list[int | None] | None = None
    """For a row whose choices repeat or are stored shuffled, the index of each among the item's candidates."""
    step_scores: list[list[float] | None] | None = None
    """With `per="step"`, a score for each step of each choice."""
    first_errors: list[int | None] | None = None
    """With those, from a detector that was trained on steps, the first step below its threshold, or -1."""
    token_scores: list[list[float] | None] | None = None
    tokens: list[list[str] | None] | None = None
    """With `per="token"`, the text of each token of `token_scores`."""


def score_rows(
    executor: Executor, detector_files: Mapping[str, bytes], rows: Any, config: ScoreConfig
) -> Generator[ScoredRow | FailedRow]:
    """Yield the scores or the error of each of `rows`, a file's path or in-memory rows, in order.

    Raises:
        TsplatError: The input is unreadable or empty, or the model is not the detector's.
    """
    description = detector_format.decode_description(detector_files)
    completion = detector_format.resolve_completion(description, config.completion)
    reader = ItemReader(replace(config.read_options, completion=bool(completion), labelled=False))
    input_rows = reader.read_rows_and_failures(reader.open_source(rows))
    items = [row.item for row in input_rows if isinstance(row, InputRow)]
    # The prompt is never applied to statements, so they do not require `completion`.
    if completion is None and not all(item.completion for item in items):
        raise detector_format.make_completion_error(description)
    load_detector = partial(LiveDetector, detector_files, config.model, config.other_model, config.trust_code)
    with closing(_score_items(executor, load_detector, items, config)) as item_results:
        for row in input_rows:
            if isinstance(row, FailedRow):
                yield row
            elif isinstance(item_result := next(item_results), str):
                yield FailedRow(row.item.source_id or row.item.id, row.line, item_result)
            else:
                yield _build_scored_row(row, item_result, description.get("step_threshold"))


def _score_batch(detector: LiveDetector, items: Sequence[Item], per: Unit | None) -> list[_ItemResult]:
    """Score `items`. If the detector rejects the batch, bisect it to find the items that cause the error."""
    # Loading the model outside the `try` keeps its errors from being attributed to items.
    _ = detector.engine
    try:
        return list(detector.score_items(items, per))
    except TsplatError as error:
        if len(items) == 1:
            return [str(error)]
    middle_index = len(items) // 2
    return _score_batch(detector, items[:middle_index], per) + _score_batch(detector, items[middle_index:], per)


def _create_worker(
    load_detector: Callable[[], LiveDetector], per: Unit | None, resources: Resources
) -> Callable[[Sequence[Item]], list[_ItemResult]]:
    detector = load_detector()

    def score_batch(items: Sequence[Item]) -> list[_ItemResult]:
        torch.set_num_threads(resources.cpus)
        return _score_batch(detector, items, per)

    return score_batch


def _score_items(
    executor: Executor, load_detector: Callable[[], LiveDetector], items: Sequence[Item], config: ScoreConfig
) -> Generator[_ItemResult]:
    detector = load_detector()
    detector.require_unit(config.per)
    if executor.max_worker_count == 1:
        # With a single worker, score in this process without planning a placement.
        for batch in batched(items, _MAX_BATCH_ITEMS, strict=False):
            yield from _score_batch(detector, batch, config.per)
        return
    placement = plan_placement(detector.model, detector.settings.dtype, executor, config.workers)
    batch_size = min(_MAX_BATCH_ITEMS, math.ceil(len(items) / placement.worker_count))
    batches = list(batched(items, batch_size, strict=False))
    pool = WorkerPool(detector.model.name, partial(_create_worker, load_detector, config.per), batches, placement)
    outputs_by_batch: dict[int, list[_ItemResult]] = {}
    next_index = 0
    with closing(executor.run_pools(JobContext(), [pool])) as result_lists:
        for results in result_lists:
            outputs_by_batch.update((result.index, result.value) for result in results)
            while next_index in outputs_by_batch:
                yield from outputs_by_batch.pop(next_index)
                next_index += 1


def _build_scored_row(row: InputRow, outputs: dict[str, Any], step_threshold: float | None) -> ScoredRow:
    candidate_indices = row.candidate_indices

    def arrange_by_choice(name: str) -> Any:
        if name not in outputs:
            return None
        values = outputs[name].tolist() if isinstance(outputs[name], np.ndarray) else outputs[name]
        return [None if index is None else values[index] for index in candidate_indices]

    if step_threshold is not None and "step_scores" in outputs:
        first_errors = [predict_first_error(np.array(scores), step_threshold) for scores in outputs["step_scores"]]
        outputs = outputs | {"first_errors": first_errors}

    is_stored_order = [index for index in candidate_indices if index is not None] == [*range(len(row.item.candidates))]
    return ScoredRow(
        id=row.item.source_id or row.item.id,
        scores=arrange_by_choice("score"),
        selected=candidate_indices.index(int(outputs["score"].argmax())),
        p_correct=arrange_by_choice("p_correct"),
        candidates=None if is_stored_order else candidate_indices,
        **{name: arrange_by_choice(name) for name in ("step_scores", "first_errors", "token_scores", "tokens")},
    )
