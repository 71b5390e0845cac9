"""Reads the files of scores that `tsplat record` takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.cells import get_stripped_text, is_empty, parse_container
from tsplat.data.userfiles.column_spec import normalize_column_name
from tsplat.data.userfiles.errors import ErrorCollector, format_excerpt
from tsplat.data.userfiles.records import COMPLETE_HEADER_RANK
from tsplat.data.userfiles.sources import open_source
from tsplat.errors import TsplatError


class _ScoreHeaderMatcher:
    """A `HeaderMatcher` for rows of `id` and `scores`."""

    expected_header = "the columns `id` and `scores`, with a list such as [0.1, 0.9] in each row"

    def rank_header(self, names: Sequence[str]) -> int:
        return COMPLETE_HEADER_RANK if {"id", "scores"} <= set(map(normalize_column_name, names)) else 0

    def infer_header(self, rows: Sequence[Sequence[str]]) -> None:
        return None


def read_scores(
    source: object, encoding: str | None = None, sheet: str | None = None, merges_rows: bool = False
) -> dict[str, Sequence[float]]:
    """Read rows with `id`, `scores` and optionally `candidates`, as `tsplat score` prints them.

    Args:
        source: Any input that `read_items` accepts. `ReadOptions` documents `encoding` and `sheet`.
        merges_rows: Whether rows with one id are a question's samples, in order. Otherwise they are an error.

    Returns:
        For each id, a score for each of the item's candidates.

    Raises:
        TsplatError: The input is unreadable or empty, or has invalid rows.
    """
    record_source = open_source(source, encoding, sheet)
    errors = ErrorCollector(record_source.name, record_source.unit)
    scores_by_id: dict[str, Sequence[float]] = {}
    for line_number, header, cells in record_source.read_records(errors, _ScoreHeaderMatcher()):
        row = {normalize_column_name(name): cell for name, cell in zip(header, cells, strict=False) if name}
        if all(map(is_empty, row.values())):
            continue
        try:
            scores = _parse_scores(row)
            if (row_id := get_stripped_text(row["id"])) in scores_by_id and not merges_rows:
                raise InvalidItemError(f"it repeats an id: {format_excerpt(row_id)}")
            scores_by_id[row_id] = [*scores_by_id.get(row_id, ()), *scores]
        except InvalidItemError as error:
            errors.add(line_number, str(error))
    errors.raise_if_errors()
    if not scores_by_id:
        raise TsplatError(f"{record_source.name} is empty.")
    return scores_by_id


def _parse_scores(row: Mapping[str, object]) -> list[float]:
    """Return a row's scores in the order of the item's candidates."""
    if is_empty(row.get("scores")) and not is_empty(row.get("error")):
        raise InvalidItemError(f"`score` did not score this row: {format_excerpt(row['error'], 200)}")
    scores = _parse_numbers(row.get("scores"))
    if is_empty(row.get("id")) or not isinstance(scores, list):
        raise InvalidItemError("it needs an `id` and a list of `scores`")
    if any(isinstance(score, bool) or not isinstance(score, int | float | None) for score in scores):
        raise InvalidItemError(f"it has a score that is not written as a number: {format_excerpt(scores)}")
    candidates = _parse_numbers(row.get("candidates"))
    # Other programs use this key for the candidates' texts.
    if isinstance(candidates, list) and all(isinstance(index, int | float | None) for index in candidates):
        if len(candidates) != len(scores):
            raise InvalidItemError(f"expected {len(scores)} `candidates`, one for each score, got {len(candidates)}")
        score_by_index = dict(zip(candidates, scores, strict=True))
        scores = [score_by_index[index] for index in sorted(score_by_index.keys() - {None})]
    return [score for score in scores if score is not None]


def _parse_numbers(cell: object) -> object:
    """Return the list that a text cell spells, with its numbers as floats, or else `cell`."""
    if isinstance(cell, str) and isinstance(values := parse_container(cell.replace("None", "null")), list):
        with suppress(ValueError):
            return [float(value) if isinstance(value, str) else value for value in values]
        return values
    return cell
