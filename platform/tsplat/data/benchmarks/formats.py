"""Parsers from a file's name and content to rows. CSV cells stay strings, so `None` and `007` are preserved.

Each raises `ValueError` or `csv.Error` for malformed content.
"""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]


def parse_jsonl(file_name: str, content: bytes) -> list[Row]:
    """Return the JSON value of each non-blank line."""
    rows = []
    for line_number, line in enumerate(content.splitlines(), start=1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except ValueError as error:
            raise ValueError(f"line {line_number:,} is not JSON") from error
    return rows


def parse_json_array(file_name: str, content: bytes) -> list[Row]:
    """Return the elements of one JSON array."""
    return json.loads(content)


def parse_parquet(file_name: str, content: bytes) -> list[Row]:
    """Return the rows of a Parquet file."""
    import pyarrow
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read().to_pylist()


def parse_csv(file_name: str, content: bytes) -> list[Row]:
    """Return the rows of a CSV file whose first record is the header."""
    header, *records = parse_csv_records(content)
    return build_rows(header, records)


def parse_csv_records(content: bytes) -> list[list[str]]:
    """Return the cells of each non-empty record of UTF-8 CSV content, including any header."""
    reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True)
    return [cells for cells in reader if cells]


def build_rows(columns: Sequence[str], records: Iterable[list[str]]) -> list[Row]:
    """Return each record as a dictionary with the keys `columns`."""
    rows = []
    for row_number, cells in enumerate(records, start=1):
        if len(cells) != len(columns):
            raise ValueError(f"row {row_number:,}: expected {len(columns)} cells, got {len(cells)}")
        rows.append(dict(zip(columns, cells, strict=True)))
    return rows
