"""Selects the `RecordSource` for a path, for standard input or for in-memory rows."""

import os
from collections.abc import Iterator
from pathlib import Path

from tsplat.data.userfiles.content import COMPRESSION_BY_SUFFIX, STANDARD_INPUT, FileContent
from tsplat.data.userfiles.csv_files import read_csv_records
from tsplat.data.userfiles.errors import ErrorCollector
from tsplat.data.userfiles.json_files import read_json_records
from tsplat.data.userfiles.records import HeaderMatcher, Record, RecordSource
from tsplat.errors import ConfigurationError, TsplatError

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
}


def get_file_format(path: Path) -> str | None:
    """Return the format that the suffix before any compression suffix denotes, or None if it is unknown."""
    if path.suffix.lower() in COMPRESSION_BY_SUFFIX:
        path = path.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())


class FileSource:
    """A `RecordSource` for a file, whose suffix determines its format, or for JSON or CSV text from a pipe."""

    def __init__(self, path: Path, encoding: str | None = None, sheet: str | None = None) -> None:
        file_format = get_file_format(path)
        is_pipe = str(path) == STANDARD_INPUT or path.is_fifo() or path == Path("/dev/stdin")
        if not is_pipe and not path.is_file():
            raise TsplatError(f"{path} is not a file." if path.exists() else f"There is no file {path}.")
        if not is_pipe and not file_format:
            raise TsplatError(
                f"{path.name} must be JSON, CSV, Parquet or Excel, with a name that ends in "
                f"{', '.join(_FORMAT_BY_SUFFIX)}, and then optionally in {', '.join(COMPRESSION_BY_SUFFIX)}."
            )
        if sheet is not None and file_format != "excel":
            raise ConfigurationError(f"--sheet applies to Excel workbooks, got {path.name}.")
        self._content: FileContent | None = FileContent.read(path, encoding)
        self._format = file_format or _get_text_format(self._content)
        self._sheet = sheet
        self._sha256 = self._content.compute_sha256()
        self.name = self._content.name
        self.unit = "line" if self._format in ("json", "csv") else "row"
        self.has_shared_header = self._format != "json"

    def read_records(self, errors: ErrorCollector, matcher: HeaderMatcher) -> Iterator[Record]:
        """Return an iterator over the records. It owns the file's bytes, and raises `TsplatError` if corrupt."""
        content, self._content = self._content, None
        assert content is not None
        if self._format == "json":
            return read_json_records(content, errors, matcher)
        if self._format == "csv":
            return read_csv_records(content, errors, matcher)
        # These modules load PyArrow and openpyxl, which text files do not need.
        if self._format == "parquet":
            from tsplat.data.userfiles.arrow import read_parquet_records

            return read_parquet_records(content)
        from tsplat.data.userfiles.excel_files import read_excel_records

        return read_excel_records(content, errors, matcher, self._sheet)

    def compute_sha256(self) -> str:
        """Return the SHA-256 of the file's decompressed bytes."""
        return self._sha256


def _get_text_format(content: FileContent) -> str:
    first_line = next(filter(None, map(str.strip, content.read_lines(has_length_limit=False))), "")
    return "json" if first_line.startswith(("{", "[")) else "csv"


def open_source(source: object, encoding: str | None = None, sheet: str | None = None) -> RecordSource:
    """Return the `RecordSource` for any input that `read_items` accepts. `ReadOptions` documents the arguments.

    Raises:
        TsplatError: `source` has an unsupported type, or is not the path of a readable file with a supported suffix.
    """
    if isinstance(source, str | os.PathLike):
        return FileSource(Path(os.fsdecode(source)), encoding, sheet)
    # Imported here because it loads NumPy and PyArrow, which text files do not need.
    from tsplat.data.userfiles.memory import MemorySource

    return MemorySource(source)
