"""Finds the test items that duplicate a donor's training or validation items, which no metric may include."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from operator import attrgetter

from tsplat.catalog import Catalog, queries
from tsplat.catalog.records import OverlapRecord
from tsplat.data.datasets import Datasets, DatasetSubset
from tsplat.data.splits import find_overlap


@dataclass(frozen=True)
class _OverlapKey:
    donor: str
    donor_version: str
    donor_val_version: str
    target: str
    target_version: str


class OverlapIndex:
    """Computes each overlap once, and stores it in the catalog on `publish`.

    It covers a donor's full train and val splits, regardless of a run's limit, so that all runs of one donor are
    scored on the same items.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._datasets = Datasets(catalog)
        self._load_items = cache(self._datasets.load_version)
        self._unpublished_records: list[OverlapRecord] = []
        self._ranks = {
            _OverlapKey(*(getattr(record, field.name) for field in fields(_OverlapKey))): record.shared_ranks
            for record in queries.list_overlap_records(catalog)
        }

    def add_pairs(self, donors: Sequence[str], targets: Sequence[str]) -> None:
        """Compute the overlap of each donor's current version with each target's, where they have the splits."""
        records = self._datasets.records
        for donor in donors:
            for target in targets:
                if "train" in records[donor] and "test" in records[target]:
                    train, val, test = records[donor]["train"], records[donor]["val"], records[target]["test"]
                    self._get_ranks(_OverlapKey(donor, train.version, val.version, target, test.version))

    def find_left_out(self, donor_versions: Sequence[str], subset: DatasetSubset) -> list[int]:
        """Return the ranks, in item id order, of the items of `subset` that a run must not be scored on.

        Args:
            donor_versions: The run's `dataset/split/version` entries. Without a val entry, the current one is used.
            subset: Items of a test split. No item of another split is omitted.
        """
        if subset.split != "test":
            return []
        versions: dict[str, dict[str, str]] = {}
        for entry in donor_versions:
            donor, split, version = entry.split("/")
            versions.setdefault(donor, {})[split] = version
        ranks: set[int] = set()
        for donor, versions_by_split in versions.items():
            val_version = versions_by_split.get("val") or self._datasets.get_record(donor, "val").version
            key = _OverlapKey(donor, versions_by_split["train"], val_version, subset.dataset, subset.version)
            ranks.update(self._get_ranks(key))
        # A sample of N items is the N with the smallest ids.
        return sorted(rank for rank in ranks if rank < len(subset.items))

    def publish(self) -> None:
        if self._unpublished_records:
            self._catalog.publish(self._unpublished_records)
            self._unpublished_records = []

    def _get_ranks(self, key: _OverlapKey) -> Sequence[int]:
        ranks = self._ranks.get(key)
        if ranks is None:
            training_items = [
                *self._load_items(key.donor, "train", key.donor_version),
                *self._load_items(key.donor, "val", key.donor_val_version),
            ]
            target_items = sorted(self._load_items(key.target, "test", key.target_version), key=attrgetter("id"))
            ranks = self._ranks[key] = find_overlap(training_items, target_items)
            record = OverlapRecord(**vars(key), n_items=len(target_items), n_shared=len(ranks), shared_ranks=ranks)
            self._unpublished_records.append(record)
        return ranks


def audit_overlap(catalog: Catalog, donors: Sequence[str], targets: Sequence[str]) -> None:
    """Record the overlaps that the catalog lacks."""
    index = OverlapIndex(catalog)
    index.add_pairs(donors, targets)
    index.publish()


def describe_overlap(record: OverlapRecord) -> str:
    return (
        f"{record.n_shared:,} of the {record.n_items:,} test items of {record.target} are in the training data of "
        f"{record.donor}, and are left out of that donor's results."
    )
