"""Receives the events of remote calls, in the driver."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tsplat_jobs.executor.ray_worker import ProgressEvent, ResultEvent, WarningEvent

_POLL_TIMEOUT_SECONDS = 1


@dataclass(frozen=True)
class CallFailure:
    error: Exception
    is_worker_lost: bool
    """False if the call's own code raised `error`, which a retry would only repeat."""


CallEvent = ProgressEvent | ResultEvent | CallFailure


def receive_event(calls: Collection[Any], log_warning: Callable[[str], None]) -> tuple[Any, CallEvent] | None:
    """Return the next event of any of `calls`, with its call, or None after a timeout.

    Args:
        calls: Ray's generators of the calls that have not yet yielded a `ResultEvent` or a `CallFailure`.
        log_warning: Called with each worker warning. Warnings are not returned.
    """
    import ray

    while ready_calls := ray.wait(list(calls), timeout=_POLL_TIMEOUT_SECONDS)[0]:
        call = ready_calls[0]
        try:
            event = ray.get(next(call))
        except ray.exceptions.RayError as error:
            return call, CallFailure(error, is_worker_lost=not isinstance(error, ray.exceptions.RayTaskError))
        if not isinstance(event, WarningEvent):
            return call, event
        log_warning(event.message)
    return None
