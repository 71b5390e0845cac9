"""Reads a user's items from files, standard input or memory. `docs/own-data.md` describes the formats."""

from tsplat.data.userfiles.answers import AnswerAs
from tsplat.data.userfiles.column_spec import ColumnsArgument
from tsplat.data.userfiles.reader import ItemReader, ReadOptions, read_items
from tsplat.data.userfiles.records import MAX_FILE_BYTES
from tsplat.data.userfiles.results import ColumnMapping, FailedRow, InputRow
from tsplat.data.userfiles.splitting import load_splits

__all__ = [
    "MAX_FILE_BYTES",
    "AnswerAs",
    "ColumnMapping",
    "ColumnsArgument",
    "FailedRow",
    "InputRow",
    "ItemReader",
    "ReadOptions",
    "load_splits",
    "read_items",
]
