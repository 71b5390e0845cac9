"""The code that runs in Ray's worker processes.

Each remote call is a generator of events, so that progress and warnings reach the driver while the call runs.
"""

import logging
import os
import pickle
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any

from tsplat.io.garbage_collection import reduce_collection_frequency
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import CPU_FALLBACK_WARNING, ReportFraction, Task
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.executor.ray_startup import restore_user_proxies

logger = logging.getLogger(__name__)

_EVENT_INTERVAL_SECONDS = 0.5
_PACKAGE_LOGGERS = ("tsplat", "tsplat_readers", "tsplat_jobs")


@dataclass(frozen=True)
class WarningEvent:
    message: str


@dataclass(frozen=True)
class ProgressEvent:
    fraction: float


@dataclass(frozen=True)
class ResultEvent:
    """The last event of a call that succeeds."""

    value: Any
    node_id: str
    gpu_ids: list[str]


Event = WarningEvent | ProgressEvent | ResultEvent


class _WarningBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: SimpleQueue[str] = SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.put(record.getMessage())

    def drain_events(self) -> Iterator[WarningEvent]:
        while True:
            try:
                yield WarningEvent(self._messages.get_nowait())
            except Empty:
                return


def _log_python_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    logger.warning("%s", message)


@cache
def _capture_warnings() -> _WarningBuffer:
    """Buffer this process's Python warnings, and tsplat's log records from WARNING up, until it exits."""
    buffer = _WarningBuffer()
    for name in _PACKAGE_LOGGERS:
        logging.getLogger(name).addHandler(buffer)
    warnings.showwarning = _log_python_warning
    return buffer


def _stream_events(function: Callable[[ReportFraction], Any]) -> Iterator[Event]:
    """Call `function` on a thread, yield its events meanwhile, and then yield its result or raise its exception."""
    import ray

    buffer = _capture_warnings()
    fractions = [0.0]
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(function, partial(fractions.__setitem__, 0))
        reported_fraction = 0.0
        while wait([future], _EVENT_INTERVAL_SECONDS).not_done:
            yield from buffer.drain_events()
            if fractions[0] != reported_fraction:
                reported_fraction = fractions[0]
                yield ProgressEvent(reported_fraction)
    yield from buffer.drain_events()
    gpu_ids = [str(gpu_id) for gpu_id in ray.get_gpu_ids()]
    yield ResultEvent(future.result(), ray.get_runtime_context().get_node_id(), gpu_ids)


def _check_gpus(resources: Resources) -> None:
    """Warn if Ray assigned GPUs and torch finds none. Raises `GpuUnavailableError` if CUDA fails to initialize."""
    from tsplat.model.gpus import get_gpu_memory_sizes

    if resources.gpus and not get_gpu_memory_sizes():
        logger.warning("%s declares GPUs to Ray, but torch finds none. Its workers use the CPU.", platform.node())


def _configure_process() -> None:
    restore_user_proxies()
    reduce_collection_frequency()


def import_modules(module_names: Sequence[str]) -> None:
    """Configure this worker process, and import modules that its later calls need."""
    _configure_process()
    # The call that needs a module imports it again, and reports the error.
    with suppress(Exception):
        for name in module_names:
            import_module(name)


def run_task(pickled_task: bytes, context: JobContext, resources: Resources) -> Iterator[Event]:
    """Run a `Task`. It is pickled so that the process is configured before the task's modules are imported."""
    _configure_process()
    task: Task = pickle.loads(pickled_task)

    def call_function(report_fraction: ReportFraction) -> Any:
        import torch

        from tsplat.model.gpus import GpuUnavailableError

        context.check_node()
        try:
            _check_gpus(resources)
        except GpuUnavailableError as error:
            logger.warning(CPU_FALLBACK_WARNING, error)
        torch.set_num_threads(resources.cpus)
        return task.function(context, report_fraction)

    yield from _stream_events(call_function)


class PoolActor:
    """One worker of a `WorkerPool`. It loads in a method, since Ray reports an error in `__init__` as a crash."""

    def __init__(self, module_names: Sequence[str]) -> None:
        import_modules(module_names)

    def load(
        self, create_worker: Callable[[Resources], Any], context: JobContext, resources: Resources
    ) -> Iterator[Event]:
        def initialize_worker(report_fraction: ReportFraction) -> None:
            context.check_node()
            if not resources.gpus:
                # Ray leaves every GPU visible to an actor that requests none.
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            _check_gpus(resources)
            self._process_input = create_worker(resources)

        yield from _stream_events(initialize_worker)

    def process_input(self, value: Any) -> Iterator[Event]:
        yield from _stream_events(lambda report_fraction: self._process_input(value))
