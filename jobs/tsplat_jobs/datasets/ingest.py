"""The `ingest` job: adds built-in benchmarks, hub datasets and users' rows to the catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tsplat.catalog.records import SplitRecord
from tsplat.data.benchmarks import BENCHMARKS, DEFAULT_BENCHMARKS, BenchmarkUnavailableError, load_benchmark
from tsplat.data.datasets import USER_FAMILIES, Datasets, save_dataset
from tsplat.data.hub_datasets import load_hub_splits
from tsplat.data.items import Item
from tsplat.data.splits import Split, assemble_splits, check_dataset_name, find_overlap
from tsplat.data.userfiles import ColumnMapping, ItemReader, ReadOptions, load_splits
from tsplat.data.userfiles.reader import pause_garbage_collection
from tsplat.errors import TsplatError, require_known
from tsplat.model.prompts import render_item
from tsplat.model.templates import PROMPTS
from tsplat.workspace import Workspace
from tsplat_jobs.display import JobResult, Section, TextTable

_HEADER = ("Dataset", "Split", "Source", "Items", "Rows", "Leaked", "Restated", "Over cap", "Merged", "Version")
_LEGEND = (
    "Leaked, restated: dropped, since a later split has the item or its group, or its question and correct answer.\n"
    "Over cap: dropped, since a built-in donor's training items are capped. Merged: choices that repeat in a row."
)


@dataclass(frozen=True)
class IngestResult(JobResult):
    splits: Sequence[SplitRecord]
    """The current splits of the ingested datasets."""
    unavailable: Sequence[str] = ()
    """For each benchmark split that could not be loaded, a message that says how to obtain it."""
    mapping: ColumnMapping | None = None
    """How the input's columns were used. None for built-in benchmarks."""
    first_item: Item | None = None

    def list_sections(self) -> Sequence[Section]:
        table = TextTable(_HEADER, [_format_split(record) for record in self.splits], text_columns=3)
        input_sections = [_format_mapping(self.mapping), _format_item(self.first_item)]
        return [*input_sections, table, "\n".join([_LEGEND, *self.unavailable])]


@dataclass(frozen=True, kw_only=True)
class IngestConfig:
    """`tsplat.ingest` documents the fields."""

    name: str
    read_options: ReadOptions
    split: str | None = None
    keep_conflicts: bool = False
    exclude: Sequence[str] = ()
    data_dir: Path | None = None


def _format_mapping(mapping: ColumnMapping | None) -> str:
    if mapping is None:
        return ""
    roles = ", ".join(f"{role}={'+'.join(names)}" for role, names in mapping.columns_by_role.items())
    unused_columns = ", ".join(mapping.unused_columns) or "none"
    lines = [f"Columns: {roles}", f"Left out of the text, and kept as metadata: {unused_columns}", *mapping.notes]
    # Column names come from the file, and may contain control characters.
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def _format_item(item: Item | None) -> str:
    if item is None:
        return ""
    question, answers = render_item(item, PROMPTS["bare"])
    prompt_description = "to which no prompt is applied" if item.completion else "with --prompt bare"
    lines = [
        f"First item, {prompt_description}. The model reads the text followed by each candidate:",
        f"  {question!r}",
    ]
    lines += (f"  {'correct  ' if item.labels[index] else 'incorrect'} {text!r}" for index, text in enumerate(answers))
    return "\n".join(lines)


def _format_split(record: SplitRecord) -> tuple[object, ...]:
    row_count = f"{record.n_rows:,} of {record.n_published:,}" if record.is_subset else f"{record.n_rows:,}"
    return (
        record.dataset,
        record.split,
        "a tenth of train" if record.held_out else record.source,
        f"{record.n_items:,}",
        None if record.held_out else row_count,
        record.n_leaked,
        record.n_restated,
        record.n_capped,
        record.n_merged,
        record.version[:8],
    )


def summarize_datasets(workspace: Workspace, names: Sequence[str], unavailable: Sequence[str] = ()) -> IngestResult:
    """Return the current splits of the datasets `names`."""
    records = Datasets(workspace.catalog).records
    return IngestResult([record for name in names for record in records[name].values()], unavailable)


def check_custom_name(name: str) -> None:
    """Raise `TsplatError` if `name` is invalid, or is that of a built-in benchmark."""
    check_dataset_name(name)
    if name.lower() in BENCHMARKS:
        raise TsplatError(f"{name} is a built-in benchmark, whose results people compare. Choose another --name.")


@pause_garbage_collection()
def ingest_rows(workspace: Workspace, rows: Any, config: IngestConfig) -> IngestResult:
    """Store a file's rows, or in-memory rows. Raises `TsplatError`, and stores nothing, if any is invalid."""
    check_custom_name(config.name)
    reader = ItemReader(config.read_options)
    splits = load_splits(rows, split=config.split, reader=reader, keep_conflicts=config.keep_conflicts)
    return _finish_ingestion(workspace, config, splits, reader)


@pause_garbage_collection()
def ingest_hub_dataset(
    workspace: Workspace, reference: str, hub_splits: str | None, config: IngestConfig
) -> IngestResult:
    """Store a dataset of the hub. `load_hub_splits` documents `reference`, `hub_splits` and the errors."""
    check_custom_name(config.name)
    reader = ItemReader(replace(config.read_options, reads_split=False))
    splits = load_hub_splits(
        reference, reader, hub_splits=hub_splits, split=config.split, keep_conflicts=config.keep_conflicts
    )
    return _finish_ingestion(workspace, config, splits, reader)


def _finish_ingestion(
    workspace: Workspace, config: IngestConfig, splits: Mapping[str, Split], reader: ItemReader
) -> IngestResult:
    name = config.name
    for excluded_name in ensure_datasets(workspace, config.exclude, config.data_dir)[0] if config.exclude else ():
        if excluded_name != name:
            splits = _remove_shared_items(workspace, splits, excluded_name, reader.mapping)
    store_splits(workspace, name, splits)
    return replace(summarize_datasets(workspace, [name]), mapping=reader.mapping, first_item=reader.first_item)


def store_splits(workspace: Workspace, name: str, splits: Mapping[str, Split]) -> None:
    """Store a single split in place of that split of the dataset `name`, or several in place of the whole dataset.

    Raises:
        TsplatError: `assemble_splits` rejects the result.
    """
    if len(splits) == 1:
        splits = Datasets(workspace.catalog).load_original_splits(name, next(iter(splits))) | dict(splits)
    save_dataset(workspace.catalog, name, assemble_splits(splits))


def _remove_shared_items(
    workspace: Workspace, splits: Mapping[str, Split], dataset: str, mapping: ColumnMapping
) -> dict[str, Split]:
    """Return `splits` without the items that duplicate one of the test split of `dataset`."""
    test_items = Datasets(workspace.catalog).load_subset(dataset, "test").items
    remaining_splits = {}
    for name, split in splits.items():
        shared_indices = set(find_overlap(test_items, split.items))
        items = [item for index, item in enumerate(split.items) if index not in shared_indices]
        remaining_splits[name] = replace(split, items=items)
        mapping.add_note(f"Left out of {name}: {len(shared_indices):,} items that the test split of {dataset} has.")
    return remaining_splits


def ingest_benchmarks(workspace: Workspace, names: Sequence[str], data_dir: Path | None) -> IngestResult:
    """Load built-in benchmarks again, from `data_dir` or else by download."""
    return summarize_datasets(workspace, *ensure_datasets(workspace, names, data_dir, refresh=True))


def ensure_datasets(
    workspace: Workspace,
    names: Sequence[str],
    data_dir: Path | None,
    refresh: bool = False,
    skip_unavailable: bool = False,
) -> tuple[list[str], list[str]]:
    """Ingest the built-in benchmarks among `names` where necessary.

    Args:
        workspace: Receives the benchmarks.
        names: Datasets, or "all".
        data_dir: Local benchmark files. A benchmark that the workspace has is read again from here.
        refresh: Whether to download a benchmark that the workspace has again.
        skip_unavailable: Whether a named benchmark that cannot be loaded is skipped instead of raising.

    Returns:
        The available datasets, and a message for each split that could not be loaded.
    """
    stored_datasets = Datasets(workspace.catalog).records
    known_names = list(dict.fromkeys([*BENCHMARKS, *stored_datasets]))
    for name in names:
        require_known("dataset", name, [*known_names, "all"])
    available_names: list[str] = []
    messages: list[str] = []
    default_names = [name for name in known_names if name in (*DEFAULT_BENCHMARKS, *stored_datasets, *names)]
    for name in default_names if "all" in names else dict.fromkeys(names):
        stored_splits = stored_datasets.get(name, {})
        is_user_dataset = name not in BENCHMARKS or any(
            record.family in USER_FAMILIES and record.family != BENCHMARKS[name].family
            for record in stored_splits.values()
        )
        if not is_user_dataset and (data_dir or refresh or not stored_splits.keys() >= {*BENCHMARKS[name].splits}):
            try:
                loaded_benchmark = load_benchmark(name, data_dir)
            except BenchmarkUnavailableError as error:
                if name in names and not skip_unavailable and (refresh or not stored_splits):
                    raise
                if not stored_splits:
                    messages.append(str(error))
                    continue
            else:
                # A failed download must not remove a split that the workspace has.
                if stored_splits.keys() <= loaded_benchmark.splits.keys():
                    save_dataset(workspace.catalog, name, loaded_benchmark.splits, BENCHMARKS[name].family)
                    messages += loaded_benchmark.unavailable.values()
        available_names.append(name)
    return available_names, messages
