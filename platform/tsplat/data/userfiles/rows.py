"""Extracts a record's question, choices and answer according to its `ColumnLayout`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tsplat.data.items import InvalidItemError, has_newline_at_boundary
from tsplat.data.userfiles.answers import AnswerRow
from tsplat.data.userfiles.cells import get_raw_text, get_stripped_text, is_empty, to_json_value
from tsplat.data.userfiles.choice_cells import (
    parse_answer_list,
    parse_choices,
    parse_references,
    parse_steps,
    parse_targets,
)
from tsplat.data.userfiles.column_spec import Column, normalize_column_name
from tsplat.data.userfiles.columns import ColumnLayout, Columns
from tsplat.data.userfiles.conversations import format_messages, parse_messages, split_responses
from tsplat.data.userfiles.errors import format_excerpt

_BLANK = re.compile("_+")
_ANSWER_LIST_NAME = re.compile(r".*(answers|distractors)")


@dataclass(slots=True)
class ParsedRow:
    """A row without its label, which depends on the encoding of the whole `answer` column."""

    layout: ColumnLayout
    answer_row: AnswerRow
    context: str
    choices: Sequence[str]
    """The candidates' texts, without the gaps among the choice columns."""
    is_completion: bool
    split: str
    source_id: str | None
    group_id: str | None
    meta: dict[str, object]
    correct_indices: Sequence[int] | None
    """Set if the layout marks the correct choice, and so has no `answer` column."""
    other_answers: Sequence[tuple[str, str]]
    """The name and text of each further non-empty answer column."""
    text_after_blank: str | None
    """Set if the question has a blank. `context` is then the text before it, with its trailing whitespace."""
    final_answer: str | None


def flatten_question(header: tuple[str, ...], cells: Sequence[object]) -> tuple[tuple[str, ...], Sequence[object]]:
    """Replace a `question` cell that is a dictionary with a column such as `question.stem` for each of its keys."""
    if "question" not in header or not isinstance(question := cells[index := header.index("question")], dict):
        return header, cells
    names = (f"question.{key}" for key in question)
    return (*header[:index], *names, *header[index + 1 :]), (*cells[:index], *question.values(), *cells[index + 1 :])


def get_role_text(columns: Columns, cells: Sequence[object]) -> str:
    """Return the stripped text of a role with at most one column."""
    return get_stripped_text(columns[0].get_cell(cells)) if columns else ""


def parse_row(
    line_number: int, cells: Sequence[object], layout: ColumnLayout, completion: bool, labelled: bool
) -> ParsedRow:
    """Read one record's cells. `read_items` documents `completion` and `labelled`.

    Raises:
        InvalidItemError: A cell has the wrong type for its role, or the question is empty.
    """
    raw_choices, keys, correct_indices, history = _read_choices(cells, layout)
    question = _read_question(cells, layout, history)
    text_after_blank = None
    if layout.blank and (blank := _find_blank(question)):
        question, text_after_blank = question[: blank.start()], question[blank.end() :].rstrip()
    if layout.context:
        question = _prepend_context(cells, layout, question)
    is_completion = completion or layout.is_completion or text_after_blank is not None
    context = question.strip() if text_after_blank is None else question.lstrip()
    if not context and (layout.response or layout.steps or layout.references):
        raise InvalidItemError("`question` is empty")
    if not context and not is_completion and not layout.statement:
        raise InvalidItemError("`question` is empty, which only --completion allows")
    choices = stripped_choices = tuple(map(str.strip, raw_choices))
    # If a completion starts on a new line, as code does, the whitespace at the boundary is significant.
    if is_completion and text_after_blank is None and has_newline_at_boundary(question, raw_choices):
        context = question.lstrip()
        choices = tuple(map(str.rstrip, raw_choices))
    if len(layout.choices) > 1 and "" in choices:
        choices = tuple(choice for choice in choices if choice)
    answer, other_answers = _read_answers(cells, layout) if labelled else ("", ())
    return ParsedRow(
        layout,
        AnswerRow(line_number, answer, stripped_choices, keys or ()),
        context,
        choices,
        is_completion,
        get_role_text(layout.split, cells).lower(),
        get_role_text(layout.id, cells) or None,
        get_role_text(layout.group, cells) or None,
        {
            name: to_json_value(cells[index])
            for name, index in layout.meta_indices.items()
            if not is_empty(cells[index])
        },
        correct_indices,
        other_answers,
        text_after_blank,
        get_role_text(layout.final_answer, cells) if layout.final_answer else None,
    )


def _read_answers(cells: Sequence[object], layout: ColumnLayout) -> tuple[str, Sequence[tuple[str, str]]]:
    """Return the first non-empty answer, and the column name and text of each other one."""
    if len(layout.answer) < 2:
        return get_role_text(layout.answer, cells), ()
    answers = [(column.name, text) for column in layout.answer if (text := get_stripped_text(column.get_cell(cells)))]
    return (answers[0][1], answers[1:]) if answers else ("", ())


def _read_choices(cells: Sequence[object], layout: ColumnLayout) -> tuple[list[str], list[str], list[int] | None, str]:
    """Return the unstripped choices, their labels, the indices marked as correct, and any conversation history."""
    if len(layout.choices) == 1:
        return *parse_choices(layout.choices[0].get_cell(cells)), None, ""
    if layout.choices:
        choices = [get_raw_text(column.get_cell(cells)) for column in layout.choices]
        while choices and not choices[-1].strip():
            choices.pop()
        return choices, [], None, ""
    if layout.statement:
        return [_join_cells(layout.statement, cells).strip()], [], None, ""
    if layout.response:
        return [get_raw_text(layout.response[0].get_cell(cells))], [], None, ""
    if layout.steps:
        return parse_steps(layout.steps[0].get_cell(cells)), [], None, ""
    if layout.references:
        return parse_references(layout.references[0].get_cell(cells)), [], None, ""
    if layout.targets:
        choices, correct_indices = parse_targets(layout.targets[0].get_cell(cells))
        return choices, [], correct_indices, ""
    if is_empty(correct_cell := layout.correct[0].get_cell(cells)):
        raise InvalidItemError(f"`{layout.correct[0].name}` is empty")
    incorrect_cells = [cell for column in layout.incorrect for cell in _read_incorrect_cells(column, cells)]
    history, choices = split_responses([correct_cell, *(cell for cell in incorrect_cells if not is_empty(cell))])
    return choices, [], [0], history


def _read_incorrect_cells(column: Column, cells: Sequence[object]) -> Sequence[object]:
    cell = column.get_cell(cells)
    has_list_name = _ANSWER_LIST_NAME.fullmatch(normalize_column_name(column.name))
    is_list = (has_list_name or isinstance(cell, list)) and not parse_messages(cell)
    return parse_answer_list(cell) if is_list else [cell]


def _read_question(cells: Sequence[object], layout: ColumnLayout, history: str) -> str:
    if layout.template:
        return "".join(
            literal_text + (_get_cell_text(column, cells).strip() if column else "")
            for literal_text, column in layout.template
        )
    question = history or _join_cells(layout.question or layout.blank, cells)
    # In CSV, the messages of a preference pair's prompt are one string.
    if layout.correct and (messages := parse_messages(question)):
        return format_messages(messages)
    return question


def _find_blank(sentence: str) -> re.Match[str] | None:
    blanks = list(_BLANK.finditer(sentence))
    if len(blanks) > 1:
        raise InvalidItemError(f"expected one blank in the sentence, got {len(blanks)}: {format_excerpt(sentence)}")
    return blanks[0] if blanks else None


def _prepend_context(cells: Sequence[object], layout: ColumnLayout, question: str) -> str:
    # In COPA and its translations, `question` only names the relation that is asked for.
    if question.strip() in ("cause", "effect") and normalize_column_name(layout.context[0].name) == "premise":
        question = f"What was the {question.strip()}?"
    context = _join_cells(layout.context, cells)
    if layout.blank and context.strip() and not question.strip():
        return f"{context.rstrip()} "
    return _join_texts(context, question)


def _get_cell_text(column: Column, cells: Sequence[object]) -> str:
    cell = column.get_cell(cells)
    if not isinstance(cell, list | tuple | dict):
        return get_raw_text(cell)
    if messages := parse_messages(cell):
        return format_messages(messages)
    raise InvalidItemError(
        f"`{column.name}` is not a string. Select a part of it with --columns, as in context={column.name}.KEY, "
        f"or leave a context out with context=: {format_excerpt(cell)}"
    )


def _join_cells(columns: Columns, cells: Sequence[object]) -> str:
    text = _get_cell_text(columns[0], cells) if columns else ""
    for column in columns[1:]:
        text = _join_texts(text, _get_cell_text(column, cells))
    return text


def _join_texts(first_text: str, second_text: str) -> str:
    """Join two texts with one space. Either may be empty."""
    if not first_text.strip():
        return second_text
    return f"{first_text.rstrip()} {second_text.lstrip()}" if second_text.strip() else first_text
