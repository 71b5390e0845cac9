"""Drawing functions for `Plot.draw`. Each takes an empty matplotlib figure as its last argument.

No information is encoded by color alone: markers, line styles or printed values repeat it.
"""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from tsplat_jobs.results.outputs import Number

_COLORS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX*"
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_COLUMNS = 3

Series = Mapping[str, tuple[Any, Any]]
"""The x and y values under each legend label."""


def wrap_label(label: str, width: int) -> str:
    """Break `label` into lines of at most `width` characters, preferably at spaces, hyphens and a mixture's `+`."""
    lines = [line for part in label.replace("+", "+ ").splitlines() for line in textwrap.wrap(part, width)]
    return "\n".join(lines).replace("+ ", "+")


def format_signed(number: Number) -> str:
    """Return the value with its sign."""
    return f"{number.value:+z.{number.digits}f}".replace("-", "\N{MINUS SIGN}")


def _add_panels(figure: Any, titles: Sequence[str], height: float = 2.6) -> list[Any]:
    column_count = min(len(titles), _MAX_COLUMNS)
    row_count = math.ceil(len(titles) / column_count)
    figure.set_size_inches(max(6, 3.5 * column_count), height * row_count + 0.4)
    return [
        figure.add_subplot(row_count, column_count, index, title=wrap_label(title, 45))
        for index, title in enumerate(titles, 1)
    ]


def _add_legend(figure: Any) -> None:
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    column_count = min(len(handles), _MAX_COLUMNS)
    figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(handles) / column_count) - 1))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=column_count, frameon=False)


def draw_lines(panels: Mapping[str, Series], x_label: str, y_label: str, figure: Any) -> None:
    """Draw a line chart for each panel title. A legend label has the same style in all panels."""
    labels = dict.fromkeys(label for series in panels.values() for label in series)
    styles = dict(zip(labels, zip(cycle(_COLORS), cycle(_MARKERS), cycle(_LINE_STYLES)), strict=False))
    for axes, series in zip(_add_panels(figure, list(panels)), panels.values(), strict=True):
        for label, (x, y) in series.items():
            color, marker, style = styles[label]
            axes.plot(x, y, style, color=color, marker=marker, markersize=4, markevery=1 + len(x) // 12, label=label)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.xaxis.get_major_locator().set_params(integer=True)
    _add_legend(figure)


def draw_reliability(panels: Mapping[str, Series], figure: Any) -> None:
    """Draw a reliability diagram for each panel title, with the diagonal of perfect calibration."""
    draw_lines(panels, "Predicted probability", "Fraction correct", figure)
    ticks = np.linspace(0, 1, 5)
    for axes in figure.axes:
        axes.plot([0, 1], [0, 1], color="grey", linewidth=0.6, zorder=0)
        axes.set(xticks=ticks, yticks=ticks)


def draw_scatter(series: Series, x_label: str, y_label: str, figure: Any) -> None:
    """Draw one scatter plot."""
    (axes,) = _add_panels(figure, [""], height=4)
    for (label, (x, y)), color, marker in zip(series.items(), cycle(_COLORS), cycle(_MARKERS)):
        axes.scatter(x, y, s=45, color=color, marker=marker, label=label)
    axes.set(xlabel=x_label, ylabel=y_label)
    _add_legend(figure)


def draw_bars(panels: Mapping[str, Mapping[str, int]], x_label: str, figure: Any) -> None:
    """Draw a horizontal bar for each count. `panels` holds the counts by panel title and bar label."""
    for axes, counts in zip(_add_panels(figure, list(panels)), panels.values(), strict=True):
        axes.bar_label(axes.barh(list(counts), list(counts.values()), color=_COLORS[0]), padding=2)
        axes.set(xlabel=x_label, xmargin=0.15, yinverted=True)


def draw_heatmap(
    differences: Mapping[tuple[int, int], Number],
    donors: Sequence[str],
    targets: Sequence[str],
    in_domain_cells: Collection[tuple[int, int]],
    figure: Any,
) -> None:
    """Draw signed `differences`, given by donor index and target index, with a frame around `in_domain_cells`.

    A cell is colored and bold if its interval excludes zero, and otherwise hatched.
    """
    # `studies` imports this module for its tables too, and matplotlib is slow to import.
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    donor_labels = [wrap_label(donor.replace(" (", "\n("), 32) for donor in donors]
    row_height = max(0.36, 0.14 * max(label.count("\n") + 1 for label in donor_labels))
    figure.set_size_inches(max(5.5, 2.2 + 0.5 * len(targets)), 1.5 + row_height * len(donors))
    axes = figure.add_subplot(xlabel="Target", ylabel="Donor", xlim=(0, len(targets)), ylim=(len(donors), 0))
    colormap = colormaps["RdBu"]
    max_magnitude = max(abs(number.value) for number in differences.values())
    noise_style: dict[str, Any] = {"facecolor": "white", "hatch": "////", "hatchcolor": "#c4c4c4", "linewidth": 0}
    frame_style: dict[str, Any] = {"fill": False, "edgecolor": "black", "linewidth": 1.3}
    for (row, column), number in differences.items():
        cell_style: dict[str, Any]
        text_style: dict[str, Any]
        if number.excludes_zero:
            # The offset from the colormap's white center keeps a small difference visibly filled.
            offset = math.copysign(0.12 + 0.16 * abs(number.value) / (max_magnitude or 1), number.value)
            cell_style, text_style = {"facecolor": colormap(0.5 + offset), "linewidth": 0}, {"weight": "bold"}
        else:
            cell_style = noise_style
            text_style = {"color": "#555555", "bbox": {"facecolor": "white", "linewidth": 0, "pad": 0.8}}
        corner = (column + 0.03, row + 0.04)
        axes.add_patch(Rectangle(corner, 0.94, 0.92, **cell_style))
        if (row, column) in in_domain_cells:
            axes.add_patch(Rectangle(corner, 0.94, 0.92, **frame_style, clip_on=False))
        axes.text(column + 0.5, row + 0.5, format_signed(number), ha="center", va="center", size=8, **text_style)
    target_labels = [wrap_label(target, 24) for target in targets]
    axes.set_xticks(np.arange(len(targets)) + 0.5, target_labels, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(donors)) + 0.5, donor_labels)
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    legend_styles: dict[str, dict[str, Any]] = {
        "ahead (+)": {"facecolor": colormap(0.75)},
        "behind (\N{MINUS SIGN})": {"facecolor": colormap(0.25)},
        "interval includes 0": noise_style,
        "in-domain": frame_style,
    }
    handles = [Rectangle((0, 0), 1, 1, label=label, **style) for label, style in legend_styles.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False, fontsize=8)


def draw_matrices(panels: Mapping[str, np.ndarray], row_labels: Sequence[str], x_label: str, figure: Any) -> None:
    """Draw a [row, column] array for each panel title, in grayscale from white for 0 to black for 1."""
    height = 1 + 0.25 * len(row_labels)
    for axes, matrix in zip(_add_panels(figure, list(panels), height), panels.values(), strict=True):
        axes.imshow(matrix, cmap="Greys", vmin=0, vmax=1, aspect="auto", interpolation="none")
        axes.set_yticks(range(len(row_labels)), row_labels)
        axes.set_xlabel(x_label)
    if len(panels) == 1:
        figure.set_figwidth(10)
