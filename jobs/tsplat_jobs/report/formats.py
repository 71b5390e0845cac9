"""Serializes a table as CSV, and a plot as SVG and PDF."""

import csv
import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tsplat_jobs.display import escape_csv_formula
from tsplat_jobs.results.outputs import Number, Plot, Table

_PLOT_STYLE: Any = {
    # Labels contain user-defined names, in which a dollar sign must not start math mode.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "svg.hashsalt": "tsplat",
    # Publishers reject the default, Type 3 fonts.
    "pdf.fonttype": 42,
}


def render_csv(table: Table) -> str:
    """Return `table` as CSV. Interval bounds and published values get separate columns, and formulas are escaped."""
    columns: list[list[object]] = []
    for name, *cells in zip(table.header, *table.rows, strict=True):
        columns.append([name, *(cell.value if isinstance(cell, Number) else cell for cell in cells)])
        for field in ("low", "high", "published"):
            values = [getattr(cell, field) if isinstance(cell, Number) else None for cell in cells]
            if any(value is not None for value in values):
                columns.append([f"{name} {field}", *values])
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        map(escape_csv_formula, row) for row in zip(*columns, strict=True)
    )
    return buffer.getvalue()


def render_plot(plot: Plot) -> dict[str, bytes]:
    """Draw `plot`, and return it as SVG and as PDF, by file extension. Equal plots give equal bytes."""
    contents = {}
    with matplotlib.rc_context(_PLOT_STYLE):
        figure = Figure(layout="constrained")
        plot.draw(figure)
        for extension, date_key in (("svg", "Date"), ("pdf", "CreationDate")):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=extension, metadata={date_key: None})
            contents[extension] = buffer.getvalue()
            # The second format reuses the layout of the first.
            figure.set_layout_engine(None)
    return contents
