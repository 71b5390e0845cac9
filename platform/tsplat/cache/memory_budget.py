"""The limit on the states and features that a process keeps in memory between passes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULT_BYTES = 2**30
"""The limit outside a job, such as for `fit` in a notebook."""


class MemoryBudget:
    """Counts reserved bytes against `limit`. Thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved_bytes = 0
        # The garbage collector may call `release` on a thread that holds the lock.
        self._lock = threading.RLock()

    def try_reserve(self, byte_count: int) -> bool:
        """Reserve `byte_count` bytes if they fit, and return whether they did."""
        with self._lock:
            if self.reserved_bytes + byte_count > self.limit:
                return False
            self.reserved_bytes += byte_count
            return True

    def release(self, byte_count: int) -> None:
        """Return `byte_count` reserved bytes to the budget."""
        with self._lock:
            self.reserved_bytes -= byte_count


_BUDGET = MemoryBudget(_DEFAULT_BYTES)


def get_memory_budget() -> MemoryBudget:
    """Return this process's budget."""
    return _BUDGET


@contextmanager
def limit_memory(byte_count: int) -> Iterator[None]:
    """Set the limit of this process's budget for the duration of the block."""
    previous_limit, _BUDGET.limit = _BUDGET.limit, byte_count
    try:
        yield
    finally:
        _BUDGET.limit = previous_limit
