"""Reused buffers for reads of states. A new allocation's page faults can cost more than the read itself."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

Allocator = Callable[[int], np.ndarray]
"""Returns a contiguous uint8 array of the given size."""

_MIN_REUSED_BYTES = 2**20
_MAX_REUSED_BYTES = 2**27
_MAX_IDLE_BYTES_PER_SIZE = 2**28
_MAX_IDLE_BUFFERS_PER_SIZE = 8

# A deque's operations are atomic. A lock could deadlock, since the garbage collector appends at any point.
_idle_buffers: dict[int, deque[mmap.mmap]] = {
    2**exponent: deque(maxlen=min(_MAX_IDLE_BUFFERS_PER_SIZE, _MAX_IDLE_BYTES_PER_SIZE >> exponent))
    for exponent in range(_MIN_REUSED_BYTES.bit_length() - 1, _MAX_REUSED_BYTES.bit_length())
}


def _allocate_reused_bytes(byte_count: int) -> np.ndarray:
    """Return bytes whose memory becomes available again once no array or tensor references it."""
    if not _MIN_REUSED_BYTES <= byte_count <= _MAX_REUSED_BYTES:
        return np.empty(byte_count, np.uint8)
    # The size is a power of two. Pages that are never written use no memory.
    size = 1 << (byte_count - 1).bit_length()
    try:
        buffer = _idle_buffers[size].pop()
    except IndexError:
        buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    array = np.frombuffer(buffer, np.uint8, byte_count)
    # Every view of `array` references it as its base.
    weakref.finalize(array, _idle_buffers[size].append, buffer).atexit = False
    return array


_allocator: ContextVar[Allocator] = ContextVar("allocator", default=_allocate_reused_bytes)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array from the current allocator."""
    return _allocator.get()(int(math.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)


@contextmanager
def use_allocator(allocator: Allocator) -> Iterator[None]:
    """Make `allocate_array` use `allocator` in the block, on this thread."""
    token = _allocator.set(allocator)
    try:
        yield
    finally:
        _allocator.reset(token)
