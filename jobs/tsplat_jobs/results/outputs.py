"""Tables and plots as data, independent of the format that they are rendered in."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from tsplat_readers.analysis.bootstrap import Estimate

_ZERO_TOLERANCE = 1e-4
"""In percentage points. Bootstrap replicates have float32 precision, so a bound of zero has a rounding error."""
_FORMATTED_INTEGER = re.compile(r"[0-9]{1,3}(,[0-9]{3})*")


@dataclass(frozen=True)
class Number:
    """A table cell: a value, optionally with its interval and the value that the paper reports."""

    value: float
    low: float | None = None
    high: float | None = None
    published: float | None = None
    digits: int = 1
    """The number of decimal places to show."""
    is_best: bool = field(default=False, compare=False)
    """Whether it is the best of the numbers that it is compared with. It is then shown in bold."""

    @classmethod
    def from_estimate(cls, estimate: Estimate, published: float | None = None) -> Number:
        """Convert an estimated fraction to percent. `published` is already in percent."""
        return cls.from_fractions(estimate.value, *estimate.interval, published)

    @classmethod
    def from_fractions(cls, value: float, low: float, high: float, published: float | None = None) -> Number:
        """Convert a fraction and its interval to percent. `published` is already in percent."""
        return cls(100 * value, 100 * low, 100 * high, published)

    @property
    def excludes_zero(self) -> bool:
        """Whether the number has an interval, and zero is outside it."""
        if self.low is None or self.high is None:
            return False
        return self.low > _ZERO_TOLERANCE or self.high < -_ZERO_TOLERANCE

    def format_fields(self) -> tuple[str, str, str]:
        """Return the value, the interval and the published value as text. The last two may be empty."""
        format_spec = f"z.{self.digits}f"
        return (
            f"{self.value:{format_spec}}",
            "" if self.low is None else f"[{self.low:{format_spec}}, {self.high:{format_spec}}]",
            "" if self.published is None else f"published {self.published:{format_spec}}",
        )

    def __str__(self) -> str:
        return " ".join(filter(None, self.format_fields()))


def mark_best(numbers: Sequence[Number | None], select_best: Callable[..., float] = max) -> list[Number | None]:
    """Return `numbers` with `is_best` set on each that equals the best at the displayed precision.

    `select_best` is `max` or `min`. A single number is not marked.
    """
    values = [round(number.value, number.digits) for number in numbers if number]
    best_value = select_best(values) if len(values) > 1 else None
    return [number and replace(number, is_best=round(number.value, number.digits) == best_value) for number in numbers]


@dataclass(frozen=True)
class Table:
    """A captioned table. A cell is a `Number`, None for no value, or any object that `str` formats."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    collapsed: bool = False
    """Whether the report shows only the caption until it is clicked."""
    footer_row_count: int = 0
    """How many of the last rows hold reference values, such as chance. A rule separates them from the others."""
    row_shades: Sequence[float] = ()
    """For each row, the darkness of its gray background on the page, from 0 to 1. Empty for none."""

    def list_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether it holds only numbers and empty cells."""
        return [
            all(row[index] is None or _is_numeric(row[index]) for row in self.rows) for index in range(len(self.header))
        ]

    def drop_empty_columns(self) -> Table:
        """Return a copy without the columns in which every cell is None."""
        indices = [index for index in range(len(self.header)) if any(row[index] is not None for row in self.rows)]
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, header=[self.header[index] for index in indices], rows=rows)


def _is_numeric(cell: object) -> bool:
    if isinstance(cell, str):
        return bool(_FORMATTED_INTEGER.fullmatch(cell))
    return isinstance(cell, Number | Real) and not isinstance(cell, bool)


@dataclass(frozen=True)
class Plot:
    """A captioned figure, which is drawn only when it is rendered."""

    caption: str
    draw: Callable[[Any], None]
    """Draws on an empty `matplotlib.figure.Figure`."""


Output = Table | Plot
