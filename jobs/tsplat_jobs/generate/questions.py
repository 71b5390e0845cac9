"""Loads the questions that `generate` answers, and assigns them to splits before any answer exists."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsplat.data.benchmarks.question_sets import load_question_set
from tsplat.data.items import make_question
from tsplat.data.splits import Source, Split
from tsplat.data.userfiles import InputRow, ItemReader, ReadOptions
from tsplat.data.userfiles.splitting import assign_splits
from tsplat.io.hashing import compute_digest

DEFAULT_SPLIT = "70/10/20"


def read_question_rows(rows: Any, options: ReadOptions) -> tuple[list[InputRow], Source]:
    """Return the questions of any input that `read_items` accepts, each with its references as candidates."""
    reader = ItemReader(replace(options, reads_references=True))
    record_source = reader.open_source(rows)
    input_rows = reader.read_rows([record_source])
    source = Source(location=record_source.name, sha256=record_source.compute_sha256(), n_rows=len(input_rows))
    return input_rows, source


def read_built_in_questions(name: str, data_dir: Path | None) -> tuple[list[InputRow], Source]:
    """Return what `read_question_rows` does, for a built-in question set."""
    split = load_question_set(name, data_dir)
    return [InputRow(item, None, line, item.candidates) for line, item in enumerate(split.items, 1)], split.source


def split_questions(rows: Sequence[InputRow], source: Source, split: str | None, limit: int | None) -> dict[str, Split]:
    """Merge repeated questions, take a seeded sample of `limit` of them, and assign them to splits.

    `split` is as in `load_splits`, but None means `DEFAULT_SPLIT` for rows without a `split` column.
    """
    rows_by_question = defaultdict(list)
    for row in rows:
        rows_by_question[row.item.context, row.split].append(row)
    sampled_keys = set(sorted(rows_by_question, key=lambda key: compute_digest("limit", key[0]))[:limit])
    merged_rows = [_merge_references(group) for key, group in rows_by_question.items() if key in sampled_keys]
    items_by_split = assign_splits(merged_rows, split or (None if rows[0].split else DEFAULT_SPLIT), source.location)
    return {name: Split(items=items, source=source) for name, items in items_by_split.items()}


def _merge_references(rows: Sequence[InputRow]) -> InputRow:
    item = rows[0].item
    references = [text for row in rows for text in row.item.candidates]
    question = make_question(item.context, references, group_id=item.group_id, source_id=item.source_id, meta=item.meta)
    return replace(rows[0], item=question)
