"""Parses JSON Lines and JSON documents into records, and reports the rows that cannot be parsed."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tsplat.data.items import InvalidItemError
from tsplat.data.splits import SPLIT_ALIASES
from tsplat.data.userfiles.cells import parse_json, parse_json_sequence
from tsplat.data.userfiles.content import FileContent
from tsplat.data.userfiles.conversations import parse_messages
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt
from tsplat.data.userfiles.records import HeaderMatcher, Record
from tsplat.errors import TsplatError

# An array of objects, or a first line that opens an array or an object and closes nothing.
_DOCUMENT_START = re.compile(r"\[\s*(\{|\]?$)|\{$|\{.*[\[{]$")
_PARSE_ERRORS = (ValueError, RecursionError, InvalidItemError)


def read_json_records(content: FileContent, errors: ErrorCollector, matcher: HeaderMatcher) -> Iterator[Record]:
    """Yield a record for each JSON object, and add every other row to `errors`. A document's rows have no lines.

    Raises:
        TsplatError: The file cannot be decoded, is an invalid or ambiguous document, or has a line that is too long.
    """
    rows: Iterable[tuple[int, object]]
    if (document_rows := _parse_document(content, matcher)) is None:
        rows = _parse_lines(content, errors)
    else:
        errors.unit = "row"
        rows = enumerate(document_rows, 1)
    for line_number, row in rows:
        if isinstance(row, dict):
            yield line_number, tuple(row), tuple(row.values())
        else:
            errors.add(line_number, f"expected a JSON object, got {format_excerpt(row)}")


def _parse_lines(content: FileContent, errors: ErrorCollector) -> Iterator[tuple[int, object]]:
    for line_number, raw_line in enumerate(content.read_lines(), 1):
        # Concatenated files have a byte-order mark at the start of each part.
        if not (line := raw_line.lstrip("\ufeff").strip()):
            continue
        try:
            yield line_number, parse_json(line)
        except InvalidItemError as error:
            errors.add(line_number, str(error))
        except (ValueError, RecursionError) as error:
            reason = str(error).replace(": line 1", " at")
            errors.add(line_number, f"invalid JSON, expected one complete object on each line: {reason}")


def _parse_document(content: FileContent, matcher: HeaderMatcher) -> list[object] | None:
    """Return the rows of a JSON document, or None if the file is JSON Lines."""
    first_lines = list(islice(filter(None, map(str.strip, content.read_lines(has_length_limit=False))), 2))
    if not first_lines:
        return None
    is_document = bool(_DOCUMENT_START.match(first_lines[0]))
    if not is_document and len(first_lines) > 1 and first_lines[0].endswith("}"):
        return None
    try:
        values = parse_json_sequence("".join(content.read_lines(has_length_limit=False)))
    except _PARSE_ERRORS as error:
        if is_document:
            raise TsplatError(f"{content.name} is not valid JSON: {error}.") from None
        return None
    if len(values) == 1 and isinstance(values[0], dict) and (rows := _find_rows(content.name, values[0], matcher)):
        return rows
    if len(first_lines) == 1 and not is_document:
        return None
    return [row for value in values for row in (value if isinstance(value, list) else [value])]


def _find_rows(source_name: str, document: dict[str, Any], matcher: HeaderMatcher) -> list[object] | None:
    """Return the rows that `document` contains, or None if it is itself a row."""
    document_rank = matcher.rank_header(list(document))
    values = list(document.values())
    is_preference_pair = any(map(parse_messages, values))
    if document_rank and len(values) > 1 and not is_preference_pair:
        # A dictionary of columns, as pandas and `datasets` write it.
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
    if (
        values
        and all(isinstance(value, dict) for value in values)
        and matcher.rank_header(list(values[0])) > max(document_rank, 1)
    ):
        return [{"id": key} | row for key, row in document.items()]
    arrays = dict(_find_object_arrays(document))
    ranks = {path: matcher.rank_header(list(rows[0])) for path, rows in arrays.items()}
    if not arrays or (document_rank and max(ranks.values()) <= document_rank):
        return None
    paths = [path for path in arrays if ranks[path] == max(ranks.values())]
    if len(paths) == 1:
        return arrays[paths[0]]
    if all(path.lower() in SPLIT_ALIASES for path in paths):
        return [{"split": path} | row if isinstance(row, dict) else row for path in paths for row in arrays[path]]
    raise TsplatError(f"{source_name} has rows under each of the keys {paths}. Save one of those arrays as a file.")


def _find_object_arrays(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the dotted path and the value of each array of objects that is not inside another array."""
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _find_object_arrays(value, f"{prefix}{key}.")
