"""Recognizes series of columns with one choice each, such as `A`, `B`, `C` or `sol1`, `sol2`."""

import re
from collections import defaultdict

from tsplat.data.items import MAX_CHOICES
from tsplat.data.userfiles.errors import InvalidColumnsError, format_excerpt

NATIVE_SERIES = re.compile(r"(choice|option|)_?\(?([a-z]|\d{1,6})[.):]?", re.ASCII)
PUBLISHED_SERIES = re.compile(
    r"(answer|ans|solution|sol|ending|output|response|candidate|alternative|opt|op)_?([a-z]|\d{1,6})", re.ASCII
)
# Other spellings of a choice's header. They start no series, but a series must not end just before one.
_CHOICE_LIKE_COLUMN = re.compile(
    r"(?:(?P<word>choice|option|opt|answer|ans|alternative)(?:s(?=[\W_\d]))?)?"
    r"[\W_]*(?P<key>[a-z]|\d{1,6})[\W_]*(?:(?<=[\W_])text)?",
    re.ASCII,
)

ChoiceSeries = list[tuple[int, int]]
"""The ordinal (A is 1) and the cell index of each column, in ascending order."""


def _parse_ordinal(key: str) -> int:
    return int(key) if key.isdecimal() else ord(key) - ord("a") + 1


def find_choice_series(column_indices: dict[str, int], pattern: re.Pattern[str]) -> list[ChoiceSeries]:
    """Return every series among the normalized column names. The groups of `pattern` are the prefix and the key."""
    series_by_style = defaultdict(list)
    for name, index in column_indices.items():
        if match := pattern.fullmatch(name):
            prefix, key = match.groups()
            if prefix or key.isalpha():
                series_by_style[prefix, key.isalpha()].append((_parse_ordinal(key), index))
    # A single `n`, or `x` and `y`, are metadata columns.
    return [sorted(series) for series in series_by_style.values() if len(series) > 1 and min(series)[0] <= 2]


def check_choice_series(header: tuple[str, ...], series: ChoiceSeries, meta_indices: dict[str, int]) -> None:
    """Raise `InvalidColumnsError` if `series` is too long, has a gap, or omits a choice among `meta_indices`."""
    if len(series) > MAX_CHOICES:
        raise InvalidColumnsError(f"expected at most {MAX_CHOICES} choice columns, got {len(series):,}")
    ordinals = [ordinal for ordinal, _ in series]
    for name, index in meta_indices.items():
        if _is_omitted_choice(name, ordinals):
            raise InvalidColumnsError(
                "a column looks like a choice, but its header is not in the style of the other choices. Rename it to "
                f"match them, or to another name if it holds no choice: {header[index]!r} beside "
                f"{format_excerpt([header[choice_index] for _, choice_index in series])}"
            )
    for expected_ordinal, (ordinal, index) in enumerate(series, start=min(ordinals[0], 1)):
        if ordinal != expected_ordinal:
            raise InvalidColumnsError(
                "the choice columns are not consecutive. Add the missing column, or rename this one if it "
                f"holds no choice: {header[index]!r}"
            )


def _is_omitted_choice(name: str, ordinals: list[int]) -> bool:
    """Return whether column `name` names a choice that the series lacks. `ordinals` ascend, with A as 1."""
    if name in ("options", "opts", "answers", "alternatives") or not (match := _CHOICE_LIKE_COLUMN.fullmatch(name)):
        return False
    ordinal = _parse_ordinal(match["key"])
    if ordinal == len(ordinals) + 1:
        return True
    if ordinal in ordinals:
        return False
    return match["word"] in ("choice", "option") or ordinals[0] <= ordinal <= ordinals[-1] + 1
