"""Builds an item from a parsed row, once the encoding of the whole `answer` column is known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tsplat.data.benchmarks.recipes import shuffle_choices
from tsplat.data.items import InvalidItemError, Item, make_answer_item, make_item, make_question, make_statement
from tsplat.data.userfiles.answers import AnswerAs, check_answer, match_answer, parse_statement_label
from tsplat.data.userfiles.choice_cells import remove_letter_prefixes
from tsplat.data.userfiles.errors import format_excerpt
from tsplat.data.userfiles.labelled_answers import parse_labelled_answer
from tsplat.data.userfiles.results import ColumnMapping
from tsplat.data.userfiles.rows import ParsedRow


def remove_choice_letters(rows: Sequence[ParsedRow], mapping: ColumnMapping) -> None:
    """Remove prefixes such as `A)` in place, if most rows have them. In a few rows they are text, as in `B. cereus`."""
    lettered_rows = [
        (row, texts) for row in rows if row.layout.choices and (texts := remove_letter_prefixes(row.answer_row.choices))
    ]
    if len(lettered_rows) <= len(rows) / 2:
        return
    for row, texts in lettered_rows:
        mapping.add_note("Letter prefixes such as `A)` are removed from the choices.")
        text_by_choice = dict(zip(row.answer_row.choices, texts, strict=True))
        answer = text_by_choice.get(row.answer_row.answer, row.answer_row.answer)
        row.answer_row = row.answer_row._replace(answer=answer, choices=texts)
        row.choices = texts


def build_item(
    row: ParsedRow, encoding: AnswerAs | None, *, is_inferred: bool, labelled: bool
) -> tuple[Item, Sequence[str]]:
    """Return the row's item, and its choices as `InputRow.choices` describes them.

    Args:
        row: The parsed cells.
        encoding: The encoding of the `answer` column, or None if it has no valid one.
        is_inferred: Whether `encoding` was inferred and not requested.
        labelled: If False, the answer is ignored, and a single choice is valid.

    Raises:
        InvalidItemError: The choices or the answer are invalid.
    """
    context, choices, input_choices, spaced = row.context, row.choices, row.answer_row.choices, True
    if row.text_after_blank is not None:
        choices = [choice and choice + row.text_after_blank for choice in choices]
        input_choices = [choice and choice + row.text_after_blank for choice in input_choices]
        context, spaced = context.rstrip(" "), not context or context.endswith(" ")
    if row.layout.response or row.layout.steps or row.layout.references:
        options: dict[str, Any] = {
            "completion": row.is_completion,
            "group_id": row.group_id,
            "source_id": row.source_id,
            "meta": row.meta,
        }
        if row.layout.references:
            return make_question(context, choices, **options), input_choices
        answer = parse_labelled_answer(row, labelled)
        return make_answer_item(context, [answer], **options), [answer.text.strip()]
    if row.layout.statement or (not labelled and len(set(choices)) == 1):
        is_true = not labelled or parse_statement_label(row.answer_row.answer)
        statement = make_statement(choices[0], is_true, context, bool(row.layout.statement) or row.is_completion)
        return replace(statement, group_id=row.group_id, source_id=row.source_id, meta=row.meta), input_choices

    has_answer_column = labelled and row.correct_indices is None
    answer_indices = match_answer(row.answer_row) if has_answer_column else {}
    # An invalid answer gets index 0 until `check_answer` rejects it, so that errors in the choices come first.
    answer_index = answer_indices.get(encoding, 0) if encoding else 0
    label = answer_index - row.answer_row.choices[:answer_index].count("")
    if row.correct_indices is not None:
        choices, label = _shuffle_marked_choices(context, choices, row.correct_indices if labelled else None)
    item = make_item(
        context,
        choices,
        label,
        completion=row.is_completion,
        spaced=spaced,
        group_id=row.group_id,
        source_id=row.source_id,
        meta=row.meta,
    )
    if has_answer_column:
        check_answer(row.answer_row, answer_indices, encoding, is_inferred)
        if row.other_answers and encoding:
            _check_other_answers(row, row.answer_row.choices[answer_index])
    return item, input_choices


def _shuffle_marked_choices(
    context: str, choices: Sequence[str], correct_indices: Sequence[int] | None
) -> tuple[Sequence[str], int]:
    """Return the choices in an order that depends only on their texts, and the correct index (0 without labels)."""
    if correct_indices is not None and len(correct_indices) != 1:
        raise InvalidItemError(f"expected exactly one target with the score 1, got {len(correct_indices)}")
    shuffled_choices = shuffle_choices(context, choices)[0] if choices else []
    return shuffled_choices, shuffled_choices.index(choices[correct_indices[0]]) if correct_indices else 0


def _check_other_answers(row: ParsedRow, correct_choice: str) -> None:
    for column_name, answer in row.other_answers:
        indices = match_answer(row.answer_row._replace(answer=answer)).values()
        if indices and all(row.answer_row.choices[index] != correct_choice for index in indices):
            raise InvalidItemError(
                f"the answer columns disagree. Select one with --columns answer=COLUMN: `{column_name}` is "
                f"{format_excerpt(answer)}, but an earlier one selects {format_excerpt(correct_choice)}"
            )
