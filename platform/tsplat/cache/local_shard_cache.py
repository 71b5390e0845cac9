"""Size-limited local copies of shard files from S3 or a shared disk, shared by all the tasks on a machine."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from tsplat.io.hashing import compute_crc32c, compute_digest
from tsplat.io.storage import Storage


@dataclass(frozen=True, eq=False)
class LocalShardCache:
    """Holds at most `max_bytes` of copies in `directory`, and never evicts one that was used since `started_at`.

    Every epoch reads every shard, so plain LRU eviction would delete each copy just before its next use.
    """

    directory: Path
    max_bytes: int
    started_at: float = field(default_factory=time.time)
    _is_cached: dict[str, bool] = field(default_factory=dict)

    def read_into(
        self,
        path: str,
        manifest_entry: Sequence[int],
        ranges: Sequence[tuple[int, memoryview]],
        fetch_content: Callable[[], bytes],
    ) -> bool:
        """Read byte ranges from the local copy of a file, which is created on first use.

        Args:
            path: The file's path in the workspace.
            manifest_entry: The file's size and CRC-32C.
            ranges: The (file offset, buffer) pairs to fill.
            fetch_content: Returns the file's verified content.

        Returns:
            Whether the buffers were filled. False if the copy does not fit, or another job has evicted it.
        """
        name = f"{compute_digest(path, manifest_entry)}.copy"
        if name not in self._is_cached:
            self._is_cached[name] = self._ensure_copy(name, manifest_entry, fetch_content)
        if self._is_cached[name]:
            with suppress(FileNotFoundError):
                self._storage.read_into(name, ranges)
                return True
        return False

    @cached_property
    def _storage(self) -> Storage:
        return Storage(str(self.directory / "tsplat-scratch"))

    def _ensure_copy(self, name: str, manifest_entry: Sequence[int], fetch_content: Callable[[], bytes]) -> bool:
        """Verify the copy `name`, or create it if it is missing or corrupt. Return False if it does not fit."""
        size, checksum = manifest_entry
        copy_path = Path(self._storage.root, name)
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy_path.with_name("lock")):
            if copy_path.exists() and compute_crc32c(copy_path.read_bytes()) == checksum:
                copy_path.touch()
                return True
            copy_path.unlink(missing_ok=True)
            if not self._evict_copies(size):
                return False
            self._storage.publish(name, fetch_content())
            return True

    def _evict_copies(self, required_bytes: int) -> bool:
        """Delete the least recently used copies until `required_bytes` more fit. Return whether they do."""
        stats = {path: path.stat() for path in Path(self._storage.root).glob("*.copy*")}
        excess_bytes = sum(stat.st_size for stat in stats.values()) + required_bytes - self.max_bytes
        for path, stat in sorted(stats.items(), key=lambda entry: entry[1].st_mtime):
            if excess_bytes > 0 and stat.st_mtime < self.started_at:
                path.unlink()
                excess_bytes -= stat.st_size
        return excess_bytes <= 0
