"""Parses `--columns` and `--question-template`, and resolves their column names against a header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import NamedTuple, Self

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.cells import parse_container
from tsplat.data.userfiles.errors import format_excerpt
from tsplat.errors import ConfigurationError, require_known

TEXT_ROLES = ("question", "blank", "statement")
CHOICE_ROLES = ("choices", "targets", "correct", "incorrect")
ANSWER_ROLES = ("steps", "first_error", "final_answer", "references")
ROLES = ("context", *TEXT_ROLES, *CHOICE_ROLES, "answer", "label", *ANSWER_ROLES, "id", "group", "split")
_MULTI_COLUMN_ROLES = ("question", "context", "statement", "choices", "incorrect")
_OPTIONAL_ROLES = ("context", "id", "split")

ColumnsArgument = str | Mapping[str, str | Sequence[str]]
"""`"question=goal,choices=sol1+sol2"`, or `{"question": "goal", "choices": ["sol1", "sol2"]}`."""


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with an underscore for each run of spaces and dashes."""
    return "_".join(name.replace("\ufeff", "").lower().replace("-", " ").split())


class Column(NamedTuple):
    """A column of a header, or a value nested in one."""

    name: str
    """As the input spells it."""
    cell_index: int
    nested_keys: tuple[str, ...] = ()

    def get_cell(self, cells: Sequence[object]) -> object:
        """Return this column's value in a row. Raises `InvalidItemError` if the row lacks a nested key."""
        value = cells[self.cell_index]
        for key in self.nested_keys:
            value = self._get_nested_value(parse_container(value), key)
        return value

    def _get_nested_value(self, value: object, key: str) -> object:
        if isinstance(value, dict):
            for name in value:
                if normalize_column_name(name) == key:
                    return value[name]
        elif isinstance(value, list) and not key.isdecimal():
            return [self._get_nested_value(element, key) for element in value]
        elif isinstance(value, list) and int(key) < len(value):
            return value[int(key)]
        raise InvalidItemError(f"expected a value at `{self.name}`, got no {key!r} in {format_excerpt(value)}")


def find_column(name: str, header: Sequence[str], column_indices: Mapping[str, int]) -> Column | None:
    """Return the column `name`, in which dots separate nested keys unless a column's own name has them."""
    parts = normalize_column_name(name).split(".")
    for part_count in range(len(parts), 0, -1):
        if (index := column_indices.get(".".join(parts[:part_count]))) is not None:
            nested_keys = tuple(parts[part_count:])
            return Column(".".join([header[index].strip(), *nested_keys]), index, nested_keys)
    return None


@dataclass(frozen=True)
class ColumnSpec:
    """The roles that the user assigned. `find_layout` infers the others."""

    names_by_role: tuple[tuple[str, tuple[str, ...]], ...] = ()
    template: tuple[tuple[str, str | None], ...] = ()
    """Each literal text of the question template, with the name of the column that follows it."""
    reads_references: bool = False
    """Whether the rows are questions with reference answers, as `generate` reads them."""

    @property
    def roles(self) -> list[str]:
        return [role for role, _ in self.names_by_role]

    @classmethod
    def parse(cls, columns: ColumnsArgument | None, question_template: str | None, group_by: str | None) -> Self:
        """Parse the options of these names. Raises `TsplatError` if one is malformed or contradicts another."""
        names_by_role = _parse_columns(columns or {})
        if group_by is not None and names_by_role.setdefault("group", (group_by,)) != (group_by,):
            raise ConfigurationError("--group-by and --columns group= name different columns. Pass one of them.")
        sources = [f"{role}=" for role in TEXT_ROLES if role in names_by_role]
        sources += ["--question-template"] if question_template is not None else []
        choice_sources = [f"{role}=" for role in ("choices", "targets", "statement", "steps") if role in names_by_role]
        choice_sources += [f"{role}=" for role in ("correct", "incorrect") if role in names_by_role][:1]
        answer_sources = [
            f"{role}=" for role in ("label", "first_error", "targets", "correct") if role in names_by_role
        ]
        # Without choices, `answer` is the text that `label` judges.
        if "answer" in names_by_role and (choice_sources or "label" not in names_by_role):
            answer_sources.insert(0, "answer=")
        for alternatives in (sources, choice_sources, answer_sources):
            if len(alternatives) > 1:
                raise ConfigurationError(f"--columns: expected only one of {' and '.join(alternatives)}.")
        template = () if question_template is None else _parse_template(question_template)
        return cls(tuple(names_by_role.items()), template)


def _parse_columns(columns: ColumnsArgument) -> dict[str, tuple[str, ...]]:
    entries = list(columns.items()) if isinstance(columns, Mapping) else list(map(_parse_entry, columns.split(",")))
    names_by_role: dict[str, tuple[str, ...]] = {}
    for role, value in entries:
        require_known("role in --columns", role, ROLES)
        if role in names_by_role:
            raise ConfigurationError(f"--columns: {role}= occurs twice. Join several columns with +.")
        names = tuple(name.strip() for name in (value.split("+") if isinstance(value, str) else value) if name.strip())
        if (len(names) > 1 and role not in _MULTI_COLUMN_ROLES) or (not names and role not in _OPTIONAL_ROLES):
            raise ConfigurationError(f"--columns: expected one column for {role}=, got {value!r}.")
        names_by_role[role] = names
    return names_by_role


def _parse_entry(entry: str) -> tuple[str, str]:
    role, separator, names = entry.partition("=")
    if not separator:
        raise ConfigurationError(
            f"--columns: expected ROLE=COLUMN, as in question=goal,choices=sol1+sol2,answer=label, got {entry!r}."
        )
    return role.strip().lower(), names


def _parse_template(template: str) -> tuple[tuple[str, str | None], ...]:
    message = (
        "--question-template: expected text with at least one {column}, and {{ or }} for a literal brace, "
        f"got {template!r}."
    )
    try:
        parts = list(Formatter().parse(template.replace("\\n", "\n")))
    except ValueError:
        raise ConfigurationError(message) from None
    has_invalid_field = any(name == "" or format_spec or conversion for _, name, format_spec, conversion in parts)
    if has_invalid_field or not any(name for _, name, _, _ in parts):
        raise ConfigurationError(message)
    return tuple((literal_text, name) for literal_text, name, _, _ in parts)
