"""Prefetching on a thread pool."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from tsplat.io.timings import measure_phase


def map_prefetched[Input, Output](
    function: Callable[[Input], Output], inputs: Iterable[Input], thread_count: int
) -> Generator[Output]:
    """Yield `function(value)` for each value of `inputs`, in order, computed on `thread_count` threads.

    Unlike `Executor.map`, it consumes `inputs` lazily: at most `thread_count + 1` calls are pending.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        pending_futures: deque[Future[Output]] = deque()
        for value in inputs:
            pending_futures.append(pool.submit(copy_context().run, function, value))
            if len(pending_futures) > thread_count:
                yield _wait_for_result(pending_futures.popleft())
        while pending_futures:
            yield _wait_for_result(pending_futures.popleft())


def _wait_for_result[Output](future: Future[Output]) -> Output:
    with measure_phase(None):
        return future.result()
