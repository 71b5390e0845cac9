"""File access for a workspace in a local directory or at an fsspec URL."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec

from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest, make_unique_name
from tsplat.io.local_files import coalesce_ranges, read_extents, sync_directory, write_buffers
from tsplat.io.s3_upload import upload_buffers
from tsplat.io.timings import measure_phase

Bytes = bytes | memoryview
# Retry for about a minute, to tolerate a server restart. The newer modes share a retry quota, which one shard exhausts.
_S3_RETRIES = {"mode": "legacy", "max_attempts": 7}
# The default of 10 connections would serialize the parts of shards that are uploaded concurrently.
_S3_OPTIONS = {"config_kwargs": {"retries": _S3_RETRIES, "max_pool_connections": 64}}
# s3fs 2026.9 splits a whole-object read of over 50 MiB into concurrent requests, and does not retry their bodies.
# It does retry a single request, and explicit ranges.
_S3_SINGLE_REQUEST = {"max_concurrency": 1}
_S3_RANGE_BYTES = 50 * 2**20


class Storage:
    """The files below `location`, a directory or an fsspec URL. Every method takes paths relative to it.

    Raises:
        TsplatError: If the URL's protocol is unknown or its package is not installed.
    """

    def __init__(self, location: str) -> None:
        self.is_local = "://" not in location.removeprefix("file://")
        self._is_s3 = location.startswith("s3://")
        if self.is_local:
            self.fs = fsspec.filesystem("file")
            self.root = str(Path(location.removeprefix("file://")).expanduser().absolute())
            self.url = self.root
            return
        try:
            options = _S3_OPTIONS if self._is_s3 else {}
            # Other processes add files concurrently, so a cached listing would be stale.
            self.fs, self.root = fsspec.url_to_fs(location, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise TsplatError(f"Cannot open {location}: {error}. For S3, install tsplat's `s3` extra.") from error
        self.url = location.rstrip("/")

    def _get_full_path(self, path: str) -> str:
        return f"{self.root}/{path}".rstrip("/")

    def exists(self, path: str) -> bool:
        """Return whether `path` is a file or a directory."""
        return bool(self.fs.exists(self._get_full_path(path)))

    @measure_phase("storage")
    def read_bytes(self, path: str) -> bytes:
        """Return the file's content. Raises `FileNotFoundError` if it does not exist."""
        full_path = self._get_full_path(path)
        if not self._is_s3:
            return bytes(self.fs.cat_file(full_path))
        size = self.fs.size(full_path)
        if size <= _S3_RANGE_BYTES:
            return bytes(self.fs.cat_file(full_path, **_S3_SINGLE_REQUEST))
        starts = list(range(0, size, _S3_RANGE_BYTES))
        return b"".join(self._fetch_ranges(path, starts, [*starts[1:], size]))

    def _fetch_ranges(self, path: str, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        """Read byte ranges of a remote file concurrently."""
        results = self.fs.cat_ranges([self._get_full_path(path)] * len(starts), starts, ends, on_error="return")
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return list(results)

    def list_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of every file below `directory`, by path. Symbolic links are not followed."""
        entries = self.fs.find(self._get_full_path(directory), detail=True)
        return {path.removeprefix(f"{self.root}/"): info["size"] for path, info in entries.items()}

    def list_files(self, directory: str, suffix: str) -> list[str]:
        """Return the sorted paths directly in `directory` that end in `suffix`: none if it does not exist."""
        try:
            entries = self.fs.ls(self._get_full_path(directory), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.removeprefix(f"{self.root}/") for path in entries if path.endswith(suffix))

    def get_local_paths(self, paths: Sequence[str]) -> list[str]:
        """Return local paths of immutable files. Remote files are downloaded once, and kept until the process exits."""
        if self.is_local:
            return list(map(self._get_full_path, paths))
        mirror = Storage(f"{_get_mirror_directory().name}/{compute_digest(self.url)}")
        if missing_paths := [self._get_full_path(path) for path in paths if not mirror.exists(path)]:
            options = _S3_SINGLE_REQUEST if self._is_s3 else {}
            for path, data in self.fs.cat(missing_paths, **options).items():
                mirror.publish(path.removeprefix(f"{self.root}/"), data)
        return mirror.get_local_paths(paths)

    def publish(self, path: str, data: Bytes) -> None:
        """Write one file atomically and durably."""
        if not self.is_local:
            self.write_files({path: data})
            return
        partial_path = f"{path}.{make_unique_name()}.partial"
        try:
            self.write_files({partial_path: data})
            Path(self._get_full_path(partial_path)).replace(self._get_full_path(path))
        finally:
            Path(self._get_full_path(partial_path)).unlink(missing_ok=True)
        sync_directory(Path(self._get_full_path(path)).parent)

    @measure_phase("storage")
    def write_files(self, contents: Mapping[str, Bytes | Iterable[Bytes]]) -> None:
        """Write files durably but not atomically: readers ignore files that no catalog record references.

        Args:
            contents: For each path, one buffer or an iterable of consecutive buffers. An iterable is streamed to
                a disk or to S3, and must not modify a buffer that it has yielded.
        """
        if self.is_local:
            for path, data in contents.items():
                full_path = Path(self._get_full_path(path))
                full_path.parent.mkdir(parents=True, exist_ok=True)
                write_buffers(full_path, [data] if isinstance(data, Bytes) else data)
            for directory in {directory for path in contents for directory in Path(path).parents}:
                sync_directory(self.root / directory)
            return
        objects = {}
        for path, data in contents.items():
            if isinstance(data, Bytes):
                objects[self._get_full_path(path)] = bytes(data)
            elif self._is_s3:
                upload_buffers(self.fs, self._get_full_path(path), data)
            else:
                objects[self._get_full_path(path)] = b"".join(data)
        if objects:
            self.fs.pipe(objects)

    def delete(self, paths: Sequence[str]) -> None:
        """Delete the files that exist among `paths`, and the directories that become empty."""
        for path in paths:
            if self.exists(path):
                self.fs.rm_file(self._get_full_path(path))
        if self.is_local:
            # Directories in the top two levels are shared with other writers.
            for directory in sorted(
                {directory for path in paths for directory in Path(path).parents[:-3]}, reverse=True
            ):
                if (full_path := self.root / directory).is_dir() and not any(full_path.iterdir()):
                    full_path.rmdir()

    @measure_phase("storage")
    def read_into(self, path: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill the buffer of each (file offset, buffer) in `ranges`. Raises `EOFError` if the file ends first."""
        extents = coalesce_ranges(ranges)
        if self.is_local:
            read_extents(self._get_full_path(path), extents)
            return
        starts = [extent.start for extent in extents]
        ends = [extent.end for extent in extents]
        if self.fs.size(self._get_full_path(path)) < max(ends, default=0):
            raise EOFError(path)
        for extent, data in zip(extents, self._fetch_ranges(path, starts, ends), strict=True):
            stream = BytesIO(data)
            if sum(map(stream.readinto, extent.buffers)) != extent.end - extent.start:
                raise EOFError(path)


@cache
def _get_mirror_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="tsplat-")
