"""The executor that runs work in the calling process, for notebooks, debuggers and tests."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from tsplat.errors import TsplatError
from tsplat.io.threads import map_prefetched
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, PoolResult, Task, TaskResult, WorkerPool, format_error
from tsplat_jobs.executor.node_resources import Node, detect_local_node
from tsplat_jobs.progress import ProgressTracker

logger = logging.getLogger(__name__)


class LocalExecutor(Executor):
    """Runs one task at a time, and one worker for each pool."""

    max_worker_count = 1

    def list_nodes(self) -> list[Node]:
        return [detect_local_node()]

    def check_nodes(self, context: JobContext) -> None:
        context.check_node()

    def run_tasks(self, context: JobContext, stage: str, tasks: Sequence[Task]) -> Generator[TaskResult]:
        if not tasks:
            return
        self.warn_of_gpu_errors()
        with ProgressTracker(stage, sum(task.cost for task in tasks)) as progress:
            completed_cost = 0.0
            for index, task in enumerate(tasks):
                report_fraction = partial(_report_fraction, progress, completed_cost, task.cost)
                try:
                    result = TaskResult(index, task.function(context, report_fraction))
                except Exception as error:
                    logger.debug("Task %d of %s failed.", index, stage, exc_info=True)
                    result = TaskResult(index, error=format_error(error))
                completed_cost += task.cost
                progress.set_completed(completed_cost)
                yield result

    def run_pools(self, context: JobContext, pools: Sequence[WorkerPool]) -> Generator[list[PoolResult]]:
        import torch

        thread_count = torch.get_num_threads()
        for pool in pools:
            try:
                yield from _run_pool(pool)
            except OSError as error:
                raise TsplatError(f"The workers for {pool.name} stopped: {format_error(error)}") from error
            finally:
                # A worker's setting would otherwise apply to every thread that the caller starts later.
                torch.set_num_threads(thread_count)


def _report_fraction(progress: ProgressTracker, completed_cost: float, task_cost: float, fraction: float) -> None:
    progress.set_completed(completed_cost + task_cost * fraction)


def _run_pool(pool: WorkerPool) -> Generator[list[PoolResult]]:
    """Yield each input's result. The worker and its model are released on return, before the next pool starts."""
    process_input = pool.create_worker(pool.placement.resources)
    with closing(map_prefetched(process_input, pool.inputs, pool.concurrency)) as values:
        for index, value in enumerate(values):
            yield [PoolResult(pool, index, value)]
