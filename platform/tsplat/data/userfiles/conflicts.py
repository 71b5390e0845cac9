"""Finds identical items with different labels, which indicate that a column was left out of the question."""

from collections import Counter
from collections.abc import Sequence

from tsplat.data.userfiles.errors import format_excerpt
from tsplat.data.userfiles.results import InputRow
from tsplat.errors import TsplatError


def check_label_conflicts(rows: Sequence[InputRow], source_name: str, unit: str) -> None:
    """Raise `TsplatError` if two rows have the same text and choices, in any order, but different correct answers."""
    context_counts = Counter(row.item.context for row in rows)
    first_rows: dict[tuple[str, frozenset[str]], InputRow] = {}
    conflicts = []
    for row in rows:
        if context_counts[row.item.context] > 1:
            first_row = first_rows.setdefault((row.item.context, frozenset(row.item.candidates)), row)
            if _get_correct_answer(first_row) != _get_correct_answer(row):
                conflicts.append((first_row, row))
    if not conflicts:
        return
    difference_counts = Counter(
        name
        for first_row, row in conflicts
        for name in {**first_row.item.meta, **row.item.meta}
        if first_row.item.meta.get(name) != row.item.meta.get(name)
    )
    if difference_counts:
        advice = (
            f"These unused columns differ: {', '.join(f'`{name}`' for name, _ in difference_counts.most_common())}. "
            "Add the one that the question needs with --columns context=COLUMN or --question-template"
        )
    else:
        advice = "No unused column differs. Correct the labels"
    first_row, row = conflicts[0]
    raise TsplatError(
        f"{source_name} has identical questions with conflicting labels ({len(conflicts):,} in total), such as "
        f"{format_excerpt(row.item.context or row.item.candidates[0])} on {unit}s {first_row.line} and {row.line}. "
        f"{advice}, or pass --keep-conflicts to store the rows as they are."
    )


def _get_correct_answer(row: InputRow) -> tuple[str | None, tuple[int, ...]]:
    return row.item.candidates[row.item.label] if row.item.label >= 0 else None, row.item.first_errors
