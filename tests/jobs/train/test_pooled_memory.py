"""Pooled states are computed once for all epochs and seeds if they fit the memory budget."""

import gc
from collections import Counter

import pytest
import test_run_groups
import torch
from test_run_groups import plan_runs, train_grid

from tsplat.cache.cache import Cache
from tsplat.cache.memory_budget import get_memory_budget, limit_memory
from tsplat.errors import CorruptShardError
from tsplat_jobs.display import format_size
from tsplat_jobs.train.task import TrainingTask
from tsplat_readers.trainer import fit
from tsplat_readers.training.pooled_memory import count_pooled_bytes

cached_workspace, reads = test_run_groups.cached_workspace, test_run_groups.reads


@pytest.fixture
def run(cached_workspace):
    gc.collect()
    return plan_runs(cached_workspace, ["three-stream-plus"])[0]


def test_seeds_share_one_read_with_unchanged_weights_until_the_source_is_collected(run, reads):
    budget = get_memory_budget()
    initial_bytes = budget.reserved_bytes
    with limit_memory(0):
        expected = [fit(run.build_scorer(), run.train, run.val, run.training, seed).state_dict() for seed in (0, 1)]
    reads.clear()
    train, val = run.train[:], run.val[:]
    actual = [fit(run.build_scorer(), train, val, run.training, seed).state_dict() for seed in (0, 1)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert Counter(split for split, item_count, _ in reads for _ in range(item_count)) == {"train": 30, "val": 8}
    assert budget.reserved_bytes > initial_bytes
    del train, val
    gc.collect()
    assert budget.reserved_bytes == initial_bytes


def test_a_failed_read_reserves_nothing(run, monkeypatch):
    def raise_corruption(cache, indices, selection):
        raise CorruptShardError("corrupt states")

    initial_bytes = get_memory_budget().reserved_bytes
    monkeypatch.setattr(Cache, "read", raise_corruption)
    with pytest.raises(CorruptShardError):
        fit(run.build_scorer(), run.train, run.val)
    assert get_memory_budget().reserved_bytes == initial_bytes


@pytest.mark.parametrize("has_val_in_memory", [False, True])
def test_a_dry_run_gives_the_bytes_that_are_read(cached_workspace, run, reads, monkeypatch, has_val_in_memory):
    # The tiny model's states are smaller than their pooled states, unlike a real model's.
    monkeypatch.setattr(TrainingTask, "donor_bytes", 10**12)
    splits = [run.train, run.val] if has_val_in_memory else [run.train]
    monkeypatch.setattr(get_memory_budget(), "reserved_bytes", 0)
    memory_gb = (sum(count_pooled_bytes(split, run.pooled_needs) for split in splits) + 8) / 1e9
    methods, options = ["three-stream-plus", "ensemble"], {"seeds": [0, 1], "memory_gb": memory_gb}
    (table,) = train_grid(cached_workspace, methods, dry_run=True, **options).sections
    train_grid(cached_workspace, methods, **options)
    assert table.rows[-1][-1] == format_size(sum(byte_count for _, _, byte_count in reads))
    assert get_memory_budget().reserved_bytes == 0
