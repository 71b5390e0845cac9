"""Maps column names to their roles: question, choices, answer, metadata and so on."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from tsplat.data.userfiles.choice_series import (
    NATIVE_SERIES,
    PUBLISHED_SERIES,
    ChoiceSeries,
    check_choice_series,
    find_choice_series,
)
from tsplat.data.userfiles.column_spec import (
    CHOICE_ROLES,
    TEXT_ROLES,
    Column,
    ColumnSpec,
    find_column,
    normalize_column_name,
)
from tsplat.data.userfiles.errors import InvalidColumnsError, format_excerpt

LABELS_COLUMN = "--labels"
"""The column that holds each row's line of a separate file of labels."""
_QUESTION_NAMES = (
    *("question.stem", "question_stem", "question_text", "stem", "prompt", "input", "instruction", "query"),
    *("problem", "goal", "ctx", "startphrase", "sentence"),
)
_NATIVE_CONTEXT_NAMES = ("context", "passage")
_CONTEXT_NAMES = (*_NATIVE_CONTEXT_NAMES, "premise", "article", "paragraph", "story")
_CHOICE_LIST_NAMES = ("options", "endings", "candidates", "alternatives", "question.choices", "choices.text")
_TARGET_NAMES = ("mc1_targets", "target_scores")
_CORRECT_NAMES = (
    *("best_answer", "correct_answer", "right_answer", "correct"),
    *("chosen", "chosen_messages", "chosen_response"),
)
_INCORRECT_NAME = re.compile(
    r"(incorrect|wrong|distractors?|hallucinated|rejected)(_?(answers?|response|messages))?_?\d*", re.ASCII
)
_ANSWER_NAMES = (
    *("answer", "answerkey", "answer_key", "answer_idx", "answer_index", "label", "gold"),
    *("correct", "correct_answer", "correct_option", "correct_choice"),
)
_RESPONSE_NAMES = (
    *("answer", "response", "completion", "solution", "output", "generation", "prediction"),
    *("model_answer", "model_output", "model_response", "generated_answer"),
)
_LABEL_NAMES = ("label", "is_correct", "correct")
_FIRST_ERROR_NAMES = ("first_error", "mistake_index")
_REFERENCE_NAMES = ("reference", "answer", "answers", "aliases", "gold", "ground_truth", "target")

Columns = tuple[Column, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnLayout:
    """A header's columns, by role. A role that the header lacks has no columns."""

    context: Columns = ()
    question: Columns = ()
    blank: Columns = ()
    """A sentence in which each choice replaces a run of underscores."""
    statement: Columns = ()
    template: tuple[tuple[str, Column | None], ...] = ()
    choices: Columns = ()
    """One column with a list or a dictionary, or else one column for each choice."""
    targets: Columns = ()
    """A dictionary from each choice to 1 (correct) or 0."""
    correct: Columns = ()
    incorrect: Columns = ()
    response: Columns = ()
    """The text of one answer, in a row without choices. Users call this role `answer`."""
    steps: Columns = ()
    final_answer: Columns = ()
    references: Columns = ()
    answer: Columns = ()
    """The first non-empty cell is the correct choice, the label of a statement or response, or the first error.

    The other cells must not contradict it.
    """
    id: Columns = ()
    group: Columns = ()
    split: Columns = ()
    meta_indices: dict[str, int] = field(default_factory=dict)
    """The columns that no role other than `group` uses, by normalized name."""
    is_completion: bool = False
    """Whether the column names say that the choices continue the question."""


def count_native_roles(names: Iterable[str]) -> int:
    """Return how many of question, choices and answer have tsplat's own names among the normalized `names`."""
    column_indices = {name: index for index, name in enumerate(names)}
    if "statement" in column_indices and "question" not in column_indices:
        return 3 if "label" in column_indices else 2
    has_choices = "choices" in column_indices or bool(find_choice_series(column_indices, NATIVE_SERIES))
    return sum(("question" in column_indices, has_choices, "answer" in column_indices))


def count_known_roles(names: Iterable[str]) -> int:
    """Return how many of question, choices and answer have any known name among the normalized `names`."""
    column_indices = {name: index for index, name in enumerate(names)}
    has_series = any(find_choice_series(column_indices, pattern) for pattern in (NATIVE_SERIES, PUBLISHED_SERIES))
    return (
        any(name in column_indices for name in ("question", "statement", *_QUESTION_NAMES))
        + (has_series or any(name in column_indices for name in ("choices", *_CHOICE_LIST_NAMES, *_TARGET_NAMES)))
        + any(name in column_indices for name in (*_ANSWER_NAMES, *_CORRECT_NAMES))
    )


@lru_cache(maxsize=1024)
def find_layout(header: tuple[str, ...], spec: ColumnSpec, labelled: bool) -> ColumnLayout:
    """Assign a role to each named column. Columns without a name are ignored.

    Args:
        header: The column names, as written.
        spec: The roles that the user assigned.
        labelled: Whether the correct answer, or a statement's label, is required.

    Raises:
        InvalidColumnsError: A column is missing or duplicated, or a role is ambiguous.
    """
    return _LayoutBuilder(header, spec, labelled).build_layout()


class _LayoutBuilder:
    """Assigns the roles of a `ColumnSpec`, and then infers each remaining role from the unassigned columns."""

    def __init__(self, header: tuple[str, ...], spec: ColumnSpec, labelled: bool) -> None:
        names = [normalize_column_name(name) for name in header]
        if duplicate_names := [name for name, name_count in Counter(names).items() if name and name_count > 1]:
            raise InvalidColumnsError(f"two columns have the same name: {format_excerpt(duplicate_names[0])}")
        self._header = header
        self._spec = spec
        self._labelled = labelled
        self._column_indices = {name: index for index, name in enumerate(names) if name}
        self._unassigned_indices = dict(self._column_indices)
        self._columns_by_role: dict[str, Columns] = {}
        self._series: ChoiceSeries = []

    def build_layout(self) -> ColumnLayout:
        template = tuple(
            (literal_text, self._claim_column(name, "--question-template") if name else None)
            for literal_text, name in self._spec.template
        )
        self._assign_specified_roles()
        has_specified_content = bool(template) or self._has_role(*TEXT_ROLES, *CHOICE_ROLES, "answer", "label")
        is_native = not has_specified_content and self._has_native_names()
        if not template and not self._has_role(*TEXT_ROLES, *CHOICE_ROLES) and "question" not in self._column_indices:
            self._infer_role("statement", ["statement"])
        if self._spec.reads_references:
            self._infer_references()
        elif self._has_role("steps", "first_error"):
            self._infer_steps()
        elif self._has_role("answer") and self._has_role("label"):
            self._infer_response()
        elif not self._has_role("statement"):
            self._infer_choices()
        if not template:
            self._infer_text(is_native)
        for role in ("label", "first_error"):
            if self._has_role(role):
                self._columns_by_role["answer"] = self._columns_by_role.pop(role)
        if not self._has_role("targets", "correct", "answer", "response", "steps", "references"):
            self._infer_answer(is_native)
        self._infer_role("id", ["id"])
        self._infer_role("split", ["split"])
        if self._series:
            check_choice_series(self._header, self._series, self._unassigned_indices)
        choice_names = [normalize_column_name(column.name) for column in self._columns_by_role.get("choices", ())]
        return ColumnLayout(
            **self._columns_by_role,
            template=template,
            meta_indices=self._unassigned_indices,
            is_completion=not template and any(name.startswith("ending") for name in choice_names),
        )

    def _has_role(self, *roles: str) -> bool:
        return any(role in self._columns_by_role for role in roles)

    def _has_native_names(self) -> bool:
        role_count = count_native_roles(self._column_indices)
        has_answer = any(name in self._column_indices for name in _ANSWER_NAMES)
        return role_count == 3 or (role_count == 2 and not has_answer)

    def _make_error(self, cause: str, advice: str) -> InvalidColumnsError:
        names = [self._header[index] for index in self._column_indices.values() if self._header[index] != LABELS_COLUMN]
        return InvalidColumnsError(f"{cause}: the columns are {format_excerpt(names, 600)}. {advice}")

    def _claim_column(self, name: str, option: str = "--columns") -> Column:
        column = find_column(name, self._header, self._column_indices)
        if column is None:
            raise self._make_error(f"there is no column {name!r}", f"Correct {option}")
        if not column.nested_keys:
            self._unassigned_indices.pop(normalize_column_name(self._header[column.cell_index]), None)
        return column

    def _assign_role(self, role: str, names: Iterable[str]) -> None:
        self._columns_by_role[role] = tuple(map(self._claim_column, names))

    def _assign_specified_roles(self) -> None:
        for role, names in self._spec.names_by_role:
            if role == "group" or (role in ("answer", "label", "first_error") and not self._labelled):
                # Rows need not have these columns, and a group's column is also metadata.
                column = find_column(names[0], self._header, self._column_indices)
                self._columns_by_role[role] = (column,) if column else ()
            elif role == "question" and list(map(normalize_column_name, names)) == ["sentence"]:
                self._assign_role("blank", names)
            else:
                self._assign_role(role, names)

    def _filter_unassigned(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._unassigned_indices]

    def _infer_role(self, role: str, known_names: Iterable[str]) -> None:
        """Assign `role`, unless it has been assigned, to the only unassigned column among `known_names`."""
        if self._has_role(role) or not (names := self._filter_unassigned(known_names)):
            return
        if len(names) > 1:
            advice = f"Pass --columns {role}={names[0]}"
            if role in ("question", "context"):
                advice += f", or {role}={'+'.join(names)} to join them"
            raise self._make_error(f"{' and '.join(f'`{name}`' for name in names)} could each be the {role}", advice)
        self._assign_role("blank" if names == ["sentence"] else role, names)

    def _infer_text(self, is_native: bool) -> None:
        if not self._has_role(*TEXT_ROLES):
            self._infer_role("question", self._filter_unassigned(["question"]) or _QUESTION_NAMES)
        self._infer_role("context", _NATIVE_CONTEXT_NAMES if is_native else _CONTEXT_NAMES)
        # A conversation in a `chosen` column contains its question.
        if not self._has_role(*TEXT_ROLES, "context", "correct"):
            raise self._make_error(
                "there is no `question` column", "Pass --columns question=COLUMN, or --question-template"
            )

    def _infer_choices(self) -> None:
        if self._has_role("choices", "targets"):
            return
        if not self._has_role("correct", "incorrect"):
            for list_names, pattern in ((("choices",), NATIVE_SERIES), (_CHOICE_LIST_NAMES, PUBLISHED_SERIES)):
                if self._assign_choice_columns(self._filter_unassigned(list_names), pattern):
                    return
            self._infer_role("targets", _TARGET_NAMES)
            if self._has_role("targets"):
                return
        incorrect_names = list(filter(_INCORRECT_NAME.fullmatch, self._unassigned_indices))
        incorrect_names = incorrect_names or self._filter_unassigned(["best_incorrect_answer"])
        if incorrect_names and not self._has_role("incorrect"):
            self._assign_role("incorrect", incorrect_names)
        if self._has_role("incorrect") and not self._has_role("answer"):
            self._infer_role("correct", self._filter_unassigned(_CORRECT_NAMES) or ["answer"])
        if not (self._has_role("correct") and self._has_role("incorrect")):
            if not self._has_role("correct", "incorrect") and self._infer_single_answer():
                return
            if count_known_roles(self._column_indices) == 0 and not self._columns_by_role and not self._spec.template:
                raise self._make_error(
                    "there is no `question` column",
                    "Pass --columns question=COLUMN,choices=COLUMN+COLUMN,answer=COLUMN",
                )
            hint = ". For one answer in each row, pass answer=COLUMN" + (",label=COLUMN" if self._labelled else "")
            raise self._make_error(
                "there are no choices",
                "Pass --columns choices=LIST_COLUMN, choices=COLUMN+COLUMN or correct=COLUMN,incorrect=COLUMN" + hint,
            )

    def _infer_single_answer(self) -> bool:
        """Assign the roles of a row with one answer and no choices. Return False if the header lacks them."""
        if "steps" in self._unassigned_indices and not self._has_role("answer"):
            self._infer_steps()
            return True
        has_text = self._columns_by_role.get("answer") or self._filter_unassigned(_RESPONSE_NAMES)
        has_label = not self._labelled or self._has_role("label") or self._filter_unassigned(_LABEL_NAMES)
        if has_text and has_label:
            self._infer_response()
        return self._has_role("response")

    def _infer_response(self) -> None:
        self._infer_role("answer", _RESPONSE_NAMES)
        if not self._columns_by_role["answer"]:
            raise self._make_error("there is no `answer` column", "Correct --columns")
        self._columns_by_role["response"] = self._columns_by_role.pop("answer")
        if self._labelled:
            self._infer_role("label", _LABEL_NAMES)
        self._infer_role("final_answer", ["final_answer"])

    def _infer_steps(self) -> None:
        self._infer_role("steps", ["steps"])
        self._infer_role("final_answer", ["final_answer"])
        if self._labelled:
            self._infer_role("first_error", self._filter_unassigned(_FIRST_ERROR_NAMES) or ["label"])
        for role in ("steps", "first_error") if self._labelled else ("steps",):
            if not self._has_role(role):
                raise self._make_error(f"there is no `{role}` column", f"Pass --columns {role}=COLUMN")

    def _infer_references(self) -> None:
        if self._has_role("answer"):
            self._columns_by_role["references"] = self._columns_by_role.pop("answer")
        self._infer_role("references", self._filter_unassigned(["references"]) or _REFERENCE_NAMES)
        if not self._has_role("references"):
            raise self._make_error("there is no `references` column", "Pass --columns references=COLUMN")

    def _assign_choice_columns(self, list_names: list[str], pattern: re.Pattern[str]) -> bool:
        """Assign the only list column or series to `choices`. Return False if there is none."""
        all_series = find_choice_series(self._unassigned_indices, pattern)
        definitions = [[name] for name in list_names]
        definitions += ([self._header[index] for _, index in series] for series in all_series)
        if len(definitions) > 1:
            flags = " or ".join(f"choices={'+'.join(names)}" for names in definitions)
            raise self._make_error("the choices are defined more than once", f"Pass --columns {flags}")
        if definitions:
            self._assign_role("choices", definitions[0])
            self._series = all_series[0] if all_series else []
        return bool(definitions)

    def _infer_answer(self, is_native: bool) -> None:
        role = "label" if self._has_role("statement") else "answer"
        self._assign_role("answer", self._filter_unassigned([role] if is_native or role == "label" else _ANSWER_NAMES))
        if self._labelled and not self._columns_by_role["answer"]:
            raise self._make_error(f"there is no `{role}` column", f"Pass --columns {role}=COLUMN, or --labels FILE")
