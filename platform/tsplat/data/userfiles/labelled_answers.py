"""Reads the rows that hold one answer each, and merges a question's rows into one item."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tsplat.data.items import NO_ERROR, InvalidItemError, Item, LabelledAnswer, make_answer_item
from tsplat.data.userfiles.answers import parse_statement_label
from tsplat.data.userfiles.column_spec import normalize_column_name
from tsplat.data.userfiles.errors import format_excerpt
from tsplat.data.userfiles.results import InputRow
from tsplat.data.userfiles.rows import ParsedRow
from tsplat.errors import TsplatError

_NULL_NAMES = ("", "none", "null", "nan", "na", "n/a")
"""How JSON, Python, R and spreadsheets write a missing value."""


def parse_labelled_answer(row: ParsedRow, labelled: bool) -> LabelledAnswer:
    """Return the answer of a row with a `response` or `steps` column. Without `labelled`, it counts as correct.

    Raises:
        InvalidItemError: The label, the steps or the first error is invalid.
    """
    label_text = row.answer_row.answer
    if row.layout.steps:
        return LabelledAnswer.from_steps(row.choices, _parse_first_error(label_text), row.final_answer)
    return LabelledAnswer(row.choices[0], not labelled or parse_statement_label(label_text), row.final_answer)


def _parse_first_error(text: str) -> int:
    if text.lower() in _NULL_NAMES:
        return NO_ERROR
    with suppress(ValueError):
        if (index := float(text.replace("\N{MINUS SIGN}", "-"))).is_integer():
            return int(index)
    raise InvalidItemError(
        f"expected `first_error` to be a step's index from 0, or -1 or empty for none, got {format_excerpt(text)}"
    )


def check_inferred_columns(rows: Sequence[ParsedRow], specified_roles: Sequence[str], source_name: str) -> None:
    """Raise `TsplatError` if the values of an inferred column suggest that it has another meaning."""
    step_rows = [row for row in rows if row.layout.steps and row.layout.answer]
    if step_rows and "first_error" not in specified_roles and not _has_first_error_indices(step_rows):
        raise TsplatError(
            f"In {source_name}, `label` could be each solution's correctness or the index of its first incorrect "
            "step. If it is that index, from 0 and with -1 for none, pass --columns first_error=label."
        )
    answers = [row.choices[0] for row in rows if row.layout.response]
    if "answer" not in specified_roles and _are_letters(answers):
        raise TsplatError(
            f"In {source_name}, there are no choices, and every answer is a letter. Pass --columns "
            "choices=COLUMN+COLUMN or, if the letters are the answers to judge, answer=COLUMN."
        )
    references = [text for row in rows if row.layout.references for text in row.choices]
    if not {"answer", "references"}.intersection(specified_roles) and _are_letters(references):
        raise TsplatError(
            f"In {source_name}, every reference is a letter, as in multiple choice, but the model is shown only the "
            "question. If that lists the choices, pass --columns references=COLUMN."
        )


def _are_letters(texts: Sequence[str]) -> bool:
    return bool(texts) and all(re.fullmatch("[A-J]", text) for text in texts)


def _has_first_error_indices(rows: Sequence[ParsedRow]) -> bool:
    has_other_name = normalize_column_name(rows[0].layout.answer[0].name) != "label"
    labels = {row.answer_row.answer.partition(".")[0].removeprefix("+") for row in rows}
    return has_other_name or (str(NO_ERROR) in labels and labels != {str(NO_ERROR), "1"})


def merge_answer_rows(rows: Sequence[InputRow], source_name: str, unit: str) -> list[InputRow]:
    """Return `rows` with the labelled answers of each question and split in one item, at the first one's position.

    Raises:
        TsplatError: A question has too many answers, or its rows are in different groups.
    """
    if not any(row.item.samples for row in rows):
        return list(rows)
    rows_by_question: dict[object, list[InputRow]] = defaultdict(list)
    for index, row in enumerate(rows):
        rows_by_question[(row.item.context, row.split) if row.item.samples else index].append(row)
    merged_rows = []
    for first_row, *other_rows in rows_by_question.values():
        try:
            item = _merge_items([row.item for row in (first_row, *other_rows)]) if other_rows else first_row.item
        except InvalidItemError as error:
            raise TsplatError(f"In {source_name}, for the question on {unit} {first_row.line}: {error}.") from None
        merged_rows.append(replace(first_row, item=item))
    return merged_rows


def _merge_items(items: Sequence[Item]) -> Item:
    if len(group_ids := {item.group_id for item in items}) > 1:
        raise InvalidItemError(f"expected one group for its answers, got {format_excerpt(sorted(map(str, group_ids)))}")
    meta: dict[str, object] = {}
    for name in dict.fromkeys(name for item in items for name in item.meta):
        values = [item.meta.get(name) for item in items]
        meta[name] = values[0] if values.count(values[0]) == len(values) else values
    first_item = items[0]
    return make_answer_item(
        first_item.context,
        [item.get_answer(index) for item in items for index in item.samples],
        completion=first_item.completion,
        group_id=first_item.group_id,
        source_id=first_item.source_id,
        meta=meta,
    )
