"""`tsplat download`: fills the Hugging Face cache, so that later jobs need no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tsplat.data.benchmarks import BENCHMARKS, DEFAULT_BENCHMARKS, BenchmarkUnavailableError, load_benchmark
from tsplat.data.benchmarks.question_sets import QUESTION_SETS, load_question_set
from tsplat.data.datasets import Datasets
from tsplat.errors import TsplatError, require_known
from tsplat.io.storage import Storage
from tsplat.model.resolution import PRESETS, Model
from tsplat.workspace import Workspace, WorkspaceLike, resolve_location
from tsplat_jobs.display import JobResult, Section, TextTable, format_size


@dataclass(frozen=True)
class DownloadedModel:
    """A model whose configuration, tokenizer and weights are on this machine."""

    name: str
    revision: str | None
    """The hub commit. None for a local directory."""
    directory: Path
    byte_count: int
    """The size of the weight files, including those of an adapter's base."""


@dataclass(frozen=True)
class DownloadResult(JobResult):
    """What is available without a network."""

    models: list[DownloadedModel]
    datasets: dict[str, list[str]]
    """The available splits of each built-in benchmark."""
    skipped: list[str]
    """For each split that has no public download, a message that says how to obtain it."""

    def list_sections(self) -> Sequence[Section]:
        model_rows = [
            (model.name, model.revision, model.directory, format_size(model.byte_count)) for model in self.models
        ]
        dataset_rows = [(name, ", ".join(splits)) for name, splits in self.datasets.items()]
        tables = [
            TextTable(("Model", "Revision", "Directory", "Weights"), model_rows, text_columns=3),
            TextTable(("Dataset", "Splits"), dataset_rows, text_columns=2),
        ]
        return [*(table for table in tables if table.rows), "\n".join(f"Skipped: {line}" for line in self.skipped)]


def _open_existing_workspace(workspace: WorkspaceLike) -> Workspace | None:
    """Return the opened workspace, or None if its location has neither `tsplat.json` nor `tsplat.toml`."""
    if isinstance(workspace, Workspace):
        return workspace
    storage = Storage(resolve_location(workspace))
    return Workspace(workspace, create=True) if storage.exists("tsplat.json") or storage.exists("tsplat.toml") else None


def download_files(
    models: Sequence[str] = (),
    datasets: Sequence[str] = (),
    data_dir: Path | None = None,
    workspace: WorkspaceLike = None,
) -> DownloadResult:
    """Download everything that `extract` reads for `models` and `datasets`. Cached files are not downloaded again.

    Args:
        models: Presets, aliases, hub ids or directories. "all" expands to the presets.
        datasets: Built-in benchmarks, or "all". Datasets of `workspace` are accepted and need no download.
        data_dir: Local benchmark files. The splits that it contains are not downloaded.
        workspace: Supplies model aliases and dataset names. It need not exist.

    Raises:
        TsplatError: A name is unknown, a model cannot be loaded, or a download failed. Completed files remain cached.
    """
    if not models and not datasets:
        raise TsplatError("Nothing to download: pass --models, --datasets or both.")
    workspace = _open_existing_workspace(workspace)
    ingested_datasets = Datasets(workspace.catalog).records if workspace else {}
    for name in datasets:
        require_known("dataset", name, dict.fromkeys([*BENCHMARKS, *QUESTION_SETS, *ingested_datasets, "all"]))
    model_names = dict.fromkeys(model for name in models for model in (PRESETS if name == "all" else [name]))
    resolved_models = [Model.find(name, workspace.model_aliases if workspace else None) for name in model_names]
    for model in resolved_models:
        model.require_loadable()

    available_splits: dict[str, list[str]] = {}
    skip_messages: list[str] = []
    for name, benchmark in BENCHMARKS.items():
        if name not in datasets and not ("all" in datasets and name in DEFAULT_BENCHMARKS):
            continue
        try:
            loaded_benchmark = load_benchmark(name, data_dir)
        except BenchmarkUnavailableError as error:
            if name in datasets or not isinstance(benchmark.test.remote, str):
                raise
            skip_messages.append(str(error))
            continue
        if benchmark.train and loaded_benchmark.unavailable and not isinstance(benchmark.train.remote, str):
            raise BenchmarkUnavailableError(loaded_benchmark.unavailable["train"])
        available_splits[name] = list(loaded_benchmark.splits)
        skip_messages += loaded_benchmark.unavailable.values()
    for name in datasets:
        if name in QUESTION_SETS and name not in BENCHMARKS:
            load_question_set(name, data_dir)
            available_splits[name] = ["questions"]
    return DownloadResult([_download_model(model) for model in resolved_models], available_splits, skip_messages)


def _download_model(model: Model) -> DownloadedModel:
    model.download()
    files = [*model.weight_files, *(model.base.weight_files if model.base else ())]
    return DownloadedModel(model.name, model.revision, model.directory, sum(file.byte_count for file in files))
