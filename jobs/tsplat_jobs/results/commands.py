"""Builds commands that repeat the settings of a user's runs, so that their results are comparable with those runs."""

import shlex
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tsplat.catalog import Catalog
from tsplat.data.datasets import MIXTURE_SEPARATOR, Datasets
from tsplat_jobs.results import queries
from tsplat_jobs.results.comparison import TrainingSetup, merge_setups
from tsplat_jobs.results.queries import Evaluation

Options = Mapping[str, str | int | None]
"""Values by flag name, without the leading dashes. A flag whose value is None or empty is omitted."""

_TRAINING_SPLITS = ("train", "val")


def format_command(catalog: Catalog, subcommand: str, options: Options | None = None) -> str:
    """Return the shell command that runs `subcommand`, such as `study depth`, on the workspace of `catalog`."""
    arguments = ["tsplat", *subcommand.split()]
    for name, value in {**(options or {}), "workspace": catalog.storage.url}.items():
        if value not in (None, ""):
            arguments += [f"--{name}", str(value)]
    return shlex.join(arguments)


class GridOptions:
    """Infers the options of `train-grid` and `study` from the evaluations of one model and cache.

    Args:
        catalog: The workspace's catalog.
        model: The model's canonical name.
        cache_id: The cache, which also determines the prompt. None for scores that were recorded without one.
    """

    def __init__(self, catalog: Catalog, model: str, cache_id: str | None) -> None:
        self._cache_options = {"models": model, "cache": cache_id}
        self._datasets = Datasets(catalog)
        self._extracted_counts = queries.count_extracted_items(catalog, model, cache_id)

    def infer_options(self, evaluations: Sequence[Evaluation], max_seed_count: int | None = None) -> list[Options]:
        """Return the options of each command that is needed to cover the donors of `evaluations`.

        Donors share a command if their targets, seeds, epochs and limits are equal. A limit is given only if the
        default, which is the extracted sample, selects other items. `max_seed_count` keeps only the lowest seeds.
        """
        setups_by_options: dict[tuple[tuple[str, str | int | None], ...], list[TrainingSetup]] = defaultdict(list)
        for setup in merge_setups(map(TrainingSetup.from_evaluation, evaluations)) or [TrainingSetup()]:
            rows = [
                row
                for row in evaluations
                if (row.donor or "") == setup.donor and setup.includes(TrainingSetup.from_evaluation(row))
            ]
            sample_sizes = {row.target: row.n_sampled for row in sorted(rows, key=lambda row: row.n_sampled)}
            seeds = sorted({row.seed for row in rows if row.seed is not None})[:max_seed_count]
            options = {
                "targets": ",".join(sorted(sample_sizes)),
                "seeds": ",".join(map(str, seeds)),
                "epochs": setup.epochs or None,
                "test-limit": self._infer_test_limit(sample_sizes),
            }
            setups_by_options[tuple(options.items())].append(setup)
        return [
            {**self._cache_options, "donors": ",".join(donors), **dict(option_items), "train-limit": train_limit}
            for option_items, setups in setups_by_options.items()
            for train_limit, donors in self._group_by_train_limit(setups).items()
        ]

    def _count_items(self, dataset: str, split: str, limit: int | None) -> int:
        """Return the number of items that a job with `limit` takes from a split."""
        record = self._datasets.records.get(dataset, {}).get(split)
        split_size = record.n_items if record else 0
        return min(split_size, limit or self._extracted_counts.get((dataset, split), split_size))

    def _count_donor_items(self, setup: TrainingSetup, limit: int | None) -> int:
        datasets = setup.donor.split(MIXTURE_SEPARATOR)
        return sum(self._count_items(dataset, split, limit) for dataset in datasets for split in _TRAINING_SPLITS)

    def _group_by_train_limit(self, setups: Sequence[TrainingSetup]) -> dict[int | None, list[str]]:
        """Return the donors under a limit that gives their item counts, preferring one that fits the most setups."""
        item_counts = {setup: setup.n_train + setup.n_val for setup in setups if setup.n_train}
        limits = [None, *sorted({self._find_smallest_limit(setup, size) for setup, size in item_counts.items()})]
        setups_by_limit = {
            limit: [setup for setup, size in item_counts.items() if self._count_donor_items(setup, limit) == size]
            for limit in limits
        }
        limits.sort(key=lambda limit: -len(setups_by_limit[limit]))
        donors_by_limit: dict[int | None, list[str]] = defaultdict(list)
        for setup in setups:
            train_limit = next((limit for limit in limits if setup in setups_by_limit[limit]), None)
            donors_by_limit[train_limit].append(setup.donor)
        return donors_by_limit

    def _find_smallest_limit(self, setup: TrainingSetup, item_count: int) -> int:
        return 1 + bisect_left(
            range(1, item_count), item_count, key=lambda limit: self._count_donor_items(setup, limit)
        )

    def _infer_test_limit(self, sample_sizes: Mapping[str, int]) -> int | None:
        """Return None if the targets have their default sizes, and otherwise the largest limit that all satisfy."""
        if all(size == self._count_items(name, "test", None) for name, size in sample_sizes.items()):
            return None
        partial_sizes = [
            size for name, size in sample_sizes.items() if self._count_items(name, "test", size + 1) > size
        ]
        return min(partial_sizes, default=max(sample_sizes.values()))
