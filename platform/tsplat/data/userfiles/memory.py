"""Reads records from dictionaries, data frames, Arrow tables and Hugging Face datasets.

pandas, Polars and `datasets` are not dependencies, so their objects are recognized without importing them.
"""

import datetime
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.arrow import ARROW_ERRORS, BATCH_ROWS, convert_arrow_column, read_arrow_records
from tsplat.data.userfiles.cells import encode_json, is_empty
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt
from tsplat.data.userfiles.records import HeaderMatcher, Record, check_size
from tsplat.errors import ConfigurationError, TsplatError

_STRING_CONVERTIBLE_TYPES = (str, datetime.date, datetime.time, datetime.timedelta, Decimal, UUID, PurePath)


class MemorySource:
    """A `RecordSource` for in-memory rows. It hashes them as it reads, since an iterator cannot be read twice."""

    def __init__(self, rows: object) -> None:
        self._rows = rows
        self._table_records = _open_table(rows)
        self._hash = hashlib.sha256()
        self.name = "<in-memory rows>"
        self.unit = "row"
        self.has_shared_header = self._table_records is not None
        if self._table_records is None:
            _check_row_iterable(rows)

    def read_records(self, errors: ErrorCollector, matcher: HeaderMatcher) -> Iterator[Record]:
        """Yield records whose cells have built-in types. Raises `TsplatError` if they exceed the size limit."""
        if self._table_records is None:
            records = _read_mapping_records(self._rows, errors)
        else:
            records = _wrap_arrow_errors(self._table_records, self.name)
        byte_count = 0
        for row_number, header, raw_cells in records:
            try:
                cells = [_convert_value(cell) for cell in raw_cells]
                # Empty cells and the column order are omitted, so the hash does not depend on the container's type.
                row = {name: cell for name, cell in zip(header, cells, strict=True) if name and not is_empty(cell)}
                encoded_row = encode_json(row) + b"\n"
            except InvalidItemError as error:
                errors.add(row_number, str(error))
            except RecursionError:
                errors.add(row_number, "a value contains itself, or is nested too deeply")
            else:
                byte_count += len(encoded_row)
                check_size(self.name, byte_count)
                self._hash.update(encoded_row)
                yield row_number, header, cells

    def compute_sha256(self) -> str:
        """Return the SHA-256 of the rows as JSON Lines, with sorted keys and without empty cells."""
        return self._hash.hexdigest()


def _open_table(rows: Any) -> Iterator[Record] | None:
    """Return a lazy iterator over the records of a columnar table, or None if `rows` is not one."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(rows, pandas.DataFrame):
        return _read_pandas_records(rows)
    dataset_type: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    # `iter` applies the indices of `select`, `filter` and `shuffle`. `with_format` would discard the function of
    # `with_transform`, so a Dataset that has one is read as an iterable of dictionaries.
    if isinstance(rows, dataset_type) and rows.format["type"] != "custom":
        return read_arrow_records(rows.with_format("arrow").iter(batch_size=BATCH_ROWS))
    if hasattr(rows, "__arrow_c_stream__"):
        return _read_stream_records(rows)
    return None


def _check_row_iterable(rows: object) -> None:
    if isinstance(rows, Iterable) and not isinstance(rows, Mapping | bytes | bytearray):
        return
    message = (
        "rows: expected a path, an iterable of dictionaries, a pandas or Polars DataFrame, an Arrow table or a "
        f"Hugging Face Dataset, got {type(rows).__name__}."
    )
    if isinstance(rows, Mapping):
        message += (
            " Put a single row in a list, convert a dictionary of columns with pyarrow.table(rows), "
            "or select one split of a DatasetDict."
        )
    raise ConfigurationError(message)


def _wrap_arrow_errors(records: Iterator[Record], source_name: str) -> Iterator[Record]:
    try:
        yield from records
    except (*ARROW_ERRORS, TypeError) as error:
        raise TsplatError(f"{source_name} cannot be read as a table: {error}") from None


def _read_stream_records(table: object) -> Iterator[Record]:
    yield from read_arrow_records(pa.RecordBatchReader.from_stream(table))


def _read_pandas_records(frame: Any) -> Iterator[Record]:
    # A named index is a column, as in the output of `to_parquet` and `to_csv`.
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(level=index_names)
    header = tuple(map(str, frame.columns))
    # An object column may mix types, which Arrow cannot represent.
    columns = [
        column.tolist() if column.dtype == object else convert_arrow_column(pa.array(column))
        for _, column in frame.items()
    ]
    for row_number, cells in enumerate(zip(*columns, strict=True), 1):
        yield row_number, header, cells


def _read_mapping_records(rows: Any, errors: ErrorCollector) -> Iterator[Record]:
    for row_number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            yield row_number, tuple(map(str, row)), tuple(row.values())
        else:
            errors.add(row_number, f"expected a dictionary, got {format_excerpt(row)}")


def _convert_value(value: object) -> object:
    """Convert a cell recursively to None, bool, int, float, str, bytes, list and dict.

    Raises:
        InvalidItemError: A value has no reproducible text, as with a set or an arbitrary object.
    """
    if value is None or type(value) in (str, int, bool, float, bytes):
        return value
    if isinstance(value, list | tuple):
        return [_convert_value(element) for element in value]
    if isinstance(value, Mapping):
        return {str(key): _convert_value(element) for key, element in value.items()}
    if isinstance(value, np.ndarray):
        # Not `tolist`, which would widen a float32 0.1 to 0.10000000149.
        return _convert_value(list(value) if value.ndim else value[()])
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic):
        return _convert_value(value.item())
    if isinstance(value, Enum):
        return _convert_value(value.value)
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, _STRING_CONVERTIBLE_TYPES):
        return str(value)
    raise InvalidItemError(
        f"expected strings, numbers, booleans, dates, lists or dictionaries, got a value of type {type(value).__name__}"
    )
