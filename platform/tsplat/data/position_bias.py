"""Detects datasets in which the position of a choice predicts its label."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tsplat.catalog import Catalog

# MMLU's most frequent position is 1.9 points above chance, and its published order must be kept.
_MIN_EXCESS_ACCURACY = 0.05
_MIN_Z_SCORE = 3
_MIN_CONSTANT_SPLIT_ITEMS = 5

LabelCounts = Mapping[tuple[int, int], int]
"""The number of items with each candidate count and label."""


def has_position_bias(catalog: Catalog, dataset: str) -> bool:
    """Return whether one position is always correct, or clearly more often than chance, in `dataset` or a split."""
    query = (
        "SELECT split, len(choices) AS candidate_count, label, count(*) AS item_count FROM items "
        "WHERE dataset = ? AND len(choices) > 1 AND samples IS NULL GROUP BY ALL"
    )
    counts_by_split: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
    for row in catalog.query_rows(query, dataset):
        counts_by_split[row["split"]][row["candidate_count"], row["label"]] = row["item_count"]
    dataset_counts: Counter[tuple[int, int]] = sum(counts_by_split.values(), Counter())
    return _is_biased(dataset_counts, min_constant_items=2) or any(
        _is_biased(counts, _MIN_CONSTANT_SPLIT_ITEMS) for counts in counts_by_split.values()
    )


def _is_biased(counts: LabelCounts, min_constant_items: int) -> bool:
    """Return whether always selecting one position, counted from the start or from the end, beats chance."""
    item_count = sum(counts.values())
    if item_count < min_constant_items:
        return False
    hits_by_position: Counter[int] = Counter()
    expected_hits = 0.0
    variance = 0.0
    for (candidate_count, label), cell_item_count in counts.items():
        hits_by_position[label] += cell_item_count
        hits_by_position[label - candidate_count] += cell_item_count
        chance = 1 / candidate_count
        expected_hits += cell_item_count * chance
        variance += cell_item_count * chance * (1 - chance)
    max_hits = max(hits_by_position.values())
    min_excess_hits = max(_MIN_EXCESS_ACCURACY * item_count, _MIN_Z_SCORE * variance**0.5)
    return max_hits == item_count or max_hits - expected_hits > min_excess_hits
