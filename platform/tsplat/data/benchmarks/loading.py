"""Finds or downloads a benchmark's files, and converts them to splits."""

import csv
import gzip
import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import DownloadError
from tsplat.data.benchmarks.formats import Row, parse_parquet
from tsplat.data.benchmarks.registry import BENCHMARKS
from tsplat.data.items import InvalidItemError
from tsplat.data.splits import DONOR_CAP, Source, Split, assemble_splits, combine_hashes, partition_items
from tsplat.errors import TsplatError, require_known


class BenchmarkUnavailableError(TsplatError):
    """A split is not in the data directory and cannot be downloaded. The message says how to obtain it."""


@dataclass(frozen=True)
class LoadedBenchmark:
    """The result of `load_benchmark`."""

    splits: dict[str, Split]
    unavailable: dict[str, str]
    """For each unavailable split, a message that says how to obtain it."""


def load_benchmark(name: str, data_dir: Path | None) -> LoadedBenchmark:
    """Load a built-in benchmark.

    Args:
        name: A key of `BENCHMARKS`.
        data_dir: A directory of publishers' files. Splits that are not in it are downloaded.

    Returns:
        The assembled splits. An unavailable training split is omitted and reported.

    Raises:
        BenchmarkUnavailableError: The test split is unavailable.
        TsplatError: `name` is unknown, `data_dir` is not a directory, or a local file is corrupt.
    """
    require_known("benchmark", name, BENCHMARKS)
    benchmark = BENCHMARKS[name]
    splits = {"test": load_split(benchmark, "test", benchmark.test, data_dir)}
    if benchmark.train_share:
        partitions = partition_items(splits["test"].items, (benchmark.train_share, 1 - benchmark.train_share))
        splits = {
            name: replace(splits["test"], items=items) for name, items in zip(benchmark.splits, partitions, strict=True)
        }
    unavailable_splits = {}
    if benchmark.train:
        try:
            splits["train"] = load_split(benchmark, "train", benchmark.train, data_dir)
        except BenchmarkUnavailableError as error:
            unavailable_splits["train"] = str(error)
    return LoadedBenchmark(assemble_splits(splits, cap=DONOR_CAP), unavailable_splits)


def load_split(benchmark: Benchmark, split: str, files: SplitFiles, data_dir: Path | None) -> Split:
    """Read the `files` of `benchmark`, which messages call `split`. `load_benchmark` documents the errors."""
    if data_dir is not None:
        if not data_dir.is_dir():
            raise TsplatError(f"{data_dir} is not a directory. Correct --data-dir or TSPLAT_DATA_DIR.")
        for pattern in files.local:
            if paths := _find_files(data_dir, pattern):
                return _read_local_split(benchmark, files, data_dir, pattern, paths)

    def make_unavailable_error(cause: str) -> BenchmarkUnavailableError:
        file_names = " and ".join(filter(None, (files.local[0], files.local_labels)))
        directory = data_dir or "a directory, and pass that directory as --data-dir"
        return BenchmarkUnavailableError(
            f"The {split} split of {benchmark.name} is unavailable. {cause} Save the publisher's copy as {file_names} "
            f"in {directory}."
        )

    remote_file = files.remote
    if isinstance(remote_file, str):
        raise make_unavailable_error(remote_file)
    try:
        path = remote_file.download()
    except DownloadError as error:
        raise make_unavailable_error(f"Downloading {remote_file.location} failed ({error}).") from error
    # The message names the symlink's target: if only the symlink were deleted, the hub's cache would restore it.
    with _wrap_parse_errors(path.resolve(), "Delete it to download it again.", BenchmarkUnavailableError):
        content = path.read_bytes()
        parse_rows = parse_parquet if remote_file.path.endswith(".parquet") else files.read
        return _build_split(benchmark, files, parse_rows(remote_file.path, content), remote_file.location, [content])


def _find_files(data_dir: Path, pattern: str) -> list[Path]:
    """Return the matches of `pattern` or `pattern.gz`, sorted. An uncompressed file takes precedence."""
    paths_by_name = {path.with_suffix(""): path for path in data_dir.glob(f"{pattern}.gz")}
    paths_by_name |= {path: path for path in data_dir.glob(pattern)}
    return [paths_by_name[name] for name in sorted(paths_by_name)]


def _read_decompressed(path: Path) -> bytes:
    content = path.read_bytes()
    return gzip.decompress(content) if path.suffix == ".gz" else content


def _read_local_split(
    benchmark: Benchmark, files: SplitFiles, data_dir: Path, pattern: str, paths: list[Path]
) -> Split:
    rows: list[Row] = []
    contents = []
    for path in paths:
        with _wrap_parse_errors(path):
            content = _read_decompressed(path)
            if not content.strip():
                raise ValueError("the file is empty")
            rows += files.read(path.name, content)
        contents.append(content)
    names = [paths[0].relative_to(data_dir).as_posix() if len(paths) == 1 else pattern]

    if files.local_labels:
        labels_path = next(iter(_find_files(data_dir, files.local_labels)), data_dir / files.local_labels)
        with _wrap_parse_errors(labels_path):
            content = _read_decompressed(labels_path)
            labels = content.decode().split()
            if len(labels) != len(rows):
                raise ValueError(f"expected {len(rows):,} labels, one for each row of {names[0]}, got {len(labels):,}")
            rows = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
        contents.append(content)
        names.append(labels_path.relative_to(data_dir).as_posix())

    with _wrap_parse_errors(" with ".join(str(data_dir / name) for name in names)):
        return _build_split(benchmark, files, rows, ", ".join(names), contents)


def _build_split(
    benchmark: Benchmark, files: SplitFiles, rows: list[Row], location: str, contents: list[bytes]
) -> Split:
    items = []
    row_count = 0
    unusable_count = 0
    for item_rows in benchmark.group_rows(rows):
        row_count += len(item_rows)
        try:
            items.append(benchmark.to_item(*item_rows))
        except InvalidItemError:
            unusable_count += len(item_rows)
    if not items:
        raise ValueError("the file has no usable rows")
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    source = Source(
        location=location,
        sha256=combine_hashes(hashes),
        n_rows=row_count,
        n_published=files.n_published,
        n_unusable=unusable_count,
    )
    return Split(items=items, source=source)


@contextmanager
def _wrap_parse_errors(
    path: Path | str, advice: str = "Replace it with the publisher's file.", error_type: type[TsplatError] = TsplatError
) -> Iterator[None]:
    """Convert the exceptions that a corrupt file causes into an `error_type` whose message names `path`."""
    try:
        yield
    except KeyError as error:
        raise error_type(f"Cannot read {path}: a row has no field {error}. {advice}") from error
    except (OSError, EOFError, zlib.error, csv.Error, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise error_type(f"Cannot read {path}: {cause}. {advice}") from error
