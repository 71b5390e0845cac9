"""Infers how an input's `answer` column identifies a choice. One encoding applies to the whole column."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt

AnswerAs = Literal["index0", "index1", "letter", "text"]
ANSWER_ENCODINGS: dict[AnswerAs, str] = {
    "text": "a choice's text",
    "letter": "a choice's letter",
    "index0": "a 0-based index",
    "index1": "a 1-based index",
}
_TRUTH_VALUES = {1: True, "true": True, "yes": True, 0: False, "false": False, "no": False}
_CHOICE_KEY = re.compile(r"\(?(?:(?P<number>\d{1,3})(?:[.,]0+)?(?:[eE]\+0+)?|(?P<letter>[A-Za-z]))[.)]?", re.ASCII)


class AnswerRow(NamedTuple):
    """The cells of a row that determine its label."""

    line_number: int
    answer: str
    choices: Sequence[str]
    """Stripped, with an empty string for each empty column before the last choice."""
    keys: Sequence[str] = ()
    """The row's own label for each choice, if it has them. The encoding "letter" then refers to these."""


@lru_cache(maxsize=1024)
def _parse_choice_key(answer: str) -> dict[AnswerAs, int]:
    """Return the 0-based index that a letter or number denotes under each encoding that applies to it."""
    if not (match := _CHOICE_KEY.fullmatch(answer)):
        return {}
    if match["letter"]:
        return {"letter": ord(match["letter"].upper()) - ord("A")}
    return {"index0": int(match["number"]), "index1": int(match["number"]) - 1}


def _normalize_answer(text: str) -> str:
    """Return `text` case-folded and without a `.0` suffix, since spreadsheets write `TRUE` and `2.0`."""
    return text.casefold().removesuffix(".0")


def _normalize_key(key: str) -> str:
    return _normalize_answer(key).strip("().")


def match_answer(row: AnswerRow) -> dict[AnswerAs, int]:
    """Return the answer's index in `row.choices` under each encoding that is valid for `row`."""
    _, answer, choices, keys = row
    index_by_encoding = {
        encoding: index
        for encoding, index in _parse_choice_key(answer).items()
        if 0 <= index < len(choices) and choices[index]
    }
    if keys:
        index_by_encoding.pop("letter", None)
        normalized_keys = list(map(_normalize_key, keys))
        if normalized_keys.count(_normalize_key(answer)) == 1:
            index_by_encoding["letter"] = normalized_keys.index(_normalize_key(answer))
    if answer in choices:
        matching_texts = {answer}
    else:
        normalized_answer = _normalize_answer(answer)
        matching_texts = {choice for choice in choices if _normalize_answer(choice) == normalized_answer}
    if answer and len(matching_texts) == 1:
        index_by_encoding["text"] = choices.index(matching_texts.pop())
    return index_by_encoding


def parse_statement_label(label: str) -> bool:
    """Return the truth value of a statement's `label` cell. Raises `InvalidItemError` if it denotes none."""
    is_true = _TRUTH_VALUES.get(_parse_choice_key(label).get("index0", label.lower()))
    if is_true is None:
        raise InvalidItemError(f"expected `label` to be 1, 0, true, false, yes or no, got {format_excerpt(label)}")
    return is_true


def infer_answer_encoding(rows: Sequence[AnswerRow], errors: ErrorCollector) -> AnswerAs | None:
    """Return the encoding that is valid for the most rows, or None if none is valid for any row.

    If an equally plausible encoding selects a different choice in some row, add an error to `errors` and return None.
    """
    match_counts = Counter(chain.from_iterable(map(match_answer, rows)))
    if not match_counts:
        return None
    best_encoding = max(ANSWER_ENCODINGS, key=lambda encoding: match_counts[encoding])
    plausible_encodings = {name for name in ANSWER_ENCODINGS if match_counts[name] == match_counts[best_encoding]}
    # Numeric answers that mostly equal a choice's text are probably texts. One typo must not make them indices.
    if match_counts["text"] > match_counts[best_encoding] / 2:
        plausible_encodings.add("text")
    # If a row labels its choices 1 to 4, its answer is one of those labels and not an index.
    if "letter" in plausible_encodings and all(row.keys for row in rows):
        plausible_encodings -= {"index0", "index1"}
    if len(plausible_encodings) == 1:
        return best_encoding
    for row in rows:
        selected_choices = {
            encoding: row.choices[index]
            for encoding, index in match_answer(row).items()
            if encoding in plausible_encodings
        }
        if len(set(selected_choices.values())) > 1:
            errors.source_errors.append(_format_ambiguity(row, selected_choices, errors.unit))
            return None
    return best_encoding


def _format_ambiguity(row: AnswerRow, selected_choices: dict[AnswerAs, str], unit: str) -> str:
    lines = [
        f"`answer` is ambiguous. On {unit} {row.line_number} it is {format_excerpt(row.answer)}, "
        f"and the choices are {format_excerpt(list(row.choices), 300)}. Pass one of these options:"
    ]
    for encoding, choice in selected_choices.items():
        lines.append(f"  --answer-as {encoding} ({ANSWER_ENCODINGS[encoding]}) means {format_excerpt(choice)}")
    return "\n".join(lines)


def check_answer(
    row: AnswerRow, answer_indices: dict[AnswerAs, int], encoding: AnswerAs | None, is_inferred: bool
) -> None:
    """Raise `InvalidItemError` unless `encoding` is valid for `row`. `answer_indices` is `match_answer(row)`."""
    if not row.answer:
        raise InvalidItemError("`answer` is empty")
    if not answer_indices or (encoding and encoding not in answer_indices):
        expected = ANSWER_ENCODINGS[encoding] if encoding else "a choice's index, letter or text"
        if encoding and is_inferred:
            expected += " (inferred from the other rows; --answer-as overrides it)"
        raise InvalidItemError(
            f"expected `answer` to be {expected}, "
            f"got {format_excerpt(row.answer)} for {format_excerpt(list(row.choices))}"
        )
    if is_inferred and encoding not in (None, "text") and "" in row.choices:
        raise InvalidItemError(
            "`answer` is ambiguous, because an empty choice column precedes a filled one. Close the gap, "
            f"or pass --answer-as {encoding} to count every column: {format_excerpt(list(row.choices))}"
        )
