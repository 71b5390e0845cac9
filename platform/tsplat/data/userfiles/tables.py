"""Locates the header of a CSV file or a worksheet, and converts the rows below it to records."""

from collections.abc import Iterator, Mapping
from itertools import chain, takewhile
from typing import NamedTuple

from tsplat.data.userfiles.column_spec import normalize_column_name
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt
from tsplat.data.userfiles.records import COMPLETE_HEADER_RANK, HeaderMatcher, Record
from tsplat.errors import TsplatError

MAX_HEADER_LINE = 100


class TablePreview(NamedTuple):
    """The first `MAX_HEADER_LINE` lines of a table."""

    header_candidates: list[list[str]]
    """The cells of each line."""
    rows: list[list[str]]
    """The cells of each row, which in CSV may span several lines."""


class TableHeader(NamedTuple):
    """Where a table starts."""

    start_index: int
    """The index of the header's line, or without a header, of the first row's."""
    inferred_names: tuple[str, ...] | None = None
    """Set for a table without a header."""


def infer_table_header(preview: TablePreview, matcher: HeaderMatcher) -> TableHeader | None:
    """Return the start and the column names of a table without a header, or None if `matcher` cannot name them."""
    title_count = len(list(takewhile(_is_title, preview.rows)))
    rows = [row for row in preview.rows[title_count:] if "".join(row).strip()]
    inferred_names = matcher.infer_header(rows) if rows else None
    return TableHeader(title_count, inferred_names) if inferred_names else None


def _is_title(row: list[str]) -> bool:
    return sum(bool(cell.strip()) for cell in row) <= 1 and "\n" not in "".join(row)


def find_table_header(
    source_name: str, previews: Mapping[str, TablePreview], matcher: HeaderMatcher
) -> tuple[str, TableHeader]:
    """Return the key of the preview with the best header, and that header. The keys are separators or sheet names.

    Raises:
        TsplatError: No line has a known column name, and the columns cannot be inferred from the rows.
    """
    ranks = {
        (index, key): matcher.rank_header(cells)
        for key, preview in previews.items()
        for index, cells in enumerate(preview.header_candidates)
    }
    best_rank = max(ranks.values(), default=0)
    rows_by_key = {key: [row for row in preview.rows if "".join(row).strip()] for key, preview in previews.items()}
    keys_by_width = sorted(filter(rows_by_key.get, previews), key=lambda key: -len(rows_by_key[key][0]))
    if not keys_by_width:
        raise TsplatError(f"{source_name} has no header. It is empty.")
    if best_rank < COMPLETE_HEADER_RANK:
        for key in keys_by_width:
            if header := infer_table_header(previews[key], matcher):
                return key, header
    if best_rank < 2:
        raise TsplatError(
            f"{source_name} has no header with known columns in its first {MAX_HEADER_LINE} lines. It starts with "
            f"{format_excerpt(rows_by_key[keys_by_width[0]][0], 600)}. Expected {matcher.expected_header}."
        )
    index, key = min((position for position in ranks if ranks[position] == best_rank), key=lambda position: position[0])
    return key, TableHeader(index)


def read_table_records(
    rows: Iterator[tuple[int, list[str]]], table_header: TableHeader, preview: TablePreview, errors: ErrorCollector
) -> Iterator[Record]:
    """Yield a record for each of `rows`, which are numbered and start at the header. Misaligned rows go to `errors`."""
    header = table_header.inferred_names
    if header is None:
        header_line_number, header_cells = next(rows, (0, []))
        if header_line_number != table_header.start_index + 1:
            errors.source_errors.append(f"the header in {errors.unit} {table_header.start_index + 1} is malformed")
            errors.raise_if_errors()
        header = tuple(header_cells)
    names = [normalize_column_name(name) for name in header]
    named_indices = [index for index, name in enumerate(names) if name]
    # Leading unnamed columns are a data frame's index. A value in any other unnamed column is a misaligned cell.
    unnamed_indices = [index for index in range(named_indices[0], len(names)) if not names[index]]

    for line_number, cells in enumerate(preview.header_candidates[: table_header.start_index], 1):
        nonempty_count = sum(bool(cell.strip()) for cell in cells)
        if len(cells) == len(header) and nonempty_count > max(2, len(named_indices) / 2):
            errors.add(line_number, f"a data row precedes the header on {errors.unit} {table_header.start_index + 1}")
    for line_number, cells in rows:
        cells += [""] * (len(header) - len(cells))
        extra_cells = chain(cells[len(header) :], (cells[index] for index in unnamed_indices))
        if extra_text := "".join(extra_cells).strip():
            errors.add(
                line_number,
                "a cell has no column name. Name the column, or quote any text that contains the separator: "
                f"{format_excerpt(extra_text)}",
            )
            continue
        is_repeated_header = all(normalize_column_name(cells[index]) == names[index] for index in named_indices)
        if table_header.inferred_names or not is_repeated_header:
            yield line_number, header, cells
