"""Decides which runs train together in one task, and each task's memory budget."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache

from tsplat_jobs.executor.interface import Executor
from tsplat_jobs.executor.node_resources import Node, Resources
from tsplat_jobs.executor.placement import plan_task_resources
from tsplat_jobs.train.runs import Run
from tsplat_jobs.train.task import TrainingTask, estimate_training_cost

_MAX_IMBALANCE = 1.25
"""Split a task that would take this many times as long as the job would at full worker utilization."""
_DEFAULT_MEMORY_FRACTION = 0.4
_ASSUMED_NODE_MEMORY = 8e9
"""For a node type that is not running, and whose memory the autoscaler does not report."""


def plan_tasks(runs: Sequence[Run], executor: Executor, memory_gb: float | None = None) -> list[TrainingTask]:
    """Return one task for each donor whose states or pooled states fit its budget, or else for each group of runs.

    Tasks are then split while some workers of `executor` would be idle.

    Args:
        runs: Runs that have a donor.
        executor: Provides the nodes.
        memory_gb: The budget of each node, which its concurrent tasks divide. None means a fraction of its memory.
    """
    runs_by_donor: dict[Hashable, list[Run]] = {}
    for run in runs:
        assert run.train and run.val
        key = (run.settings.model, run.settings.id, run.train.subset.id, run.val.subset.id, run.reads_steps)
        runs_by_donor.setdefault(key, []).append(run)
    tasks = [TrainingTask(donor_runs) for donor_runs in runs_by_donor.values()]
    # Dividing a task adds concurrent tasks, which can lower the budget of the others.
    while tasks:
        balanced_tasks = tasks if executor.max_worker_count == 1 else _balance_tasks(tasks, executor)
        memory_bytes = _compute_task_memory(balanced_tasks, executor, memory_gb)
        oversized_runs = {
            run
            for task in balanced_tasks
            if len(task.groups) > 1 and TrainingTask(task.runs, memory_bytes).rereads_donor
            for run in task.runs
        }
        if not oversized_runs:
            return [TrainingTask(task.runs, memory_bytes) for task in balanced_tasks]
        tasks = [
            TrainingTask(part)
            for task in tasks
            for part in (task.groups if oversized_runs.intersection(task.runs) else [task.runs])
        ]
    return []


def _compute_task_memory(tasks: Sequence[TrainingTask], executor: Executor, memory_gb: float | None) -> int:
    """Return the budget of one task, in bytes, on the node that has the least for each of its concurrent tasks."""
    nodes = executor.list_nodes()
    all_resources = set(plan_task_resources(nodes, [task.create_executor_task() for task in tasks]))

    def count_concurrent_tasks(node: Node) -> int:
        slot_count = max(node.count_slots(resources) for resources in all_resources) // max(1, node.count)
        return min(slot_count, executor.max_worker_count or len(tasks))

    def get_node_budget(node: Node) -> float:
        if memory_gb is None:
            return _DEFAULT_MEMORY_FRACTION * (node.memory or _ASSUMED_NODE_MEMORY)
        return memory_gb * 1e9

    budgets = [get_node_budget(node) / task_count for node in nodes if (task_count := count_concurrent_tasks(node))]
    return int(min(budgets, default=0))


def _balance_tasks(tasks: Sequence[TrainingTask], executor: Executor) -> list[TrainingTask]:
    runs = [run for task in tasks for run in task.runs]
    costs = {run: estimate_training_cost([run]) for run in runs}
    all_resources = plan_task_resources(
        executor.list_nodes(), [TrainingTask([run]).create_executor_task() for run in runs]
    )

    @cache
    def count_workers(resources: Resources) -> int:
        # Processes on one GPU take turns, so a further task on it would only repeat the reads.
        return max(1, executor.count_slots(replace(resources, gpus=math.ceil(resources.gpus))))

    worker_counts = dict(zip(runs, map(count_workers, all_resources), strict=True))

    def get_cost(task_runs: Sequence[Run]) -> float:
        return sum(costs[run] for run in task_runs)

    tasks = list(tasks)
    while splittable_tasks := [task for task in tasks if len(task.runs) > 1]:
        # A task reserves the fraction of the cluster that its run with the largest resource request would.
        occupancies = [Fraction(1, min(worker_counts[run] for run in task.runs)) for task in tasks]
        balanced_duration = math.sumprod(map(float, occupancies), (get_cost(task.runs) for task in tasks))
        largest_task = max(splittable_tasks, key=lambda task: get_cost(task.runs))
        if sum(occupancies) >= 1 and get_cost(largest_task.runs) <= _MAX_IMBALANCE * balanced_duration:
            break
        parts = largest_task.groups if len(largest_task.groups) > 1 else [[run] for run in largest_task.runs]
        halves: list[list[Run]] = [[], []]
        for part in sorted(parts, key=get_cost, reverse=True):
            min(halves, key=lambda half: (get_cost(half), len(half))).extend(part)
        tasks.remove(largest_task)
        tasks += map(TrainingTask, halves)
    return tasks
