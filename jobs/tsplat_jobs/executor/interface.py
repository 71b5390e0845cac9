"""The executor interface: runs independent tasks, and pools of workers that each load a model once."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tsplat.errors import TsplatError
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.node_resources import Node, Resources

logger = logging.getLogger(__name__)

ReportFraction = Callable[[float], None]
"""Takes the completed fraction of one task, from 0 to 1."""

CPU_FALLBACK_WARNING = "Training and scoring use the CPU. %s"


@dataclass(frozen=True)
class Task:
    function: Callable[[JobContext, ReportFraction], Any]
    cost: float = 1
    """The expected duration, in any unit that the tasks of one call share."""
    is_multithreaded: bool = False
    """Whether the task can use multiple CPU cores."""
    resources: Resources | None = None
    """None lets the executor choose."""


@dataclass(frozen=True)
class TaskResult:
    index: int
    value: Any = None
    error: str | None = None
    """The message of the exception that the task raised."""


@dataclass(frozen=True)
class Placement:
    resources: Resources
    """The resources of each worker."""
    worker_count: int


@dataclass(frozen=True, eq=False)
class WorkerPool:
    name: str
    """Identifies the pool in messages."""
    create_worker: Callable[[Resources], Callable[[Any], Any]]
    """Runs once in each worker. The function that it returns processes one input."""
    inputs: Sequence[Any]
    placement: Placement
    concurrency: int = 1
    """How many inputs a worker processes at once, on threads."""


@dataclass(frozen=True)
class PoolResult:
    pool: WorkerPool
    index: int
    """The index in the pool's `inputs`."""
    value: Any
    node_id: str | None = None
    gpu_ids: Sequence[str] | None = None


class Executor(ExitStack, ABC):
    """Releases what it has started when its `with` block ends."""

    is_remote = False
    """Whether workers may run on other machines, with their own copies of a model."""
    max_worker_count: int | None = None
    """The maximum number of workers per pool. None if only the nodes' resources limit it."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_warnings: set[str] = set()

    @abstractmethod
    def list_nodes(self) -> list[Node]:
        """Return the nodes that are running or that an autoscaler can start."""

    @abstractmethod
    def check_nodes(self, context: JobContext) -> None:
        """Raise `TsplatError` if a running node has another tsplat version or cannot access the workspace."""

    @abstractmethod
    def run_tasks(self, context: JobContext, stage: str, tasks: Sequence[Task]) -> Generator[TaskResult]:
        """Yield each task's result as it finishes, and report progress as `stage`.

        A task that raises does not stop the others. One whose process is lost runs again, so it must be idempotent.
        """

    @abstractmethod
    def run_pools(self, context: JobContext, pools: Sequence[WorkerPool]) -> Generator[list[PoolResult]]:
        """Process each pool's inputs, and yield the results in any order. The list is empty while none is ready.

        Raises:
            TsplatError: A worker raised an exception, or workers were lost repeatedly.
        """

    def prestart_task_worker(self, module_names: Sequence[str]) -> None:
        """Hint that `run_tasks` may follow, so that a worker can import `module_names` while the driver plans."""

    def prestart_pool_worker(self, module_names: Sequence[str], concurrency: int) -> None:
        """Hint that `run_pools` may follow, with one worker for the whole node and this `WorkerPool.concurrency`."""

    def count_slots(self, resources: Resources) -> int:
        """Return how many tasks or workers with `resources` fit at once."""
        return sum(node.count_slots(resources) for node in self.list_nodes())

    def require_capacity(self, resources: Resources, subject: str) -> None:
        """Raise `TsplatError` if no node has `resources`. Ray would wait indefinitely."""
        if not self.count_slots(resources):
            node_descriptions = ", ".join(f"{node.cpus} CPU and {node.gpus} GPU" for node in self.list_nodes())
            raise TsplatError(
                f"{subject} needs {resources} on one node, and the cluster's nodes have {node_descriptions}."
            )

    def log_warning_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s", message)

    def warn_of_gpu_errors(self) -> None:
        for node in self.list_nodes():
            if node.gpu_error:
                self.log_warning_once(CPU_FALLBACK_WARNING % node.gpu_error)


def format_error(error: BaseException) -> str:
    """Return one message for an exception, without the traceback that Ray adds."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, TsplatError):
        return str(cause)
    lines = str(cause).strip().splitlines() or [""]
    summary = lines[-1] if lines[0].startswith("The remote function failed") else lines[0]
    return f"{type(cause).__name__}: {summary}"
