"""Assigns an input's items to splits, by `--split` or by the input's `split` column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tsplat.data.items import Item
from tsplat.data.splits import SPLIT_ALIASES, SPLITS, Source, Split, combine_hashes, partition_items
from tsplat.data.userfiles.conflicts import check_label_conflicts
from tsplat.data.userfiles.content import FileContent
from tsplat.data.userfiles.labelled_answers import merge_answer_rows
from tsplat.data.userfiles.reader import ItemReader, ReadOptions
from tsplat.data.userfiles.records import RecordSource
from tsplat.data.userfiles.results import InputRow
from tsplat.errors import TsplatError

_RATIO = re.compile(r"\d{1,9}(\.\d+)?(/\d{1,9}(\.\d+)?){1,2}")


def load_splits(
    source: object, *, split: str | None = None, reader: ItemReader | None = None, keep_conflicts: bool = False
) -> dict[str, Split]:
    """Read labeled rows and assign them to splits.

    Args:
        source: As for `read_items`.
        split: A split's name, or a ratio such as "80/10/10". None follows the `split` column, or else means "test".
        reader: None reads with the default options.
        keep_conflicts: Whether to accept identical questions with different labels.

    Returns:
        The splits by name, as the input of `tsplat.data.splits.assemble_splits`.

    Raises:
        TsplatError: `read_items` rejects `source`, labels conflict, or `split` is malformed or contradicts the
            `split` column.
    """
    # A malformed `split` is reported before a large file is read.
    parse_split_weights(split or "test")
    reader = reader or ItemReader(ReadOptions())
    record_source = reader.open_source(source)
    rows = reader.read_rows([record_source])
    if not keep_conflicts:
        check_label_conflicts(rows, record_source.name, reader.unit)
    rows = merge_answer_rows(rows, record_source.name, reader.unit)
    reader.first_item = rows[0].item
    items_by_split = assign_splits(rows, split, record_source.name)
    files: list[RecordSource | FileContent] = [record_source, *filter(None, [reader.labels_file])]
    return build_splits(
        items_by_split, ", ".join(file.name for file in files), [file.compute_sha256() for file in files]
    )


def assign_splits(rows: Sequence[InputRow], split: str | None, source_name: str) -> dict[str, list[Item]]:
    """Return the items of `rows` by split. `load_splits` documents `split` and the errors."""
    weights = parse_split_weights("test" if split is None else split)
    if not rows[0].split:
        return partition_by_weights([row.item for row in rows], weights)
    conflicting_row = next((row for row in rows if [row.split] != list(weights)), None)
    if split is not None and conflicting_row:
        raise TsplatError(
            f"--split {split} contradicts the `split` column of {source_name}, which puts "
            f"{conflicting_row.item.context[:60]!r} in {conflicting_row.split}. "
            "Omit --split, or ignore the column with --columns split=."
        )
    return _group_by_split_column(rows)


def build_splits(items_by_split: Mapping[str, list[Item]], location: str, hashes: Sequence[str]) -> dict[str, Split]:
    """Attach to each split's items the provenance of the files at `location`, whose SHA-256 values are `hashes`."""
    source = Source(location=location, sha256=combine_hashes(hashes), n_rows=0)
    return {
        name: Split(items=items, source=replace(source, n_rows=len(items))) for name, items in items_by_split.items()
    }


def _group_by_split_column(rows: Sequence[InputRow]) -> dict[str, list[Item]]:
    items_by_split = {name: [row.item for row in rows if row.split == name] for name in SPLITS}
    return {name: items for name, items in items_by_split.items() if items}


def partition_by_weights(items: list[Item], weights: Mapping[str, float]) -> dict[str, list[Item]]:
    """Assign `items` to splits of the relative sizes `weights`."""
    partitions = partition_items(items, list(weights.values())) if len(weights) > 1 else [items]
    return dict(zip(weights, partitions, strict=True))


def parse_split_weights(split: str) -> dict[str, float]:
    """Return the relative size of each non-empty split that a `--split` value describes."""
    normalized_split = split.lower().replace(" ", "")
    if normalized_split in SPLIT_ALIASES:
        return {SPLIT_ALIASES[normalized_split]: 1.0}
    weights = [float(weight) for weight in normalized_split.split("/")] if _RATIO.fullmatch(normalized_split) else []
    if not any(weights):
        raise TsplatError(
            "--split: expected train, val, test, or a ratio such as 80/10/10 (train/val/test) "
            f"or 80/20 (train/test), got {split!r}."
        )
    names = SPLITS if len(weights) == len(SPLITS) else ("train", "test")
    return {name: weight for name, weight in zip(names, weights, strict=True) if weight}
