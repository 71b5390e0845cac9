"""Reads the records of one worksheet of an `.xlsx` workbook."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from tsplat.data.userfiles.cells import get_raw_text
from tsplat.data.userfiles.content import FileContent
from tsplat.data.userfiles.errors import ErrorCollector
from tsplat.data.userfiles.records import COMPLETE_HEADER_RANK, HeaderMatcher, Record, check_size
from tsplat.data.userfiles.tables import (
    MAX_HEADER_LINE,
    TablePreview,
    find_table_header,
    infer_table_header,
    read_table_records,
)
from tsplat.errors import TsplatError, require_known

_PERCENT_FORMAT = re.compile(r"0(\.0+)?%")


def read_excel_records(
    content: FileContent, errors: ErrorCollector, matcher: HeaderMatcher, sheet: str | None
) -> Iterator[Record]:
    """Yield a record for each row of the worksheet `sheet`, or for None, of the only visible one with a table.

    Raises:
        TsplatError: The file is not a workbook or is too large, or the worksheet is unknown or ambiguous.
    """
    rows_by_sheet = _read_worksheets(content, sheet)
    previews = {
        name: TablePreview(rows[:MAX_HEADER_LINE], rows[:MAX_HEADER_LINE]) for name, rows in rows_by_sheet.items()
    }
    table_names = [name for name, preview in previews.items() if _has_table(preview, matcher)]
    if len(table_names) > 1:
        raise TsplatError(f"{content.name} has a table in each of the worksheets {table_names}. Pass --sheet NAME.")
    name, header = find_table_header(content.name, previews, matcher)
    rows = enumerate(rows_by_sheet[name][header.start_index :], header.start_index + 1)
    yield from read_table_records(rows, header, previews[name], errors)


def _has_table(preview: TablePreview, matcher: HeaderMatcher) -> bool:
    has_header = any(matcher.rank_header(row) >= COMPLETE_HEADER_RANK for row in preview.rows)
    return has_header or infer_table_header(preview, matcher) is not None


def _read_worksheets(content: FileContent, sheet: str | None) -> dict[str, list[list[str]]]:
    """Return the cell texts of the worksheet `sheet`, or of every visible one."""
    try:
        with zipfile.ZipFile(io.BytesIO(content.data)) as archive:
            check_size(f"{content.name}, uncompressed,", sum(member.file_size for member in archive.infolist()))
        # openpyxl warns of the styles and extensions that it would not preserve when saving.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            workbook = openpyxl.load_workbook(io.BytesIO(content.data), read_only=True, data_only=True)
            if sheet is not None:
                require_known("--sheet", sheet, [worksheet.title for worksheet in workbook.worksheets])
            return {
                worksheet.title: _read_cell_texts(worksheet)
                for worksheet in workbook.worksheets
                if worksheet.title == sheet or (sheet is None and worksheet.sheet_state == "visible")
            }
    except TsplatError:
        raise
    # The errors of a corrupt workbook come from zipfile, zlib, the XML parser and openpyxl, with no common base class.
    except Exception as error:
        raise TsplatError(f"{content.name} cannot be read as an Excel workbook: {error}") from None


def _read_cell_texts(worksheet: Any) -> list[list[str]]:
    # Some writers store a wrong size, to which openpyxl would truncate the rows.
    worksheet.reset_dimensions()
    return [list(map(_format_cell, row)) for row in worksheet.iter_rows()]


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return get_raw_text(unescape(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) in (int, float):
        # Excel stores a typed `50%` as 0.5, and shows 15 significant digits.
        return f"{value * 100:.15g}%" if _PERCENT_FORMAT.fullmatch(cell.number_format) else f"{value:.15g}"
    return get_raw_text(value)
