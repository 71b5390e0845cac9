"""Encodes and decodes the catalog's Parquet files."""

import hashlib

import pyarrow as pa
import pyarrow.parquet as pq

CHECKSUM_LENGTH = 16


def compute_checksum(data: bytes | memoryview) -> str:
    """Return the first hex digits of the SHA-256, which DuckDB can compute too."""
    return hashlib.sha256(data).hexdigest()[:CHECKSUM_LENGTH]


def encode_table(rows: pa.Table, metadata: dict[bytes, str] | None = None) -> memoryview:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, rows.schema, compression="zstd", write_page_checksum=True, store_schema=False) as file:
        file.write_table(rows)
        file.add_key_value_metadata(metadata or {})
    return memoryview(sink.getvalue())


def decode_table(data: bytes, schema: pa.Schema) -> pa.Table:
    """Return a file's rows in `schema`, with NULL in the columns that were added after it was written."""
    rows = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
    columns = [
        rows[column.name] if column.name in rows.column_names else pa.nulls(len(rows), column.type) for column in schema
    ]
    return pa.table(columns, schema=schema)


def is_consistent(data: bytes, schema: pa.Schema) -> bool:
    """Return whether the Parquet file `data`, which has no file checksum (format 1), is internally consistent.

    Page checksums cover the values. The footer has none, so its columns, row count and statistics, by which DuckDB
    skips rows, are compared with `schema` and with the values.
    """
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        if not all(column.name in schema.names and column == schema.field(column.name) for column in file.schema_arrow):
            return False
        row_count = 0
        for index in range(file.num_row_groups):
            rows = file.read_row_group(index)
            rows.validate(full=True)
            row_count += len(rows)
            if not _matches_row_group(rows, file.metadata.row_group(index)):
                return False
        return row_count == file.metadata.num_rows
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        return False


def _matches_row_group(rows: pa.Table, metadata: pq.RowGroupMetaData) -> bool:
    import pyarrow.compute as pc

    for index in range(metadata.num_columns):
        chunk = metadata.column(index)
        # Nested columns have dotted paths, and DuckDB does not filter by their statistics.
        if chunk.path_in_schema not in rows.column_names or not chunk.is_stats_set:
            continue
        values, statistics = rows[chunk.path_in_schema], chunk.statistics
        if statistics.has_null_count and statistics.null_count != values.null_count:
            return False
        if statistics.has_min_max and pc.min_max(values).as_py() != {"min": statistics.min, "max": statistics.max}:
            return False
    return len(rows) == metadata.num_rows
