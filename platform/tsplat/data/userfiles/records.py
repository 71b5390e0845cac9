"""The interface between the item reader and its inputs: files and in-memory rows."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tsplat.data.userfiles.errors import ErrorCollector
from tsplat.errors import TsplatError

MAX_FILE_BYTES = 2 * 2**30

Record = tuple[int, tuple[str, ...], Sequence[object]]
"""A row's line or row number (from 1), its column names and its cells."""
COMPLETE_HEADER_RANK = 10
"""The lowest rank of a header that has every required column."""


class HeaderMatcher(Protocol):
    """Recognizes the columns that a command reads, so that a file's parser can locate the header or the rows."""

    expected_header: str
    """Describes a valid header, for error messages."""

    def rank_header(self, names: Sequence[str]) -> int:
        """Return 0 if no name is known, less than `COMPLETE_HEADER_RANK` if a column is missing, and more if not."""

    def infer_header(self, rows: Sequence[Sequence[str]]) -> tuple[str, ...] | None:
        """Return column names for the first non-empty rows of a table without a header, or None if it needs one."""


class RecordSource(Protocol):
    """An input whose records are read once."""

    name: str
    """Identifies the input in error messages and in the catalog."""
    unit: str
    """What a record's number counts: "line" or "row"."""
    has_shared_header: bool
    """Whether all records have the same column names."""

    def read_records(self, errors: ErrorCollector, matcher: HeaderMatcher) -> Iterator[Record]:
        """Yield the records in order, and add the rows that cannot be parsed to `errors`."""

    def compute_sha256(self) -> str:
        """Return the content's SHA-256 in hexadecimal. Call it after `read_records` is exhausted."""


def check_size(source_name: str, byte_count: int) -> None:
    """Raise a `TsplatError` that names `source_name` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise TsplatError(
            f"{source_name} has at least {byte_count:,} bytes, and the limit is {MAX_FILE_BYTES / 2**30:g} GiB. "
            "Use a sample of its rows, or drop the columns that you do not need."
        )
