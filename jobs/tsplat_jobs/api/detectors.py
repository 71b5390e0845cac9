"""The API functions that load, export and apply detectors, and record scores."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tsplat.data.userfiles import ColumnsArgument, FailedRow, ReadOptions
from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    PathLike,
    resolve_address,
)
from tsplat_jobs.arguments import Count, validate_arguments
from tsplat_jobs.executor import ExecutorName, create_executor

if TYPE_CHECKING:
    from tsplat_jobs.detectors.scoring import ScoredRow
    from tsplat_readers.live import LiveDetector


@validate_arguments
def load_detector(
    detector: PathLike,
    workspace: WorkspaceLike = None,
    *,
    model: PathLike | None = None,
    other_model: bool = False,
    trust_code: bool = False,
) -> LiveDetector:
    """Return a trained detector that scores new answers. Its model loads on first use.

    Args:
        detector: An exported directory, or the id of a run in `workspace`.
        model: The path or hub id of the detector's model, if it differs from the stored one.
        other_model: Whether to accept any `model` of the same shape.
        trust_code: Whether to run a custom reader's stored code.

    Raises:
        TsplatError: A file is corrupt, or the model is not the detector's.
    """
    from tsplat_jobs.detectors.stored import load_detector_files

    files = load_detector_files(detector, workspace)
    from tsplat_readers.live import LiveDetector

    return LiveDetector(files, os.fspath(model) if model else None, other_model, trust_code)


@validate_arguments
def export_detector(workspace: WorkspaceLike, run: str, output_directory: PathLike) -> Path:
    """Copy a trained run's detector to a new or empty directory that works on any machine, and return its path."""
    from tsplat_jobs.detectors.stored import load_run_detector
    from tsplat_readers.detector_format import write_detector

    write_detector(load_run_detector(open_workspace(workspace), run), output_directory)
    return Path(output_directory)


@validate_arguments
def score(
    detector: PathLike,
    rows: Any,
    *,
    workspace: WorkspaceLike = None,
    per: Literal["step", "token"] | None = None,
    columns: ColumnsArgument | None = None,
    question_template: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    model: PathLike | None = None,
    other_model: bool = False,
    completion: bool | None = None,
    trust_code: bool = False,
    workers: Count | None = None,
    executor: ExecutorName | None = None,
    address: str | None = None,
) -> Generator[ScoredRow | FailedRow]:
    """Yield a detector's scores for `rows`, in order. Rows are as for `ingest`, and need no answer column.

    A row that is invalid, or too long for the model, gives a `FailedRow` with `id`, `line` and `error`.

    The keywords of `load_detector` apply, as do `columns`, `question_template`, `encoding` and `sheet` of `ingest`.

    Args:
        per: Adds `step_scores` or `token_scores`, which never depend on later text. Without a `steps` column, each
            non-empty line of an answer is a step.
        completion: Whether the choices continue the question's text. None follows the detector's donor.
        workers: The number of Ray actors.
        executor: None means "ray" if `workers` or an address is given, and otherwise "local".
    """
    from tsplat_jobs.detectors.stored import load_detector_files

    files = load_detector_files(detector, workspace)
    from tsplat_jobs.detectors.scoring import ScoreConfig, score_rows

    config = ScoreConfig(
        read_options=ReadOptions(columns=columns, question_template=question_template, encoding=encoding, sheet=sheet),
        per=per,
        model=os.fspath(model) if model else None,
        other_model=other_model,
        completion=completion,
        trust_code=trust_code,
        workers=workers,
    )
    address = resolve_address(executor, address)
    with create_executor(executor or ("ray" if workers or address else "local"), address) as job_executor:
        yield from score_rows(job_executor, files, rows, config)


@validate_arguments
def record_scores(
    workspace: WorkspaceLike,
    scores: Any,
    *,
    model: PathLike,
    method: str,
    target: str,
    donor: str | None = None,
    seed: int | None = None,
    prompt: str | None = None,
    cache: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> dict[str, float]:
    """Add scores that were computed elsewhere to the results, as `tsplat_jobs.recording.record_scores` does.

    `scores` is a mapping from item id to one score per candidate, or the path of a file with the columns `id` and
    `scores`, such as the output of `tsplat score`. Its formats, `encoding` and `sheet` are those of `ingest`.
    """
    opened_workspace = open_workspace(workspace)
    from tsplat.data.datasets import ANSWER_FAMILY, Datasets
    from tsplat_jobs import recording
    from tsplat_jobs.detectors.score_files import read_scores

    has_samples = Datasets(opened_workspace.catalog).get_record(target, "test").family == ANSWER_FAMILY
    scores_by_id: Mapping[str, Sequence[float]] = (
        scores if isinstance(scores, Mapping) else read_scores(scores, encoding, sheet, merges_rows=has_samples)
    )
    name_arguments = {"model": os.fspath(model), "method": method, "target": target}
    return recording.record_scores(
        opened_workspace, scores_by_id, donor=donor, seed=seed, prompt=prompt, cache=cache, **name_arguments
    )
