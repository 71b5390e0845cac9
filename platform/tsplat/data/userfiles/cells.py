"""Converts a cell of any input format to a string, a list of strings or a JSON value."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Self

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.errors import format_excerpt

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ADJACENT_STRINGS = re.compile(r"''\s*''")
_ELEMENT = rf"""{_STRING}|-?(?:0|[1-9]\d*+)(?:\.\d*+)?(?:e[+-]?\d++)?|True|False"""
# Python separates elements by commas and NumPy by spaces; `literal_eval` would join NumPy's into one string.
_PRINTED_LIST = re.compile(
    rf"[\[(]\s*+(?:{_ELEMENT})(?:(?:\s*+,\s*+(?:{_ELEMENT}))++\s*+,?|(?:\s++(?:{_ELEMENT}))*+)\s*[\])]"
)
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _FloatLiteral(float):
    """A float that keeps its source text, since a language model tokenizes `1.50` and `1.5` differently."""

    source_text: str

    def __new__(cls, source_text: str) -> Self:
        value = super().__new__(cls, source_text)
        value.source_text = source_text
        return value


def _build_json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        raise InvalidItemError(f"expected unique keys, got {format_excerpt([key for key, _ in pairs])}")
    return json_object


_JSON_DECODER = json.JSONDecoder(parse_float=_FloatLiteral, object_pairs_hook=_build_json_object, strict=False)


def encode_json(value: object) -> bytes:
    """Return `value` as UTF-8 JSON with sorted keys.

    Raises:
        InvalidItemError: A string has an unpaired surrogate, which tokenizers and Parquet reject.
    """
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=to_json_value).encode()
    except UnicodeEncodeError as error:
        surrogate = error.object[error.start]
        raise InvalidItemError(f"expected valid Unicode, got the unpaired surrogate {surrogate!r}") from None


def _check_surrogate_escapes(source: str, parsed_value: object) -> None:
    if _SURROGATE_ESCAPE.search(source):
        encode_json(parsed_value)


def parse_json(source: str) -> object:
    """Parse JSON, keeping the source text of floats.

    Raises:
        ValueError: `source` is not JSON.
        InvalidItemError: It has a duplicate key or an unpaired surrogate.
    """
    value = _JSON_DECODER.decode(source)
    _check_surrogate_escapes(source, value)
    return value


def parse_json_sequence(source: str) -> list[object]:
    """Parse JSON values that only whitespace separates. The errors are those of `parse_json`."""
    values = []
    end_index = 0
    while next_token := _NON_WHITESPACE.search(source, end_index):
        value, end_index = _JSON_DECODER.raw_decode(source, next_token.start())
        values.append(value)
    _check_surrogate_escapes(source, values)
    return values


def get_raw_text(value: object) -> str:
    """Return a scalar cell as a string with Unix line endings, unstripped. None and NaN give an empty string.

    Raises:
        InvalidItemError: `value` is a container, or bytes that are not UTF-8.
    """
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, _FloatLiteral):
        return value.source_text
    if isinstance(value, float):
        # Data frames store a missing value as NaN, and convert the integers in its column to floats.
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return get_raw_text(value.decode())
    if isinstance(value, list | tuple | dict | bytes):
        raise InvalidItemError(f"expected a string, number or boolean, got {format_excerpt(value)}")
    return str(value)


def get_stripped_text(value: object) -> str:
    """Return `get_raw_text(value)` without leading and trailing whitespace."""
    return get_raw_text(value).strip()


def is_empty(value: object) -> bool:
    """Return whether a cell is None, NaN or only whitespace."""
    return value is None or (isinstance(value, str | float) and not get_stripped_text(value))


def parse_container(value: object) -> object:
    """Return the list or dictionary that a text cell spells as JSON, Python or NumPy prints it, or else `value`."""
    if not isinstance(value, str) or not (cell := value.strip()).startswith(("[", "(", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return parse_json(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _PRINTED_LIST.fullmatch(cell):
            # Strings and booleans are evaluated. Numbers keep their source text.
            tokens = re.findall(_ELEMENT, cell)
            elements = [ast.literal_eval(token) if token[0] in "'\"TF" else token for token in tokens]
            _check_surrogate_escapes(cell, elements)
            return elements
        if cell.startswith(("{'", '{"', "[{'")) and not _ADJACENT_STRINGS.search(re.sub(_STRING, "''", cell)):
            return parse_json(json.dumps(ast.literal_eval(cell)))
    return value


def to_json_value(value: object) -> object:
    """Convert a cell recursively to JSON types. NaN and infinities become None, and other types strings."""
    if isinstance(value, dict):
        return {key: to_json_value(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(element) for element in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, int) else get_stripped_text(value)
