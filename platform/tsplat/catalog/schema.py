"""Derives each table's Arrow and DuckDB columns from its record type."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from types import NoneType
from typing import Any, get_args

import pyarrow as pa

from tsplat.catalog.records import BULK_ROW_TYPES, RECORD_TYPES, Record

_COLUMN_TYPES: dict[Any, tuple[pa.DataType, str]] = {
    str: (pa.string(), "VARCHAR"),
    int: (pa.int64(), "BIGINT"),
    float: (pa.float64(), "DOUBLE"),
    bool: (pa.bool_(), "BOOLEAN"),
    datetime: (pa.timestamp("us"), "TIMESTAMP"),
    Sequence[str]: (pa.list_(pa.string()), "VARCHAR[]"),
    Sequence[int]: (pa.list_(pa.int64()), "BIGINT[]"),
    Sequence[float]: (pa.list_(pa.float64()), "DOUBLE[]"),
    Sequence[bool]: (pa.list_(pa.bool_()), "BOOLEAN[]"),
    Sequence[Sequence[int]]: (pa.list_(pa.list_(pa.int64())), "BIGINT[][]"),
    Mapping[str, float]: (pa.map_(pa.string(), pa.float64()), "MAP(VARCHAR, DOUBLE)"),
}
"""The Arrow type and the DuckDB type of each annotation."""
_SQL_TYPES = dict(_COLUMN_TYPES.values())


def _get_arrow_type(annotation: Any) -> pa.DataType:
    is_optional = NoneType in get_args(annotation)
    return _COLUMN_TYPES[get_args(annotation)[0] if is_optional else annotation][0]


def derive_schema(row_type: Any) -> pa.Schema:
    """Return a dataclass's columns, with those that all records share at the end."""
    columns = [(field.name, _get_arrow_type(field.type)) for field in fields(row_type)]
    shared_count = len(fields(Record)) if issubclass(row_type, Record) else 0
    return pa.schema(columns[shared_count:] + columns[:shared_count])


TABLES = {row_type.TABLE: derive_schema(row_type) for row_type in RECORD_TYPES}
TABLES |= {row_type.TABLE: derive_schema(row_type) for row_type in BULK_ROW_TYPES}


def select_no_rows(table: str) -> str:
    """Return a query with the table's current columns and no rows. A union with it adds what older files lack."""
    columns = ", ".join(f'NULL::{_SQL_TYPES[column.type]} AS "{column.name}"' for column in TABLES[table])
    return f"SELECT {columns} WHERE false"
