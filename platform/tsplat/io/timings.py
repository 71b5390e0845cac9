"""Attributes the time of a unit of work to compute, transfer, checksums and storage."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

Phase = Literal["compute", "transfer", "checksum", "storage"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_phase_seconds: ContextVar[dict[str, float] | None] = ContextVar("phase_seconds", default=None)
_thread_state = threading.local()
_lock = threading.Lock()


@contextmanager
def collect_timings() -> Iterator[dict[str, float]]:
    """Yield the seconds by phase that `measure_phase` adds in the block, summed over the threads that it starts."""
    seconds = dict.fromkeys(map(str, PHASES), 0.0)
    token = _phase_seconds.set(seconds)
    try:
        yield seconds
    finally:
        _phase_seconds.reset(token)


@contextmanager
def measure_phase(phase: Phase | None) -> Iterator[None]:
    """Count the block's duration towards `phase` instead of the enclosing phase. None means waiting for a thread."""
    outer_phase = _switch_phase(phase)
    try:
        yield
    finally:
        _switch_phase(outer_phase)


def _switch_phase(phase: Phase | None) -> Phase | None:
    """End this thread's current phase, start `phase`, and return the former."""
    now = time.perf_counter()
    previous_phase, started_at = getattr(_thread_state, "current", (None, now))
    _thread_state.current = (phase, now)
    if previous_phase and (seconds := _phase_seconds.get()):
        with _lock:
            seconds[previous_phase] += now - started_at
    return previous_phase


def divide_timings(timings: Mapping[str, float], share_count: int) -> dict[str, float]:
    """Return one of `share_count` equal shares of `timings`."""
    return {phase: seconds / share_count for phase, seconds in timings.items()}


def describe_timings(stage: str, elapsed_seconds: float, timings: Iterable[Mapping[str, float]]) -> str:
    """Return one log line with the sums of `timings`, which are results of `collect_timings`."""
    timings = list(timings)
    phases = ", ".join(f"{phase} {sum(seconds[phase] for seconds in timings):,.1f} s" for phase in PHASES)
    return f"{stage} took {elapsed_seconds:,.1f} s. Summed over threads: {phases}."
