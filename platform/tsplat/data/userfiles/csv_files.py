"""Parses CSV text into records, and reports the rows that cannot be parsed."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from tsplat.data.userfiles.content import MAX_LINE_CHARACTERS, FileContent
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt
from tsplat.data.userfiles.records import HeaderMatcher, Record
from tsplat.data.userfiles.tables import MAX_HEADER_LINE, TablePreview, find_table_header, read_table_records

SEPARATORS = ",;\t|"


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _parse_csv_rows(
    lines: Iterator[str], line_number: int, separator: str, errors: ErrorCollector
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. `line_number` is that of the first of `lines`."""
    # Quoting is validated here: csv's lenient mode drops stray quotes and consumes the lines after an unclosed one,
    # and its strict mode rejects spaces around a quoted cell.
    cell_pattern = rf'(?: *+"(?:[^"]++|"")*+" *+| *+(?!")[^{separator}\n]*+)'
    row_pattern = re.compile(rf"{cell_pattern}(?:[{separator}]{cell_pattern})*+\n?")
    row_lines: list[str] = []

    def iterate_buffered_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    try:
        for cells in csv.reader(iterate_buffered_lines(), delimiter=separator, skipinitialspace=True):
            row_text = "".join(row_lines)
            if '"' not in row_text or row_pattern.fullmatch(row_text):
                yield line_number, cells
            else:
                errors.add(
                    line_number,
                    "a cell opens with a quotation mark but does not close with one. Put the whole cell in quotation "
                    f"marks, and double those inside it: {format_excerpt(row_text.strip())}",
                )
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error:
        errors.add(line_number, f"a quoted cell is not closed within {MAX_LINE_CHARACTERS:,} characters")


def read_csv_records(content: FileContent, errors: ErrorCollector, matcher: HeaderMatcher) -> Iterator[Record]:
    """Detect the header and the separator, and yield a record for each row. Malformed rows are added to `errors`.

    Raises:
        TsplatError: The file cannot be decoded, has no valid header, or has a line that is too long.
    """
    # The limit is global to the process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = content.read_lines()
    first_lines = list(islice(lines, MAX_HEADER_LINE))
    previews = {
        separator: TablePreview(
            # A title may have an unclosed quotation mark, so each candidate header is parsed on its own.
            header_candidates=[_split_lines([line], separator)[0] for line in first_lines],
            rows=_split_lines(first_lines, separator),
        )
        for separator in SEPARATORS
    }
    separator, header = find_table_header(content.name, previews, matcher)
    remaining_lines = chain(first_lines[header.start_index :], lines)
    rows = _parse_csv_rows(remaining_lines, header.start_index + 1, separator, errors)
    yield from read_table_records(rows, header, previews[separator], errors)
