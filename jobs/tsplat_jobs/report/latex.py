"""Serializes a table as LaTeX that needs only the packages `booktabs` and `graphicx`."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tsplat_jobs.results.outputs import Number, Table

_MAX_INLINE_INTERVAL_COLUMNS = 3
_MAX_INTERVAL_COLUMNS = 6
_MAX_PENDING_FLOATS = 10
"""LaTeX fails if too many floats are waiting for a page."""
_MAX_LINES_PER_FLOAT = 44
_MAX_CELL_LINES = 8
_MAX_CELL_CHARACTERS = 44
_MAX_HEADING_CHARACTERS = 13

_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces keep a character from being read as an argument of `\\` or `\midrule`, or from forming a ligature.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "{''}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"\N{EN DASH}": r"\textendash{}", "\N{EM DASH}": r"\textemdash{}", "\N{HORIZONTAL ELLIPSIS}": r"\dots{}"}
    | {"\N{LEFT SINGLE QUOTATION MARK}": "{`}", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "“": "{``}", "”": "{''}"}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$"}
    | {"²": "$^2$", "°": r"$^\circ$", "ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "ł": r"\l{}"}
)
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True)
)
"""The name of LaTeX's accent command for each combining character."""

_Cell = list[str]
"""The lines of a cell, as LaTeX."""


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text`. A character that LaTeX's default fonts lack is printed as its code point."""
    escaped_text = "".join(map(_escape_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped_text)


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    decomposition = unicodedata.normalize("NFD", character)
    letter, accents = decomposition[0], decomposition[1:]
    if letter.isascii() and letter.isalpha() and accents in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def render_latex(table: Table, name: str) -> str:
    """Return `table` as a `table` environment with the label `tab:{name}`.

    Numbers are aligned on the decimal point, and the best are bold. A table with too many rows or columns for a page
    continues in further environments, and one that is still wider than the line is scaled down.
    """
    tabulars = [tabular for block in _split_columns(table) for tabular in _render_tabulars(block)]
    lines = [r"% Requires \usepackage{booktabs,graphicx}"]
    for index, tabular in enumerate(tabulars):
        if index == 0:
            caption = rf"\caption{{{escape_latex(table.caption)}}}\label{{tab:{name}}}"
        else:
            caption = rf"Table~\ref{{tab:{name}}}, continued.\par"
            if index % _MAX_PENDING_FLOATS == 0:
                lines.append(r"\clearpage")
        lines += [
            r"\begin{table}[htbp]",
            r"\centering",
            caption,
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            tabular + "}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _split_columns(table: Table) -> Iterator[Table]:
    """Yield blocks of at most `_MAX_INTERVAL_COLUMNS` columns with intervals. Each repeats the leading text columns."""
    column_count = len(table.header)
    interval_indices = [index for index in range(column_count) if _has_intervals([row[index] for row in table.rows])]
    if len(interval_indices) <= _MAX_INTERVAL_COLUMNS:
        yield table
        return
    block_size = math.ceil(len(interval_indices) / math.ceil(len(interval_indices) / _MAX_INTERVAL_COLUMNS))
    label_count = [*table.list_numeric_columns()[: interval_indices[0]], True].index(True)
    for start, end in pairwise([label_count, *interval_indices[block_size::block_size], column_count]):
        header, *rows = ([*row[:label_count], *row[start:end]] for row in (table.header, *table.rows))
        yield replace(table, header=list(map(str, header)), rows=rows)


def _render_tabulars(table: Table) -> Iterator[str]:
    """Yield a `tabular` environment for each page of rows."""
    is_numeric = table.list_numeric_columns()
    columns = [[row[index] for row in table.rows] for index in range(len(table.header))]
    has_inline_intervals = _fits_inline_intervals(columns)
    specifiers, headings, cell_columns = [], [], []
    for title, column, is_numeric_column in zip(table.header, columns, is_numeric, strict=True):
        if not is_numeric_column:
            specifiers.append("l")
            headings.append(_format_heading(title, "l"))
            cell_columns.append([_format_text(cell) for cell in column])
        elif has_inline_intervals and _has_intervals(column):
            specifiers.append(r"r@{\hspace{0.4em}}l")
            headings.append(rf"\multicolumn{{2}}{{c}}{{{_format_heading(title, 'c')}}}")
            number_cells = _format_numbers(column)
            cell_columns += [[cell[:1] for cell in number_cells], [cell[1:] for cell in number_cells]]
        else:
            specifiers.append("r")
            headings.append(_format_heading(title, "r"))
            cell_columns.append(_format_numbers(column))

    rows = [_format_row(cells) for cells in zip(*cell_columns, strict=True)]
    if table.footer_row_count:
        rows[-table.footer_row_count].insert(0, r"\midrule")
    for body_lines in _split_rows(rows):
        lines = [
            rf"\begin{{tabular}}{{@{{}}{''.join(specifiers)}@{{}}}}",
            r"\toprule",
            " & ".join(headings) + r" \\",
            r"\midrule",
            *body_lines,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        yield "\n".join(lines)


def _has_intervals(column: Sequence[object]) -> bool:
    return any(isinstance(cell, Number) and cell.low is not None for cell in column)


def _fits_inline_intervals(columns: Sequence[Sequence[object]]) -> bool:
    """Return whether intervals go beside their values. Otherwise they go below, as published values do."""
    has_published = any(isinstance(cell, Number) and cell.published is not None for cells in columns for cell in cells)
    return not has_published and sum(map(_has_intervals, columns)) <= _MAX_INLINE_INTERVAL_COLUMNS


def _format_heading(title: str, alignment: str) -> str:
    parts = title.replace(" (", "\n(").replace("+", "+ ").splitlines()
    lines = [
        escape_latex(line.replace("+ ", "+"))
        for part in parts
        for line in textwrap.wrap(part, _MAX_HEADING_CHARACTERS, break_long_words=False)
    ]
    if len(lines) <= 1:
        return "".join(lines)
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _format_text(cell: object) -> _Cell:
    text = "" if cell is None else str(cell)
    lines = textwrap.wrap(text, _MAX_CELL_CHARACTERS, max_lines=_MAX_CELL_LINES, placeholder=" \N{HORIZONTAL ELLIPSIS}")
    return list(map(escape_latex, lines))


def _format_numbers(column: Sequence[object]) -> list[_Cell]:
    """Return each cell's value, padded to the column's decimal places, then its interval and its published value."""
    max_digits = max((cell.digits for cell in column if isinstance(cell, Number)), default=0)
    cells = []
    for cell in column:
        value, *details = cell.format_fields() if isinstance(cell, Number) else ["" if cell is None else str(cell)]
        digits = len(value.partition(".")[2])
        padding = "0" * (max_digits - digits)
        if isinstance(cell, Number) and cell.is_best:
            # Unlike the extended series of `\textbf`, series `b` has digits of the regular width.
            value = rf"{{\fontseries{{b}}\selectfont {value}}}"
        if value and padding:
            value += rf"\phantom{{{'' if digits else '.'}{padding}}}"
        lines = [value, *(rf"{{\scriptsize {detail}}}" for detail in details if detail)]
        cells.append([line.replace("-", "$-$") for line in lines])
    return cells


def _format_row(cells: Sequence[_Cell]) -> list[str]:
    """Return a line of the `tabular` for each line of the tallest of `cells`."""
    line_count = max(1, *map(len, cells))
    lines = [" & ".join("".join(cell[index : index + 1]) for cell in cells) for index in range(line_count)]
    last_line_end = r" \\[2pt]" if line_count > 1 else r" \\"
    return [*(line + r" \\[-2pt]" for line in lines[:-1]), lines[-1] + last_line_end]


def _split_rows(rows: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Yield the lines of whole rows, at most `_MAX_LINES_PER_FLOAT` at a time."""
    lines: list[str] = []
    for row_lines in rows:
        if len(lines) + len(row_lines) > _MAX_LINES_PER_FLOAT:
            yield lines
            lines = []
        lines += row_lines
    yield lines
