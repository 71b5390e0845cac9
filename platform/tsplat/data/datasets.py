"""Datasets in the catalog: storing them, and loading deterministic subsets of their splits."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tsplat.catalog import Catalog
from tsplat.catalog.records import ItemRow, SplitRecord
from tsplat.data.items import Item, make_labels
from tsplat.data.splits import Source, Split, check_dataset_name
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest

OWN_FAMILY = "own"
STATEMENT_FAMILY = "statements"
ANSWER_FAMILY = "answers"
AUC_FAMILIES = (STATEMENT_FAMILY, ANSWER_FAMILY)
"""Their main metric is the AUC, and that of every other family is selection accuracy."""
USER_FAMILIES = (OWN_FAMILY, STATEMENT_FAMILY, ANSWER_FAMILY)
_ANSWER_COLUMNS = ("labels", "samples", "final_answers", "step_ends", "first_errors")
"""The columns of `item_rows` that only labelled answers fill. `Item` has fields of the same names."""
MIXTURE_SEPARATOR = "+"
"""Joins the names in a mixture of donors. It cannot occur in a dataset's name."""


@dataclass(frozen=True)
class DatasetSubset:
    """Some or all of a split's items."""

    dataset: str
    split: str
    version: str
    items: Sequence[Item]
    components: Sequence["DatasetSubset"] = ()
    """The components of a mixture. Empty for a single dataset."""

    @classmethod
    def mix(cls, subsets: Sequence["DatasetSubset"]) -> "DatasetSubset":
        """Concatenate the same split of several datasets. Raises `TsplatError` if they train differently."""
        if len({(subset.is_multiple_choice, subset.has_steps) for subset in subsets}) > 1:
            kinds = sorted({subset.items[0].kind for subset in subsets})
            raise TsplatError(f"Cannot mix datasets of {' and of '.join(kinds)} in one mixture.")
        return cls(
            dataset=MIXTURE_SEPARATOR.join(subset.dataset for subset in subsets),
            split=subsets[0].split,
            version=compute_digest([subset.id for subset in subsets]),
            items=[item for subset in subsets for item in subset.items],
            components=subsets,
        )

    @property
    def parts(self) -> Sequence["DatasetSubset"]:
        """The components of a mixture, or else this subset alone."""
        return self.components or [self]

    @property
    def id(self) -> str:
        """A hash of the split's version and the item count, which together determine the items and labels."""
        return compute_digest(self.dataset, self.split, self.version, len(self.items))

    @property
    def is_multiple_choice(self) -> bool:
        """`Item.is_multiple_choice`, which is the same for all items of a dataset."""
        return self.items[0].is_multiple_choice

    @property
    def has_steps(self) -> bool:
        """Whether the candidates have labelled steps."""
        return bool(self.items[0].step_ends)


def _encode_items(splits: Mapping[str, Split]) -> dict[str, Sequence[object]]:
    """Return the columns of the `item_rows` table, which also stores the items removed as leaks."""
    rows = [
        (split_name, position, item, is_leaked)
        for split_name, split in splits.items()
        for is_leaked, items in ((False, split.items), (True, [*split.leaked, *split.restated]))
        for position, item in enumerate(items)
    ]
    split_names, positions, items, leak_flags = zip(*rows, strict=True)
    return {
        "split": split_names,
        "position": positions,
        "item_id": [item.id for item in items],
        "context": [item.context for item in items],
        "candidates": [item.candidates for item in items],
        "label": [item.label for item in items],
        "completion": [item.completion for item in items],
        "spaced": [item.spaced for item in items],
        "group_id": [item.group_id for item in items],
        "source_id": [item.source_id for item in items],
        "meta": [json.dumps(item.meta, ensure_ascii=False) if item.meta else "{}" for item in items],
        "n_merged": [item.merged_count for item in items],
        "leaked": leak_flags,
    } | {name: [getattr(item, name) if item.samples else None for item in items] for name in _ANSWER_COLUMNS}


def _describe_source(source: Source) -> dict[str, object]:
    """Return the fields that a content id hashes. Format 1 has no `generation`."""
    return {name: value for name, value in asdict(source).items() if value or name != "generation"}


def _select_family(item: Item, multiple_choice_family: str) -> str:
    if item.is_multiple_choice:
        return multiple_choice_family
    return ANSWER_FAMILY if item.samples else STATEMENT_FAMILY


def save_dataset(catalog: Catalog, name: str, splits: Mapping[str, Split], family: str = OWN_FAMILY) -> bool:
    """Atomically replace a dataset's content. Earlier versions remain readable.

    Args:
        catalog: Receives the items and one record for each split.
        name: The dataset's name.
        splits: The result of `assemble_splits`.
        family: The family of a multiple-choice dataset. Others get `STATEMENT_FAMILY` or `ANSWER_FAMILY`.

    Returns:
        False if the dataset already had this content, in which case nothing is written.

    Raises:
        TsplatError: `name` is invalid.
    """
    check_dataset_name(name)
    columns = _encode_items(splits)
    hashed_columns = ["split", "item_id", "label", "group_id", "source_id", "meta"]
    if columns["samples"][0]:
        hashed_columns += _ANSWER_COLUMNS
    content_id = compute_digest(
        [columns[key] for key in hashed_columns],
        [_describe_source(split.source) for split in splits.values()],
    )
    previous_records = catalog.query_rows(
        "SELECT DISTINCT record_id, content_id, record_id IN (SELECT record_id FROM splits) AS current "
        "FROM split_records WHERE dataset = ?",
        name,
    )
    stored_item_files = catalog.get_files(ItemRow.TABLE).list_checksums()
    # A current record whose items were deleted after corruption must not prevent a new ingestion.
    current_record = next(
        (row for row in previous_records if row["current"] and row["record_id"] in stored_item_files), None
    )
    if current_record and current_record["content_id"] == content_id:
        return False
    datasets = Datasets(catalog)
    records = [
        SplitRecord(
            dataset=name,
            split=split_name,
            version=split.version,
            n_items=len(split.items),
            family=_select_family(split.items[0], family),
            held_out=split.held_out,
            n_leaked=split.n_leaked,
            n_restated=len(split.restated),
            n_capped=split.n_capped,
            n_merged=sum(item.merged_count for item in split.items),
            source=split.source.location,
            source_sha256=split.source.sha256,
            n_rows=split.source.n_rows,
            n_published=split.source.n_published,
            n_unusable=split.source.n_unusable,
            content_id=content_id,
            generation=split.source.generation,
            equivalent_versions=datasets.find_equivalent_versions(name, split_name, split.items)
            if current_record
            else [],
        )
        for split_name, split in splits.items()
    ]
    superseded_ids = [row["record_id"] for row in previous_records]
    catalog.publish(records, supersedes=superseded_ids, bulk=(ItemRow.TABLE, pa.table(columns)))
    return True


class Datasets:
    """A snapshot of the catalog's datasets, taken at construction."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.records: dict[str, dict[str, SplitRecord]] = {}
        """Rows of the `splits` view, by dataset and split."""
        query = "FROM splits ORDER BY record_id, list_position(['train', 'val', 'test'], split)"
        for record in catalog.select(SplitRecord, query):
            self.records.setdefault(record.dataset, {})[record.split] = record

    def get_record(self, dataset: str, split: str) -> SplitRecord:
        """Return a split's current record. Raises `TsplatError` if the dataset or the split does not exist."""
        if dataset not in self.records:
            raise TsplatError(f"The workspace has no dataset {dataset!r}. It has: {', '.join(self.records) or 'none'}.")
        if split not in self.records[dataset]:
            raise TsplatError(f"{dataset} has no {split!r} split. It has: {', '.join(self.records[dataset])}.")
        return self.records[dataset][split]

    def load_subset(self, dataset: str, split: str, limit: int | None = None) -> DatasetSubset:
        """Return a split's items in their original order.

        With `limit`, return the items with the smallest ids. Ids are hashes, so these are a uniform sample, and a
        larger `limit` gives a superset.

        Raises:
            TsplatError: The dataset or the split does not exist, or `limit` is less than 1.
        """
        record = self.get_record(dataset, split)
        rows = self._read_unleaked_rows(record)
        if limit is not None:
            if limit < 1:
                raise TsplatError(f"limit: expected at least 1, got {limit}.")
            rows = rows.take(pc.sort_indices(rows["item_id"])[:limit].sort())
        return DatasetSubset(dataset, split, record.version, _decode_items(rows))

    def load_version(self, dataset: str, split: str, version: str) -> list[Item]:
        """Return the items of any version of a split, current or not."""
        record = self.records.get(dataset, {}).get(split)
        if record is None or record.version != version:
            query = "FROM split_records WHERE dataset = ? AND split = ? AND version = ? ORDER BY record_id DESC"
            record = self._catalog.select(SplitRecord, query, dataset, split, version)[0]
        return _decode_items(self._read_unleaked_rows(record))

    def find_equivalent_versions(self, dataset: str, split: str, items: Sequence[Item]) -> list[str]:
        """Return the split's current version and its equivalents if they have the ids of `items`, or else none."""
        record = self.records.get(dataset, {}).get(split)
        if record is None or record.n_items != len(items):
            return []
        if set(self._read_unleaked_rows(record)["item_id"].to_pylist()) != {item.id for item in items}:
            return []
        return sorted({record.version, *(record.equivalent_versions or ())})

    def _read_unleaked_rows(self, record: SplitRecord) -> pa.Table:
        rows = self._read_rows(record)
        return rows.filter(pc.invert(rows["leaked"]))

    def load_original_splits(self, dataset: str, excluded_split: str) -> dict[str, Split]:
        """Return the splits other than `excluded_split` as they were before `assemble_splits`."""
        splits: dict[str, Split] = {}
        for name, record in self.records.get(dataset, {}).items():
            if excluded_split == ("train" if record.held_out else name):
                continue
            items = [replace(item, id=item.id.partition("-")[0]) for item in _decode_items(self._read_rows(record))]
            if record.held_out:
                splits["train"].items.extend(items)
            else:
                source = Source(
                    location=record.source,
                    sha256=record.source_sha256,
                    n_rows=record.n_rows,
                    generation=record.generation,
                )
                splits[name] = Split(items=items, source=source)
        return splits

    def _read_rows(self, record: SplitRecord) -> pa.Table:
        rows = self._catalog.read_bulk("item_rows", str(record.record_id))
        return rows.filter(pc.equal(rows["split"], record.split))


def _decode_items(rows: pa.Table) -> list[Item]:
    candidates = list(map(tuple, rows["candidates"].to_pylist()))
    has_samples = rows["samples"].null_count < len(rows)
    # In the order of `Item`'s fields. Converting whole columns is faster than converting each row.
    field_values: list[Iterable[Any]] = [
        rows["item_id"].to_pylist(),
        rows["context"].to_pylist(),
        candidates,
        map(tuple, rows["labels"].to_pylist())
        if has_samples
        else map(make_labels, rows["label"].to_pylist(), map(len, candidates)),
        rows["completion"].to_pylist(),
        rows["spaced"].to_pylist(),
        rows["group_id"].to_pylist(),
        rows["source_id"].to_pylist(),
        map(json.loads, rows["meta"].to_pylist()),
        rows["n_merged"].to_pylist(),
    ]
    if has_samples:
        field_values += [
            map(tuple, rows["samples"].to_pylist()),
            map(tuple, rows["final_answers"].to_pylist()),
            (tuple(map(tuple, step_ends)) for step_ends in rows["step_ends"].to_pylist()),
            map(tuple, rows["first_errors"].to_pylist()),
        ]
    return [Item(*values) for values in zip(*field_values, strict=True)]
