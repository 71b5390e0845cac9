"""Draws estimates and their intervals as a grid of panels that share their rows and their x axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import batched, groupby
from typing import Any

from tsplat_jobs.results.outputs import Number
from tsplat_jobs.results.plots import format_signed, wrap_label

_MAX_COLUMNS = 6
_MAX_UNGROUPED_PANELS = 4
_FONT_SIZE = 8
# Lengths are in inches.
_CHARACTER_WIDTH = 0.068
_LINE_HEIGHT = 0.135
_ROW_HEIGHT = 0.175
_VALUE_WIDTH = 0.34
_SIGNED_VALUE_WIDTH = 0.42
_PANEL_GAP = 0.12
_AXIS_HEIGHT = 0.28
_FOOTER_HEIGHT = 0.45
_PANEL_WIDTHS = {1: 4.2, 2: 2.6, 3: 1.85, 4: 1.5}
_MIN_PANEL_WIDTH = 1.3


class Marker(StrEnum):
    """The kind of a point. The value is its legend label."""

    BEST = "highest"
    TRAINED = "trained on the donor"
    UNTRAINED = "untrained"
    DISTINGUISHED = "interval excludes 0"
    WITHIN_NOISE = "interval includes 0"


_MARKER_STYLES: dict[Marker, dict[str, Any]] = {
    Marker.BEST: {"marker": "D", "color": "#D55E00", "markersize": 3.4},
    Marker.TRAINED: {"marker": "o", "color": "#0072B2", "markersize": 3.2},
    Marker.UNTRAINED: {"marker": "s", "color": "#666666", "markersize": 2.8},
    Marker.DISTINGUISHED: {"marker": "o", "color": "#0072B2", "markersize": 3.2},
    Marker.WITHIN_NOISE: {"marker": "o", "color": "#777777", "markerfacecolor": "white", "markersize": 3.6},
}
_INTERVAL_STYLE: dict[str, Any] = {"linewidth": 0.9, "marker": "|", "markersize": 4.5, "markeredgewidth": 0.7}
_REFERENCE_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": (0, (4, 2))}


@dataclass(frozen=True)
class Panel:
    """One axes of an interval plot."""

    group: str
    """The heading of adjacent panels, such as their model."""
    title: str
    points: Mapping[str, tuple[Number, Marker]]
    """By row label."""
    chance: float | None = None
    """The position of the chance line. None means that the points are differences, with a line at zero."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Text in place of a value, by row label."""


def make_difference_point(difference: Number) -> tuple[Number, Marker]:
    """Return `difference` with the marker that shows whether its interval excludes zero."""
    return difference, Marker.DISTINGUISHED if difference.excludes_zero else Marker.WITHIN_NOISE


def draw_intervals(panels: Sequence[Panel], row_labels: Sequence[str], x_label: str, figure: Any) -> None:
    """Draw `panels` on an empty matplotlib figure, with their rows in the order of `row_labels`.

    Rows, margins and text have fixed sizes, so the figure grows with the number of rows and panels.
    """
    panel_rows = _arrange_panels(panels)
    column_count = max(map(len, panel_rows))
    panel_width = _PANEL_WIDTHS.get(column_count, _MIN_PANEL_WIDTH)
    left_margin = 0.12 + _measure_width(figure, row_labels)
    value_width = _SIGNED_VALUE_WIDTH if panels[0].chance is None else _VALUE_WIDTH
    width = left_margin + column_count * panel_width
    title_length = int(panel_width / _CHARACTER_WIDTH)

    layouts, height = [], 0.05
    for panel_row in panel_rows:
        labels = [
            label for label in row_labels if any(label in panel.points or label in panel.notes for panel in panel_row)
        ]
        titles = [wrap_label(panel.title, title_length) for panel in panel_row]
        headings = _wrap_headings(panel_row, title_length, column_count)
        title_height = _count_lines(titles) * _LINE_HEIGHT + 0.1
        top = height + _count_lines(headings) * _LINE_HEIGHT + 0.08 + title_height
        axes_height = _ROW_HEIGHT * (len(labels) + 0.4)
        layouts.append((labels, titles, headings, top - title_height, top + axes_height, axes_height))
        height = top + axes_height + _AXIS_HEIGHT
    height += _FOOTER_HEIGHT

    figure.set_layout_engine(None)
    figure.set_size_inches(width, height)
    x_limits = _compute_limits(panels)
    for panel_row, layout in zip(panel_rows, layouts, strict=True):
        labels, titles, headings, heading_bottom, bottom, axes_height = layout
        for index, (panel, title, heading) in enumerate(zip(panel_row, titles, headings, strict=True)):
            left = (left_margin + index * panel_width) / width
            axes_width = panel_width - value_width - _PANEL_GAP
            axes = figure.add_axes((left, 1 - bottom / height, axes_width / width, axes_height / height), xlim=x_limits)
            axes.set_title(title, loc="left", size=_FONT_SIZE, pad=4)
            figure.text(left, 1 - heading_bottom / height, heading, size=_FONT_SIZE, weight="bold", va="bottom")
            _draw_panel(axes, panel, labels, 1 + value_width / axes_width)
            tick_labels = labels if index == 0 else []
            axes.set_yticks(range(len(tick_labels)), tick_labels)
            axes.locator_params(axis="x", nbins=max(3, round(2 * panel_width)), steps=[1, 2, 5, 10])
    center = (left_margin + width) / 2 / width
    figure.text(center, _FOOTER_HEIGHT / height, x_label, size=_FONT_SIZE, ha="center", va="top")
    _add_legend(figure, panels, center)


def _measure_width(figure: Any, labels: Sequence[str]) -> float:
    """Return the width of the widest of `labels`, in inches."""
    text = figure.text(0, 0, "\n".join(labels), size=_FONT_SIZE)
    width = text.get_window_extent().width / figure.dpi
    text.remove()
    return width


def _arrange_panels(panels: Sequence[Panel]) -> list[Sequence[Panel]]:
    """Return the rows of the grid: one for a few panels, and otherwise rows of equal length for each group."""
    if len(panels) <= _MAX_UNGROUPED_PANELS:
        return [panels]
    panel_rows: list[Sequence[Panel]] = []
    for _, group in groupby(panels, key=lambda panel: panel.group):
        group_panels = list(group)
        row_count = math.ceil(len(group_panels) / _MAX_COLUMNS)
        panel_rows += batched(group_panels, math.ceil(len(group_panels) / row_count), strict=False)
    return panel_rows


def _wrap_headings(panel_row: Sequence[Panel], title_length: int, column_count: int) -> list[str]:
    """Return each panel's heading: the group's name for its first panel, wrapped to the columns that it spans."""
    headings: list[str] = []
    for name, group in groupby(panel_row, key=lambda panel: panel.group):
        panel_count = len(list(group))
        span = column_count if panel_count == len(panel_row) else panel_count
        # Bold characters are about 15% wider.
        headings += [wrap_label(name, int(span * title_length / 1.15)), *[""] * (panel_count - 1)]
    return headings


def _count_lines(texts: Sequence[str]) -> int:
    return max(len(text.splitlines()) for text in texts)


def _compute_limits(panels: Sequence[Panel]) -> tuple[float, float]:
    positions = [panel.chance or 0.0 for panel in panels]
    for number, _ in (point for panel in panels for point in panel.points.values()):
        positions += [position for position in (number.low, number.value, number.high) if position is not None]
    margin = 0.06 * (max(positions) - min(positions)) or 1
    return min(positions) - margin, max(positions) + margin


def _draw_panel(axes: Any, panel: Panel, row_labels: Sequence[str], row_end: float) -> None:
    """Draw the points, and right of them their values. `row_end` is where a row ends, in axes coordinates."""
    axes.set_ylim(len(row_labels) - 0.3, -0.7)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.tick_params(axis="y", length=0, labelsize=_FONT_SIZE)
    axes.tick_params(axis="x", length=2.5, labelsize=_FONT_SIZE - 0.5)
    axes.grid(axis="x", color="#e2e2e2", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.axvline(panel.chance or 0, **_REFERENCE_STYLE)
    for index, label in enumerate(row_labels):
        if index % 2 == 0:
            axes.axhspan(index - 0.5, index + 0.5, xmax=row_end, color="#f2f2f2", linewidth=0, zorder=0, clip_on=False)
        text, text_style = panel.notes.get(label, ""), {"color": "#666666", "style": "italic"}
        if label in panel.points:
            number, marker = panel.points[label]
            style = _MARKER_STYLES[marker]
            axes.plot([number.low, number.high], [index, index], color=style["color"], **_INTERVAL_STYLE)
            axes.plot(number.value, index, linestyle="", **style)
            text = format_signed(number) if panel.chance is None else number.format_fields()[0]
            text_style = {
                "weight": "bold" if marker is Marker.BEST else "normal",
                "color": "#666666" if marker is Marker.WITHIN_NOISE else "black",
            }
        axes.annotate(
            text,
            (row_end, index),
            xycoords=axes.get_yaxis_transform(),
            xytext=(-1.5, 0),
            annotation_clip=False,
            textcoords="offset points",
            ha="right",
            va="center_baseline",
            size=_FONT_SIZE - 0.5,
            **text_style,
        )


def _add_legend(figure: Any, panels: Sequence[Panel], center: float) -> None:
    used_markers = {marker for panel in panels for _, marker in panel.points.values()}
    styles = {marker.value: _MARKER_STYLES[marker] for marker in Marker if marker in used_markers}
    if panels[0].chance is not None:
        styles["chance"] = _REFERENCE_STYLE
    handles = [figure.axes[0].plot([], [], **{"linewidth": 1.1} | style)[0] for style in styles.values()]
    figure.legend(
        handles,
        styles,
        loc="lower center",
        ncols=len(handles),
        frameon=False,
        fontsize=_FONT_SIZE,
        borderaxespad=0.1,
        bbox_to_anchor=(center, 0),
        columnspacing=1.2,
        handletextpad=0.5,
    )
