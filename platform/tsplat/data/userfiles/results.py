"""The results of reading an input: its rows, and a description of how its columns were used."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tsplat.data.items import Item
from tsplat.data.userfiles.column_spec import ROLES
from tsplat.data.userfiles.columns import ColumnLayout


@dataclass(frozen=True, slots=True)
class InputRow:
    """An item, with the properties of the row that it came from."""

    item: Item
    split: str | None
    """From the `split` column, if the input has one."""
    line: int
    """The row's first line in a text file, or else its row number. Both count from 1."""
    choices: Sequence[str]
    """In the input's order, with duplicates, and with an empty string for each gap among the choice columns."""

    @property
    def candidate_indices(self) -> list[int | None]:
        """For each of `choices`, its index in `item.candidates`, or None for a gap."""
        candidates = [candidate.strip() for candidate in self.item.candidates]
        return [candidates.index(choice) if choice else None for choice in self.choices]


@dataclass(frozen=True)
class FailedRow:
    """A row that is not a valid item, or that cannot be scored."""

    id: str | None
    """The row's own id, if it has a readable one."""
    line: int
    """As in `InputRow`."""
    error: str


@dataclass
class ColumnMapping:
    """How an input's columns were used."""

    columns_by_role: dict[str, list[str]] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    """The normalized names of the columns that are only stored as metadata."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each inference or conversion that the roles do not show."""

    def add_layouts(self, layouts: Iterable[ColumnLayout]) -> None:
        """Add the columns of `layouts` that are not yet listed."""
        for layout in layouts:
            columns_by_role = {"template": [column for _, column in layout.template if column]}
            columns_by_role |= {role: getattr(layout, role, ()) for role in ROLES}
            if layout.statement or layout.response or layout.steps:
                label_role = "first_error" if layout.steps else "label"
                columns_by_role |= {"answer": list(layout.response), label_role: list(layout.answer)}
            for role, columns in columns_by_role.items():
                if columns:
                    names = [*self.columns_by_role.get(role, ()), *(column.name for column in columns)]
                    self.columns_by_role[role] = list(dict.fromkeys(names))
            self.unused_columns = list(dict.fromkeys([*self.unused_columns, *layout.meta_indices]))

    def add_note(self, note: str) -> None:
        """Append `note` unless it is listed."""
        if note not in self.notes:
            self.notes.append(note)
