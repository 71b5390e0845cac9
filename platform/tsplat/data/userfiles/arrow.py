"""Converts Arrow data to records, for Parquet files and in-memory tables alike."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from tsplat.data.userfiles.content import FileContent
from tsplat.data.userfiles.records import Record, check_size
from tsplat.errors import TsplatError

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
BATCH_ROWS = 1024
ARROW_ERRORS = (pa.ArrowException, ValueError, OverflowError)
"""What PyArrow raises for data that it cannot read or convert."""


def convert_arrow_column(column: pa.Array | pa.ChunkedArray) -> list[object]:
    """Return a column's values as Python objects, with dates and times as strings."""
    # The casts to string preserve nanoseconds, and keep a float32 0.1 from widening to 0.10000000149.
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    elif column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())
    elif isinstance(column.type, _LIST_TYPES) and column.type.value_type == pa.float32():
        column = column.cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
    return column.to_pylist()


def read_arrow_records(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Record]:
    """Yield a record for each row of `batches`. The columns of an unnamed pandas index get an empty name."""
    row_number = 0
    for batch in batches:
        header = tuple("" if name.startswith("__index_level_") else name for name in batch.schema.names)
        for start in range(0, batch.num_rows, BATCH_ROWS):
            columns = [convert_arrow_column(column) for column in batch.slice(start, BATCH_ROWS).columns]
            for cells in zip(*columns, strict=True):
                row_number += 1
                yield row_number, header, cells


def read_parquet_records(content: FileContent) -> Iterator[Record]:
    """Yield a record for each row.

    Raises:
        TsplatError: The file is not valid Parquet, or exceeds the size limit when uncompressed.
    """
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(pa.BufferReader(content.data)) as file:
            byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            check_size(f"{content.name}, uncompressed,", byte_count)
            yield from read_arrow_records(file.iter_batches(BATCH_ROWS))
    except (*ARROW_ERRORS, OSError) as error:
        raise TsplatError(f"{content.name} cannot be read as Parquet: {error}") from None
