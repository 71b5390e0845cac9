"""Vectored reads and writes of local files, directly between the page cache and the caller's buffers."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from operator import itemgetter
from pathlib import Path

_MAX_BUFFERS_PER_CALL = os.sysconf("SC_IOV_MAX")
_RWF_NOWAIT = 8
"""Linux's flag for `os.preadv`, which `os` lacks if Python was built against an old C library."""
_WRITE_BATCH_BYTES = 4 * 2**20
"""Buffers accumulate to this size before a write, so that a generator's output is not retained for long."""


@dataclass(slots=True)
class Extent:
    """The bytes of a file from `start` to `end`, and the consecutive buffers that receive them."""

    start: int
    end: int
    buffers: list[memoryview]


def coalesce_ranges(ranges: Iterable[tuple[int, memoryview]]) -> list[Extent]:
    """Sort (file offset, byte buffer) pairs, drop the empty ones, and merge those that are adjacent in the file."""
    extents: list[Extent] = []
    end = -1
    for offset, buffer in sorted(ranges, key=itemgetter(0)):
        if not buffer:
            continue
        if offset != end:
            extent = Extent(offset, offset, [])
            extents.append(extent)
        end = offset + len(buffer)
        extent.end = end
        extent.buffers.append(buffer)
    return extents


def read_extents(path: str, extents: Sequence[Extent]) -> None:
    """Fill the buffers of `extents` from the file `path`. Raises `EOFError` if the file ends first."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "linux":
            # Disables readahead beyond the extents.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            extents = list(dropwhile(partial(_read_from_page_cache, descriptor), extents))
            # After the first miss, the kernel fetches all the remaining extents in parallel.
            for extent in extents:
                os.posix_fadvise(descriptor, extent.start, extent.end - extent.start, os.POSIX_FADV_WILLNEED)
        for extent in extents:
            offset = extent.start
            buffers = extent.buffers
            # A call may transfer less than requested, and on Linux transfers under 2 GiB.
            while byte_count := os.preadv(descriptor, buffers[:_MAX_BUFFERS_PER_CALL], offset):
                offset += byte_count
                if offset == extent.end:
                    break
                buffers = _skip_bytes(buffers, byte_count)
            else:
                raise EOFError(path)
    finally:
        os.close(descriptor)


def _read_from_page_cache(descriptor: int, extent: Extent) -> bool:
    """Try to fill the buffers of `extent` without waiting for the disk. Return whether they are full."""
    try:
        byte_count = os.preadv(descriptor, extent.buffers[:_MAX_BUFFERS_PER_CALL], extent.start, _RWF_NOWAIT)
    except (OSError, NotImplementedError):
        # The data is not cached, or the file system or Python build does not support the flag.
        return False
    return byte_count == extent.end - extent.start


def write_buffers(path: Path, buffers: Iterable[bytes | memoryview]) -> None:
    """Create or replace the file `path` with the concatenation of contiguous `buffers`, and flush it to the disk."""
    with path.open("wb", buffering=0) as file:
        for batch in _batch_buffers(buffers):
            while batch:
                batch = _skip_bytes(batch, os.writev(file.fileno(), batch))
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to the disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _batch_buffers(buffers: Iterable[bytes | memoryview]) -> Iterator[list[memoryview]]:
    """Group the non-empty `buffers` into argument lists for `os.writev`."""
    batch = []
    batch_bytes = 0
    for buffer in buffers:
        view = memoryview(buffer)
        if view.nbytes:
            batch.append(view)
            batch_bytes += view.nbytes
        if batch_bytes >= _WRITE_BATCH_BYTES or len(batch) == _MAX_BUFFERS_PER_CALL:
            yield batch
            batch = []
            batch_bytes = 0
    yield batch


def _skip_bytes(buffers: list[memoryview], byte_count: int) -> list[memoryview]:
    """Return what remains of `buffers` after their first `byte_count` bytes."""
    for index, buffer in enumerate(buffers):
        if byte_count < buffer.nbytes:
            return [buffer.cast("B")[byte_count:], *buffers[index + 1 :]]
        byte_count -= buffer.nbytes
    return []
