"""Reads the cells that hold several choices: lists, dictionaries of labeled choices, and dictionaries of scores."""

import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, cast

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.cells import get_raw_text, get_stripped_text, is_empty, parse_container
from tsplat.data.userfiles.errors import format_excerpt

_LETTER_PREFIX = re.compile(r"\s*[(\[]?(?P<letter>[A-Za-z])[)\].:]\s*(?P<text>\S.*)", re.DOTALL)


def parse_choices(cell: object) -> tuple[list[str], list[str]]:
    """Return the unstripped texts of a `choices` cell, and their labels if it has any.

    The cell is a list of texts, a list of `{label, text}`, a dictionary `{label: [...], text: [...]}`, a dictionary
    from label to text, or a string that spells one of those.

    Raises:
        InvalidItemError: `cell` has another form.
    """
    value = parse_container(cell)
    if isinstance(value, list) and not (value and isinstance(value[0], dict)):
        return list(map(get_raw_text, value)), []
    if is_empty(value):
        return [], []
    if isinstance(value, list) and all(isinstance(element, dict) and "text" in element for element in value):
        pairs = [(element.get("label"), element["text"]) for element in value]
    elif isinstance(value, dict) and _has_parallel_lists(value, "label", "text"):
        pairs = list(zip(value["label"], value["text"], strict=True))
    elif isinstance(value, dict) and all(len(key.strip("(). ")) <= 2 for key in value):
        # A Parquet struct has the keys of all rows, with nulls for those that this row lacks.
        pairs = [(key, text) for key, text in value.items() if text is not None]
    else:
        raise InvalidItemError(
            f'expected `choices` to be a list such as ["yes", "no"] or a dictionary such as {{"A": "yes", "B": "no"}}, '
            f"got {format_excerpt(value)}"
        )
    keys = [get_stripped_text(key) for key, _ in pairs]
    return [get_raw_text(text) for _, text in pairs], keys if any(keys) else []


def _has_parallel_lists(value: dict[str, Any], first_key: str, second_key: str) -> bool:
    first_list, second_list = value.get(first_key), value.get(second_key)
    return isinstance(first_list, list) and isinstance(second_list, list) and len(first_list) == len(second_list)


def parse_targets(cell: object) -> tuple[list[str], list[int]]:
    """Return the choices of `{text: score}` or `{choices: [...], labels: [...]}`, and the indices that score 1.

    Raises:
        InvalidItemError: `cell` has another form, or a score is not from 0 to 1.
    """
    value = parse_container(cell)
    if not isinstance(value, dict):
        raise InvalidItemError(f'expected targets such as {{"yes": 1, "no": 0}}, got {format_excerpt(value)}')
    is_hub_form = _has_parallel_lists(value, "choices", "labels")
    pairs = zip(value["choices"], value["labels"], strict=True) if is_hub_form else value.items()
    choices: list[str] = []
    correct_indices = []
    for text, raw_score in pairs:
        # A Parquet struct has the keys of all rows, with nulls for those that this row lacks.
        if raw_score is None:
            continue
        score = _parse_target_score(raw_score)
        if is_empty(text) and score == 0:
            continue
        if score == 1:
            correct_indices.append(len(choices))
        choices.append(get_raw_text(text))
    return choices, correct_indices


def _parse_target_score(raw_score: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (score := float(raw_score)) <= 1:
            return score
    raise InvalidItemError(f"expected each target's score to be from 0 to 1, got {format_excerpt(raw_score)}")


def parse_answer_list(cell: object) -> list[str]:
    """Return the texts of a list, or of a string with semicolons between them."""
    value = parse_container(cell)
    return list(map(get_raw_text, value)) if isinstance(value, list) else get_raw_text(value).split(";")


def parse_steps(cell: object) -> list[str]:
    """Return the texts of a `steps` cell. Raises `InvalidItemError` unless it is a list or spells one."""
    steps = parse_container(cell)
    if not isinstance(steps, list | tuple):
        raise InvalidItemError(f'expected `steps` to be a list such as ["a = 2", "b = 4"], got {format_excerpt(cell)}')
    return list(map(get_raw_text, steps))


def parse_references(cell: object) -> list[str]:
    """Return the texts of a `references` cell, which is a list or one text.

    Raises:
        InvalidItemError: `cell` is a dictionary.
    """
    references = parse_container(cell)
    if isinstance(references, dict):
        raise InvalidItemError(
            "expected `references` to be a text or a list. Select a part of it, as in --columns "
            f"references=answer.aliases: {format_excerpt(cell)}"
        )
    # A text in parentheses, such as `(3, 4)`, is one answer.
    is_list = isinstance(references, list | tuple) and not (isinstance(cell, str) and cell.lstrip().startswith("("))
    return list(map(get_raw_text, cast(Sequence[object], references) if is_list else [cell]))


def remove_letter_prefixes(choices: Sequence[str]) -> tuple[str, ...] | None:
    """Return `choices` without prefixes such as `A)`, or None unless they have consecutive ones from A."""
    texts = []
    for expected_letter, choice in zip(ascii_uppercase, choices, strict=False):
        match = _LETTER_PREFIX.fullmatch(choice)
        if not match or match["letter"].upper() != expected_letter:
            return None
        texts.append(match["text"])
    return tuple(texts) if len(texts) == len(choices) > 1 else None
