"""Chooses the CPUs and GPUs for workers that hold a model, and for training tasks."""

import math
from collections.abc import Sequence

from tsplat.errors import TsplatError
from tsplat.model.resolution import Model
from tsplat_jobs.display import format_size
from tsplat_jobs.executor.interface import Executor, Placement, Task
from tsplat_jobs.executor.node_resources import Node, Resources

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DEFAULT_GPU_MEMORY = 48e9
"""The size of the paper's GPUs, assumed when a GPU's own is unknown."""

_WEIGHT_MEMORY_FACTOR = 1.1
_GPU_WORKING_MEMORY = 4e9
_GPU_MEMORY_PER_TASK = 12e9
_MAX_TASK_THREADS = 4
_MAX_GPU_WORKER_CPUS = 4
"""One thread launches kernels. The others checksum and write shards or, in a training task, read them."""
_MIN_CPUS_TO_SHARE_GPU = 2
"""For each task on a shared GPU: one to launch kernels and one to read."""


def _count_weight_bytes(model: Model, dtype: str) -> int:
    return model.n_parameters * DTYPE_BYTES[dtype]


def get_min_gpu_memory(nodes: Sequence[Node]) -> float | None:
    """Return the size of the smallest GPU on a node with CPUs, in bytes, or None if there is none."""
    return min((node.gpu_memory or DEFAULT_GPU_MEMORY for node in nodes if node.cpus and node.gpus), default=None)


def count_required_gpus(model: Model, dtype: str, gpu_memory: float) -> int:
    """Return how many GPUs of `gpu_memory` bytes hold the model and its working memory."""
    return math.ceil((_WEIGHT_MEMORY_FACTOR * _count_weight_bytes(model, dtype) + _GPU_WORKING_MEMORY) / gpu_memory)


def _get_min_cpus_per_gpu(nodes: Sequence[Node], gpus: float) -> float:
    """Return the lowest ratio of CPUs to GPUs among the nodes with CPUs and at least `gpus` GPUs, or 0 if none."""
    return min((node.cpus / node.gpus for node in nodes if node.cpus and node.gpus >= gpus), default=0)


def _plan_gpu_resources(nodes: Sequence[Node], gpus: float) -> Resources:
    """Return `gpus` GPUs with at most their share of any node's CPUs, so that CPUs never limit the number of slots."""
    cpu_share = gpus * _get_min_cpus_per_gpu(nodes, gpus)
    if 0 < cpu_share < 1:
        # Ray rounds resources to four decimals, so use a power of two.
        return Resources(1, gpus, cpu_fraction=2 ** math.floor(math.log2(cpu_share)))
    return Resources(max(1, min(_MAX_GPU_WORKER_CPUS, int(cpu_share))), gpus)


def plan_placement(
    model: Model, dtype: str, executor: Executor, workers: int | None = None, gpus: int | None = None
) -> Placement:
    """Return the resources and the number of the workers that run `model`.

    Args:
        model: The model that each worker loads.
        dtype: Its compute type.
        executor: Provides the nodes.
        workers: The maximum number of workers. None means the maximum that fits the GPUs, or else one per node.
        gpus: GPUs for each worker. None means as many as the model needs.

    Raises:
        TsplatError: No node can hold a worker, or CUDA fails and `gpus` is not 0.
    """
    nodes = [node for node in executor.list_nodes() if node.cpus]
    for node in nodes:
        if node.gpu_error and gpus != 0:
            raise TsplatError(node.gpu_error)
    if gpus is None:
        gpu_memory = get_min_gpu_memory(nodes)
        gpus = count_required_gpus(model, dtype, gpu_memory) if gpu_memory else 0
    workers = executor.max_worker_count or workers
    resources = _plan_gpu_resources(nodes, gpus) if gpus else Resources(cpus=1)
    weight_size = format_size(_count_weight_bytes(model, dtype))
    executor.require_capacity(resources, f"A worker for {model.name} ({weight_size} in {dtype})")
    if not gpus:
        return _plan_cpu_placement(model, dtype, nodes, workers)
    slot_count = executor.count_slots(resources)
    return Placement(resources, min(workers or slot_count, slot_count))


def _plan_cpu_placement(model: Model, dtype: str, nodes: Sequence[Node], workers: int | None) -> Placement:
    required_memory = _WEIGHT_MEMORY_FACTOR * _count_weight_bytes(model, dtype)
    slot_count = 0
    for node in nodes:
        model_count = int(node.memory // required_memory) if node.memory else 1
        slot_count += node.count * min(node.cpus, model_count)
    if not slot_count:
        largest_memory = max(node.memory or 0 for node in nodes)
        dtype_hint = "--dtype bfloat16 halves that. " if dtype == "float32" else ""
        raise TsplatError(
            f"{model.name} needs {format_size(required_memory)} of memory in {dtype}, and the largest node has "
            f"{format_size(largest_memory)} and no GPU. {dtype_hint}"
            "--address joins a cluster, and --models takes a smaller model."
        )
    worker_count = min(workers or sum(node.count for node in nodes), slot_count)
    # Find the largest CPU count per worker at which `worker_count` workers fit.
    cpus = max(node.cpus for node in nodes)
    while sum(node.count_slots(Resources(cpus)) for node in nodes) < worker_count:
        cpus -= 1
    return Placement(Resources(cpus), worker_count)


def plan_task_resources(nodes: Sequence[Node], tasks: Sequence[Task]) -> list[Resources]:
    """Return each task's own resources or, if it has none, a fraction of a GPU or a share of the cores."""
    if gpu_memory := get_min_gpu_memory(nodes):
        # Detectors are small and limited by their sequential recurrence, so several tasks share a GPU.
        # Ray fills one GPU before the next, so more than a GPU's share of the tasks or CPUs would leave others idle.
        gpu_count = sum(node.gpus * node.count for node in nodes if node.cpus)
        max_tasks_per_gpu = min(
            len(tasks) // gpu_count,
            gpu_memory / _GPU_MEMORY_PER_TASK,
            _get_min_cpus_per_gpu(nodes, gpus=1) / _MIN_CPUS_TO_SHARE_GPU,
        )
        tasks_per_gpu = 2 ** max(0, int(max_tasks_per_gpu).bit_length() - 1)
        gpu_resources = _plan_gpu_resources(nodes, 1 / tasks_per_gpu)
        return [task.resources or gpu_resources for task in tasks]
    max_cpus = min((node.cpus for node in nodes if node.cpus), default=1)
    default_cpu_count = min(max_cpus, max(1, sum(node.cpus * node.count for node in nodes) // len(tasks)))
    multithreaded_cpu_count = max(default_cpu_count, min(max_cpus, _MAX_TASK_THREADS))
    return [
        task.resources or Resources(multithreaded_cpu_count if task.is_multithreaded else default_cpu_count)
        for task in tasks
    ]
