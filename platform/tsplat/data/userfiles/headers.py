"""Recognizes the header of a table of items, and names the columns of a table that has none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from tsplat.data.userfiles.column_spec import ColumnSpec, normalize_column_name
from tsplat.data.userfiles.columns import count_known_roles, count_native_roles, find_layout
from tsplat.data.userfiles.errors import InvalidColumnsError
from tsplat.data.userfiles.records import COMPLETE_HEADER_RANK

_IDENTIFIER = re.compile(r"[\w./-]*", re.ASCII)


@dataclass
class ItemHeaderMatcher:
    """A `HeaderMatcher` for questions and statements. The fields are arguments of `find_layout`."""

    spec: ColumnSpec
    labelled: bool
    expected_header: str = (
        "a header such as `question,A,B,C,D,answer`, `statement,label`, `question,answer,label` or "
        "`question,steps,first_error`. Name other columns with --columns, as in "
        "question=goal,choices=sol1+sol2,answer=label, or without a header, by number: question=1,choices=2+3,answer=4"
    )

    def __post_init__(self) -> None:
        if self.spec.reads_references:
            self.expected_header = "the header `question,references`. Name other columns with --columns"

    def _list_specified_names(self) -> list[str]:
        names = [name for role, names in self.spec.names_by_role if role != "group" for name in names]
        return [normalize_column_name(name) for name in (*names, *(name for _, name in self.spec.template if name))]

    def _has_column_numbers(self) -> bool:
        specified_names = self._list_specified_names()
        return bool(specified_names) and all(name.isdecimal() for name in specified_names)

    def rank_header(self, names: Sequence[str]) -> int:
        """Rank a complete header by its number of native names, and an incomplete one by its number of known names."""
        if self._has_column_numbers():
            return 0
        normalized_names = list(map(normalize_column_name, names))
        try:
            find_layout(tuple(names), self.spec, self.labelled)
        except InvalidColumnsError:
            specified_count = len(set(self._list_specified_names()).intersection(normalized_names))
            role_count = max(count_known_roles(normalized_names), count_native_roles(normalized_names))
            return min(role_count + 2 * specified_count, COMPLETE_HEADER_RANK - 1)
        return COMPLETE_HEADER_RANK + count_native_roles(normalized_names)

    def infer_header(self, rows: Sequence[Sequence[str]]) -> tuple[str, ...] | None:
        """Number the columns if `--columns` does. Otherwise accept MMLU's rows: a question, choices and a letter."""
        if self._has_column_numbers():
            return tuple(str(number) for number in range(1, len(rows[0]) + 1))
        column_count = max(index for index, cell in enumerate(rows[0], 1) if cell.strip())
        if self._list_specified_names() or not 4 <= column_count <= len(ascii_uppercase) + 2:
            return None
        letters = tuple(ascii_uppercase[: column_count - 2])

        def has_letter_answer(row: Sequence[str]) -> bool:
            return len(row) >= column_count and row[column_count - 1].strip().upper() in letters

        def holds_for_most_rows(predicate: Callable[[Sequence[str]], object]) -> bool:
            return sum(bool(predicate(row)) for row in rows) > len(rows) / 2

        # An id, a topic or a context in the first column would be misread as the question.
        has_leading_column = holds_for_most_rows(lambda row: _IDENTIFIER.fullmatch(row[0].strip())) or (
            holds_for_most_rows(lambda row: len(row) > 1 and row[1].rstrip().endswith("?"))
        )
        if has_leading_column or not has_letter_answer(rows[0]) or not holds_for_most_rows(has_letter_answer):
            return None
        return ("question", *letters, "answer")
