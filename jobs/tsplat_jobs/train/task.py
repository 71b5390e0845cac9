"""The unit of work that trains runs of one donor, and the memory and reads that it needs."""

import math
import resource
from collections.abc import Collection, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import or_

import psutil

from tsplat.cache.cache import Cache
from tsplat.cache.memory_budget import MemoryBudget, get_memory_budget, limit_memory
from tsplat.cache.resident_shard import keep_in_memory
from tsplat.io.storage import Storage
from tsplat.tree import NO_STATES, Selection
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import ReportFraction, Task
from tsplat_jobs.train.runs import Run, load_checkpoint, sample_training_items, train_runs
from tsplat_readers.models.pooling import PooledSelection
from tsplat_readers.training.optimization import decode_history
from tsplat_readers.training.pooled_memory import count_pooled_bytes, discard_pooled_splits

_POOLED_ITEM_COST = 20
"""Reading and scoring one item's pooled states costs about this many steps of the motion reader."""
_WORKING_MEMORY_BYTES = 3 * 10**9
"""What training needs for its batches and gradients, beside the states that it keeps."""


def estimate_reading_cost(split: Cache, selection: Selection) -> float:
    """Return the cost of one pass, in steps of the motion reader."""
    if selection.tokens == "all":
        return float(split.path_tokens.sum() * len(selection.layers))
    return _POOLED_ITEM_COST * len(split)


def estimate_training_cost(runs: Sequence[Run]) -> float:
    """Return the cost of training `runs`, in steps of the motion reader."""
    cost = 0.0
    for run in runs:
        assert run.train
        # A training pass costs about three forward passes. The probe makes one pass for each layer.
        pass_count = 3 * run.training.epochs if run.training else run.settings.n_layers
        cost += pass_count * estimate_reading_cost(run.train, run.needs)
    return cost


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """Runs with the same training and validation splits, which one process trains group after group."""

    runs: Sequence[Run]
    memory_bytes: int = 0
    """The budget for the states and features that it keeps in memory."""

    @cached_property
    def groups(self) -> list[list[Run]]:
        """The runs that train on the same sequence of batches."""
        groups: dict[Hashable, list[Run]] = {}
        for run in self.runs:
            key = (run.has_shuffled_labels, run.seed, run.training) if run.training else run.id
            groups.setdefault(key, []).append(run)
        return list(groups.values())

    @property
    def splits(self) -> tuple[Cache, Cache]:
        """The donor's training and validation splits."""
        train, val = self.runs[0].train, self.runs[0].val
        assert train and val
        return train, val

    @cached_property
    def selection(self) -> Selection:
        """The states that any of the runs reads."""
        return reduce(or_, (run.needs for run in self.runs))

    @cached_property
    def donor_bytes(self) -> int:
        """The stored size of `selection` over both splits."""
        return sum(split.count_bytes(self.selection) for split in self.splits)

    @cached_property
    def _pooled_splits(self) -> set[tuple[Cache, PooledSelection]]:
        """The pooled states that fit the budget if the donor's states are not in memory."""
        budget = MemoryBudget(self.memory_bytes)
        return {
            (split, selection)
            for selection in dict.fromkeys(run.pooled_needs for run in self.runs)
            for split in self.splits
            if selection and budget.try_reserve(count_pooled_bytes(split, selection))
        }

    @property
    def rereads_donor(self) -> bool:
        """Whether some epochs read storage, since neither the donor nor their pooled states fit the budget."""
        learner_splits = {(split, run.pooled_needs) for run in self.runs if run.training for split in self.splits}
        is_pooled = bool(learner_splits) and learner_splits <= self._pooled_splits
        return self.donor_bytes > self.memory_bytes and not is_pooled

    def count_read_bytes(self, storage: Storage) -> int:
        """Return the bytes of states that the task reads from storage, excluding checkpointed epochs."""
        streamed_bytes = self._count_streamed_bytes(storage)
        return min(streamed_bytes, self.donor_bytes) if self.donor_bytes <= self.memory_bytes else streamed_bytes

    def _count_streamed_bytes(self, storage: Storage) -> int:
        pooling_bytes = sum(split.count_bytes(selection.needs) for split, selection in self._pooled_splits)
        return pooling_bytes + sum(
            _count_group_bytes(group, *self.splits, self._pooled_splits, storage) for group in self.groups
        )

    def create_executor_task(self) -> Task:
        """Return the task to give to an executor. Its value is each group's timings."""
        return Task(self._train_groups, estimate_training_cost(self.runs), self.selection.tokens == "all")

    def _train_groups(self, context: JobContext, report_fraction: ReportFraction) -> list[dict[str, float]]:
        assert context.storage
        train, val = self.splits
        costs = list(map(estimate_training_cost, self.groups))

        def report_group_fraction(index: int, fraction: float) -> None:
            report_fraction((sum(costs[:index]) + fraction * costs[index]) / sum(costs))

        with ExitStack() as stack:
            stack.enter_context(limit_memory(min(self.memory_bytes, _get_available_memory())))
            budget = get_memory_budget()
            saves_reads = 0 < self.donor_bytes < self._count_streamed_bytes(context.storage)
            if saves_reads and budget.try_reserve(self.donor_bytes):
                stack.callback(budget.release, self.donor_bytes)
                train, val = keep_in_memory(train, self.selection), keep_in_memory(val, self.selection)
            for split in (train, val):
                stack.callback(discard_pooled_splits, split)
            return [
                train_runs(group, train, val, context, partial(report_group_fraction, index))
                for index, group in enumerate(self.groups)
            ]


def _get_available_memory() -> int:
    """Return the bytes that this process can use for states now, beside other programs and under its `ulimit`."""
    byte_counts = [psutil.virtual_memory().available]
    usage = psutil.Process().memory_info()
    # psutil reports the data segment only on Linux.
    used_bytes_by_limit = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: getattr(usage, "data", usage.vms)}
    for limit_kind, used_bytes in used_bytes_by_limit.items():
        limit, _ = resource.getrlimit(limit_kind)
        if limit != resource.RLIM_INFINITY:
            byte_counts.append(limit - used_bytes)
    return max(0, min(byte_counts) - _WORKING_MEMORY_BYTES)


def _count_group_bytes(
    runs: Sequence[Run],
    train: Cache,
    val: Cache,
    pooled_splits: Collection[tuple[Cache, PooledSelection]],
    storage: Storage,
) -> int:
    """Return the bytes of states that the group `runs` reads if only `pooled_splits` are in memory."""
    training = runs[0].training
    splits = {"train": train, "val": val}
    epoch_count = training.epochs if training else 0
    step_count = math.ceil(len(train) / training.step_items) if training else 0
    first_epochs = {run: _count_finished_epochs(run, storage) for run in runs}

    byte_count = 0.0
    for epoch in range(min(first_epochs.values()), epoch_count):
        for split in splits.values():
            selections = [
                run.needs
                for run in runs
                if first_epochs[run] <= epoch and (split, run.pooled_needs) not in pooled_splits
            ]
            byte_count += split.count_bytes(reduce(or_, selections, NO_STATES))
    accuracy_sample = sample_training_items(train)
    for run in runs:
        scorer = run.scorer_config.build_for_planning(run.settings.n_layers)
        for planned_read in scorer.plan_reads(step_count, range(first_epochs[run], epoch_count)):
            split = splits[planned_read.split]
            if (split, run.pooled_needs) not in pooled_splits:
                byte_count += planned_read.pass_count * split.count_bytes(planned_read.selection)
        if accuracy_sample:
            byte_count += accuracy_sample.count_bytes(run.trained_needs)
    return round(byte_count)


def _count_finished_epochs(run: Run, storage: Storage) -> int:
    checkpoint = load_checkpoint(run, storage)
    return len(decode_history(checkpoint)) if checkpoint else 0
