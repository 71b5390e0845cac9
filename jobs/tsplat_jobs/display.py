"""How a job's result is displayed: as text in a terminal, and as HTML tables in Jupyter."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tsplat.errors import TsplatError

_CONTROL_CHARACTERS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
_CSV_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+@-]")


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int | Sequence[bool] = 1
    """How many leading columns, or which, are aligned left. The others hold numbers."""
    title: str = ""

    def __str__(self) -> str:
        # tabulate is slow for a query's thousands of rows.
        header, *rows = cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        aligners = [str.ljust if is_text else str.rjust for is_text in self._list_text_columns()]
        lines = [self.title] if self.title else []
        for row in (header, ["-" * width for width in widths], *rows):
            padded_cells = (align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True))
            lines.append("  ".join(padded_cells).rstrip())
        return "\n".join(lines)

    def to_html(self) -> str:
        from tabulate import tabulate

        header, *rows = self._format_cells()
        alignments = ["left" if is_text else "right" for is_text in self._list_text_columns()]
        table = tabulate(rows, header, "html", disable_numparse=True, colalign=alignments if rows else None)
        return f"<p><b>{html.escape(self.title)}</b></p>{table}"

    def _format_cells(self) -> list[list[str]]:
        return [
            ["" if value is None else str(value).translate(_CONTROL_CHARACTERS) for value in row]
            for row in (self.header, *self.rows)
        ]

    def _list_text_columns(self) -> Sequence[bool]:
        if isinstance(self.text_columns, int):
            return [index < self.text_columns for index in range(len(self.header))]
        return self.text_columns


Section = TextTable | str


class JobResult(ABC):
    """The base of every job's result. `print` gives what the command prints, and Jupyter shows tables."""

    @abstractmethod
    def list_sections(self) -> Sequence[Section]:
        """Return the tables and paragraphs to display, in order. Empty paragraphs are skipped."""

    def __str__(self) -> str:
        return "\n\n".join(str(section) for section in self.list_sections() if section)

    def _repr_html_(self) -> str:
        return "".join(
            section.to_html() if isinstance(section, TextTable) else f"<pre>{html.escape(section)}</pre>"
            for section in self.list_sections()
            if section
        )


class JobError(TsplatError):
    """Part of a job failed. `result` holds the part that succeeded."""

    def __init__(self, message: str, result: JobResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type, tuple[str, JobResult]]:
        return type(self), (str(self), self.result)


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_size(byte_count: float) -> str:
    exponent = next((exponent for exponent in (4, 3, 2) if byte_count >= 1000**exponent), 1)
    return f"{byte_count / 1000**exponent:.1f} {' kMGT'[exponent]}B"


def escape_csv_formula(value: object) -> object:
    """Prefix text with `'` if a spreadsheet would run it as a formula."""
    return f"'{value}" if isinstance(value, str) and _CSV_FORMULA.match(value) else value
