"""Prints a query's result as a table, CSV or JSON."""

import csv
import json
import sys
from decimal import Decimal

import duckdb
import pyarrow as pa

from tsplat_jobs.display import TextTable, escape_csv_formula


def print_query_result(result: pa.Table, output_format: str) -> None:
    """Print `result` to standard output as "table", "csv" or "json"."""
    column_names, rows = result.column_names, list(zip(*map(_convert_column, result.columns), strict=True))
    if output_format == "json":
        text = json.dumps([dict(zip(column_names, row, strict=True)) for row in rows], default=_convert_to_json)
        # JSON has no NaN or infinity, and other parsers reject Python's literals for them.
        print(json.dumps(json.loads(text, parse_constant=lambda _: None)))
    elif output_format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            map(escape_csv_formula, row) for row in (column_names, *rows)
        )
    else:
        rounded_rows = [[f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in rows]
        print(TextTable(column_names, rounded_rows, [pa.types.is_string(column.type) for column in result.columns]))


def _convert_column(column: pa.ChunkedArray) -> list[object]:
    if "interval" in str(column.type):
        # Python has no type for an interval, and Arrow would return three integers without units.
        column = duckdb.from_arrow(pa.table({"span": column})).select("span::VARCHAR").to_arrow_table()[0]
    return column.to_pylist()


def _convert_to_json(value: object) -> object:
    """Return a `Decimal`, such as a DuckDB sum, as a number, and any other value as a string."""
    if not isinstance(value, Decimal):
        return str(value)
    return int(value) if value == int(value) else float(value)
