"""Collects all validation errors of an input, and raises them as one message."""

import re
from dataclasses import dataclass, field

from tsplat.data.items import InvalidItemError
from tsplat.errors import TsplatError

MAX_RANGES = 1_000
_ROW_SPECIFIC_TEXT = re.compile(r"\d[\d,]*|(?:: |, got ).*", re.DOTALL)


class InvalidColumnsError(InvalidItemError):
    """The column names are invalid: for one row in JSON, and for every row in a table."""


class MissingLabelsError(TsplatError):
    """No row has an answer, as in a test split whose labels are not published."""


def format_excerpt(value: object, max_length: int = 80) -> str:
    """Return `repr(value)`, truncated to `max_length` characters and an ellipsis if it is longer."""
    text = repr(value)
    return text if len(text) <= max_length else f"{text[:max_length]}..."


@dataclass
class _ErrorGroup:
    """The rows that have the same kind of error."""

    first_message: str
    has_other_messages: bool = False
    row_count: int = 0
    ranges: list[list[int]] = field(default_factory=list)
    """Inclusive [first, last] line numbers."""

    def format_summary(self, unit: str) -> str:
        listed_ranges = self.ranges[:MAX_RANGES]
        line_numbers = ", ".join(
            str(first_line) if first_line == last_line else f"{first_line}-{last_line}"
            for first_line, last_line in listed_ranges
        )
        unlisted_count = self.row_count - sum(last_line - first_line + 1 for first_line, last_line in listed_ranges)
        if unlisted_count:
            line_numbers += f" and {unlisted_count:,} more"
        unit_label = unit if self.row_count == 1 else f"{unit}s"
        origin = f" (on {unit} {listed_ranges[0][0]})" if self.has_other_messages else ""
        return f"  {unit_label} {line_numbers}: {self.first_message}{origin}"


@dataclass
class ErrorCollector:
    """Groups row errors by kind, so that a large input gives a short message."""

    source_name: str
    unit: str
    """What the line numbers count: "line" or "row"."""
    source_errors: list[str] = field(default_factory=list)
    """Errors that belong to no single row."""
    row_errors: dict[int, str] | None = None
    """If not None, it receives each row's error by line number, and `raise_if_errors` ignores those errors."""
    _groups: dict[str, _ErrorGroup] = field(default_factory=dict)

    def add(self, line_number: int, message: str) -> None:
        """Record a row's error. For each kind of error, `line_number` must ascend from call to call.

        Messages are of one kind if they differ only in numbers, or after the first ": " or ", got ".
        """
        if self.row_errors is not None:
            self.row_errors[line_number] = message
            return
        group = self._groups.setdefault(_ROW_SPECIFIC_TEXT.sub("", message), _ErrorGroup(message))
        group.has_other_messages |= message != group.first_message
        group.row_count += 1
        if group.ranges and group.ranges[-1][1] == line_number - 1:
            group.ranges[-1][1] = line_number
        else:
            group.ranges.append([line_number, line_number])

    def raise_if_errors(self) -> None:
        """Raise one `TsplatError` that lists the recorded errors, if there are any."""
        groups = sorted(self._groups.values(), key=lambda group: group.ranges[0])
        lines = [f"{self.source_name}: {message}" for message in self.source_errors]
        if row_count := sum(group.row_count for group in groups):
            noun = "row" if row_count == 1 else "rows"
            lines.append(f"{self.source_name} has {row_count:,} bad {noun}, so none of it was used:")
            lines += (group.format_summary(self.unit) for group in groups)
        if lines:
            raise TsplatError("\n".join(lines))
