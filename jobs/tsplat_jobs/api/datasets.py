"""The API functions that add and audit datasets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from tsplat.data.userfiles import AnswerAs, ColumnsArgument, ReadOptions
from tsplat.errors import ConfigurationError
from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    PathLike,
    ProgressOption,
    prepare_job,
    resolve_data_dir,
)
from tsplat_jobs.arguments import Names, validate_arguments

if TYPE_CHECKING:
    from tsplat_jobs.datasets.audit_result import AuditResult
    from tsplat_jobs.datasets.download import DownloadResult
    from tsplat_jobs.datasets.ingest import IngestResult


@validate_arguments
def ingest(
    workspace: WorkspaceLike,
    rows: Any = None,
    *,
    file: PathLike | None = None,
    hub: str | None = None,
    name: str | None = None,
    split: str | None = None,
    hub_splits: str | None = None,
    columns: ColumnsArgument | None = None,
    question_template: str | None = None,
    labels: PathLike | None = None,
    group_by: str | None = None,
    answer_as: AnswerAs | None = None,
    completion: bool = False,
    keep_conflicts: bool = False,
    exclude: Names | None = None,
    skip_bad_rows: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
    benchmarks: Names | None = None,
    data_dir: PathLike | None = None,
) -> IngestResult:
    """Add custom rows, a hub dataset or built-in benchmarks, to the catalog.

    Args:
        rows: A file's path, a list of dictionaries, a DataFrame, an Arrow table or a Hugging Face Dataset.
        file: A file's path, or "-" for standard input, as an alternative to `rows`.
        hub: A dataset of the Hugging Face hub, `OWNER/NAME[:CONFIG][@REVISION]`, as an alternative to `rows`.
        name: The name of the dataset to create or update.
        split: "train", "val", "test", or a ratio such as "80/10/10". None follows the `split` column, or means "test".
        hub_splits: The hub's split for each split, as in "train=train,test=validation". None matches them by name.
        columns: Columns by role: "question=goal,choices=sol1+sol2", or a dictionary. The other roles are inferred.
        question_template: Builds the question from a row's columns, as in "{premise} What was the {question}?".
        labels: A file with one answer on each line, in the order of the rows.
        group_by: A column. Rows with equal values in it are assigned to the same split.
        answer_as: How to read the answer column. None infers it.
        completion: Whether the choices continue the question's text.
        keep_conflicts: Whether to accept identical questions with different labels.
        exclude: Datasets. Items that duplicate one of their test items are left out, so that all of those are scored.
        skip_bad_rows: Whether to leave out and count invalid rows instead of raising.
        encoding: A text file's encoding. None means UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
        sheet: The worksheet of a workbook that has several tables.
        benchmarks: Built-in benchmarks or "all", as an alternative to `rows`.

    Returns:
        The splits that the datasets now have, and how the input's columns were used.

    Raises:
        TsplatError: A row is invalid, in which case nothing is stored, or a benchmark is unavailable.
    """
    from tsplat_jobs.datasets.ingest import IngestConfig, ingest_benchmarks, ingest_hub_dataset, ingest_rows

    read_options = ReadOptions(
        columns=columns,
        question_template=question_template,
        labels=labels,
        answer_as=answer_as,
        group_by=group_by,
        completion=completion,
        skip_bad_rows=skip_bad_rows,
        encoding=encoding,
        sheet=sheet,
    )
    sources = [source for source in (rows, file, hub) if source is not None]
    if (
        benchmarks
        and read_options == ReadOptions()
        and not any((sources, name, split, hub_splits, keep_conflicts, exclude))
    ):
        return ingest_benchmarks(open_workspace(workspace, create=True), benchmarks, resolve_data_dir(data_dir))
    if benchmarks or len(sources) != 1 or not name:
        raise ConfigurationError(
            "Give either benchmarks' names alone, or --file (in Python, rows) or --hub with --name."
        )
    if hub_splits is not None and hub is None:
        raise ConfigurationError("--hub-splits requires --hub.")
    if labels is not None and hub is not None:
        raise ConfigurationError("--labels applies to one file, and not to --hub.")
    config = IngestConfig(
        name=name,
        read_options=read_options,
        split=split,
        keep_conflicts=keep_conflicts,
        exclude=exclude or (),
        data_dir=resolve_data_dir(data_dir),
    )
    if hub is not None:
        return ingest_hub_dataset(open_workspace(workspace, create=True), hub, hub_splits, config)
    return ingest_rows(open_workspace(workspace, create=True), sources[0], config)


@validate_arguments
def download(
    workspace: WorkspaceLike = None,
    *,
    models: Names | None = None,
    datasets: Names | None = None,
    data_dir: PathLike | None = None,
) -> DownloadResult:
    """Download models and built-in benchmarks into `HF_HOME`, so that `extract` needs no network.

    The workspace only supplies model aliases, and need not exist.

    Raises:
        TsplatError: A name is unknown, a model cannot be loaded, or a download failed. Completed files remain cached.
    """
    from tsplat_jobs.datasets.download import download_files

    return download_files(models or (), datasets or (), resolve_data_dir(data_dir), workspace)


@validate_arguments
def audit_length(
    workspace: WorkspaceLike,
    *,
    datasets: Names | None = None,
    tokenizer: Names | None = None,
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None,
    length_only: bool = False,
    data_dir: PathLike | None = None,
    progress: ProgressOption = True,
) -> AuditResult:
    """Find the datasets that can be solved without a model, and record which of them are excluded.

    Args:
        datasets: None means all.
        tokenizer: The models whose tokenizers count lengths. None means the workspace's, or else a small one.
        threshold: A length rule excludes a dataset at this fraction of the way from chance to perfect. None keeps
            an earlier audit's threshold, or means 0.25.
        length_only: Whether to skip the classifiers and the overlap count.

    Returns:
        The audits, the overlaps and the reason for each exclusion.
    """
    from tsplat_jobs.datasets.audit import AuditConfig, audit_datasets

    config = AuditConfig(
        datasets=datasets or ["all"],
        tokenizers=tokenizer or (),
        threshold=threshold,
        length_only=length_only,
        data_dir=resolve_data_dir(data_dir),
    )
    with prepare_job(progress):
        return audit_datasets(open_workspace(workspace, create=True), config)
