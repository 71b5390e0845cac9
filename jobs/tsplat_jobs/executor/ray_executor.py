"""The executor that runs work on a Ray cluster, or on a private Ray instance on this machine."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from tsplat.errors import TsplatError
from tsplat_jobs.executor.autoscaler import HEAD_NODE_RESOURCE, NodeType, discover_node_types
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, PoolResult, Task, TaskResult, WorkerPool, format_error
from tsplat_jobs.executor.node_resources import (
    Node,
    Resources,
    count_available_cpus,
    detect_local_node,
    get_memory_limit,
    has_gpu_driver,
)
from tsplat_jobs.executor.placement import plan_task_resources
from tsplat_jobs.executor.ray_calls import receive_event
from tsplat_jobs.executor.ray_pools import ActorOptions, PoolScheduler, kill_prestarted_actors
from tsplat_jobs.executor.ray_startup import connect_to_cluster, start_private_ray
from tsplat_jobs.executor.ray_worker import ProgressEvent, ResultEvent, import_modules, run_task
from tsplat_jobs.progress import ProgressTracker

GPU_MEMORY_RESOURCE = "gpu_memory_gb"
"""A custom Ray resource: the size of each of a node's GPUs, so that a plan can use it before the node starts."""

_MAX_TASK_ATTEMPTS = 4


class RayExecutor(Executor):
    """Connects on first use. Without an `address` it starts a private Ray instance, unless one is running."""

    def __init__(self, address: str | None = None) -> None:
        super().__init__()
        self.address = None if address == "local" else address
        self.is_remote = bool(self.address)
        self._early_ray = self.enter_context(ExitStack())
        """Holds the private Ray instance that `_start_early_ray` starts before the GPUs are counted."""
        self._has_early_ray = False
        self._prestarted_actors: dict[ActorOptions, Any] = {}

    @cached_property
    def ray(self) -> Any:
        """The `ray` module, connected."""
        if self._has_early_ray and detect_local_node().gpus:
            # `has_gpu_driver` does not know this driver, so Ray was started without its GPUs.
            self._prestarted_actors.clear()
            self._early_ray.close()
        if _is_ray_initialized():
            return sys.modules["ray"]
        connection = connect_to_cluster(self.address) if self.address else start_private_ray(detect_local_node())
        return self.enter_context(connection)

    def prestart_task_worker(self, module_names: Sequence[str]) -> None:
        if ray := self._start_early_ray():
            # The task holds a CPU, so a task that needs every CPU waits for this process instead of starting another.
            ray.remote(num_cpus=1, max_retries=0)(import_modules).remote(module_names)

    def prestart_pool_worker(self, module_names: Sequence[str], concurrency: int) -> None:
        # Ray does not reuse a task's process for an actor.
        if ray := self._start_early_ray():
            options = ActorOptions(Resources(count_available_cpus()), concurrency)
            self._prestarted_actors[options] = options.start_actor(ray, module_names)

    def _start_early_ray(self) -> Any | None:
        """Start a private Ray instance before the driver imports torch, and return the `ray` module.

        Returns None if torch is already imported, since little is then left to overlap, and on a machine with GPUs,
        which only torch can count and which a worker must not initialize before Ray assigns them.
        """
        if self.address or _is_ray_initialized() or "torch" in sys.modules or has_gpu_driver():
            return None
        node = Node(count_available_cpus(), gpus=0, memory=None, gpu_memory=None)
        self._has_early_ray = True
        return self._early_ray.enter_context(start_private_ray(node))

    def list_nodes(self) -> list[Node]:
        if not self.address:
            return [detect_local_node()]
        running_nodes = [node for node in self.ray.nodes() if node["Alive"]]
        if self._node_types:
            # A node type's max_count includes its running nodes.
            running_nodes = [node for node in running_nodes if HEAD_NODE_RESOURCE in node["Resources"]]
        return [
            *(
                self._build_node(node["Resources"], 1, self._memory_limits.get(_format_node_name(node)))
                for node in running_nodes
            ),
            *(self._build_node(node_type.resources, node_type.max_count) for node_type in self._node_types),
        ]

    def check_nodes(self, context: JobContext) -> None:
        if not self.address:
            return
        errors = []
        for name, call in self._call_on_each_node(context.check_node, resource="CPU").items():
            try:
                self.ray.get(call)
            except self.ray.exceptions.RayTaskError as error:
                errors.append(f"\n  {name}: {format_error(error)}")
            except self.ray.exceptions.RayError:
                # The node has failed. The remaining nodes can run the job.
                continue
        if errors:
            raise TsplatError("Some nodes cannot run this job:" + "".join(errors))

    def run_pools(self, context: JobContext, pools: Sequence[WorkerPool]) -> Generator[list[PoolResult]]:
        return PoolScheduler(self.ray, self, context, self._prestarted_actors).run_pools(pools)

    def run_tasks(self, context: JobContext, stage: str, tasks: Sequence[Task]) -> Generator[TaskResult]:
        if not tasks:
            return
        resources = plan_task_resources(self.list_nodes(), tasks)
        self.require_capacity(resources[0], stage)
        self.check_nodes(context)
        self.warn_of_gpu_errors()
        kill_prestarted_actors(self.ray, self._prestarted_actors)
        # A process is bound to its first GPU regardless of later assignments, so it runs only one GPU task.
        # Ray's own retry requires a generator to repeat its events exactly, so retries are submitted here.
        remote_function = self.ray.remote(max_retries=0, max_calls=1 if resources[0].gpus else 0)(run_task)
        calls: dict[Any, int] = {}
        attempt_counts: Counter[int] = Counter()
        fractions = [0.0] * len(tasks)

        def submit_task(index: int) -> None:
            options = remote_function.options(num_cpus=resources[index].reserved_cpus, num_gpus=resources[index].gpus)
            calls[options.remote(self.ray.cloudpickle.dumps(tasks[index]), context, resources[index])] = index
            attempt_counts[index] += 1

        def handle_next_event() -> TaskResult | None:
            call_and_event = receive_event(calls, self.log_warning_once)
            if call_and_event is None:
                self.require_capacity(resources[next(iter(calls.values()))], stage)
                return None
            call, event = call_and_event
            if isinstance(event, ProgressEvent):
                fractions[calls[call]] = event.fraction
                return None
            index = calls.pop(call)
            if (
                not isinstance(event, ResultEvent)
                and event.is_worker_lost
                and attempt_counts[index] < _MAX_TASK_ATTEMPTS
            ):
                submit_task(index)
                return None
            fractions[index] = 1
            if isinstance(event, ResultEvent):
                return TaskResult(index, event.value)
            return TaskResult(index, error=format_error(event.error))

        try:
            # Submit in descending order of cost, to minimize the total duration.
            for index in sorted(range(len(tasks)), key=lambda index: -tasks[index].cost):
                submit_task(index)
            with ProgressTracker(stage, sum(task.cost for task in tasks)) as progress:
                while calls:
                    result = handle_next_event()
                    progress.set_completed(math.sumprod(fractions, [task.cost for task in tasks]))
                    if result:
                        yield result
        finally:
            for call in calls:
                self.ray.cancel(call, force=True)

    def _build_node(self, resources: Mapping[str, float], node_count: int, memory_limit: int | None = None) -> Node:
        gpu_count = int(resources.get("GPU", 0))
        return Node(
            cpus=int(resources.get("CPU", 0)),
            gpus=gpu_count,
            memory=min(filter(None, (resources.get("memory"), memory_limit)), default=None),
            gpu_memory=(resources.get(GPU_MEMORY_RESOURCE, 0) * 1e9 or self._gpu_memory) if gpu_count else None,
            count=node_count,
        )

    @cached_property
    def _node_types(self) -> list[NodeType]:
        return discover_node_types(self.ray)

    @cached_property
    def _memory_limits(self) -> dict[str, int]:
        return self._query_nodes(get_memory_limit, resource="CPU")

    @cached_property
    def _gpu_memory(self) -> float | None:
        detected_nodes = self._query_nodes(detect_local_node, resource="GPU")
        return min((node.gpu_memory for node in detected_nodes.values() if node.gpu_memory), default=None)

    def _query_nodes[Result](self, function: Callable[[], Result], resource: str) -> dict[str, Result]:
        """Return the result of `function` by node name. Nodes that fail are omitted: `check_nodes` reports them."""
        results = {}
        for name, call in self._call_on_each_node(function, resource).items():
            with suppress(self.ray.exceptions.RayError):
                results[name] = self.ray.get(call)
        return results

    def _call_on_each_node(self, function: Callable[[], object], resource: str) -> dict[str, Any]:
        """Submit `function` to each running node that has `resource`, and return the calls by node name."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # A process that has initialized all of a node's GPUs must not be reused for work that is assigned some of them.
        task = self.ray.remote(num_cpus=0, max_calls=int(resource == "GPU"))(lambda: function())
        return {
            _format_node_name(node): task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote()
            for node in self.ray.nodes()
            if node["Alive"] and node["Resources"].get(resource)
        }


def _is_ray_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _format_node_name(node: Mapping[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][-8:]})"
