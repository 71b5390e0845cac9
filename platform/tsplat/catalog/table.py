"""One table's files, and their integrity.

Each file has a replica whose name holds the checksum. One listing thus gives every checksum and reveals a missing
file, and the replica restores a corrupt one. The replica is written second, so a file without one is either from
format 1 or from a process that was killed in between.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from tsplat.catalog.parquet import compute_checksum, decode_table, encode_table, is_consistent
from tsplat.catalog.schema import TABLES
from tsplat.errors import CorruptFileError
from tsplat.io.storage import Storage

Checksums = dict[str, str | None]
"""By file name without `.parquet`. None for a file without a replica."""


def parse_checksum(path: str) -> tuple[str, str]:
    """Split `directory/name.checksum.parquet` into the name and the checksum."""
    name, _, checksum = path.rpartition("/")[2].removesuffix(".parquet").partition(".")
    return name, checksum


def is_intact_copy(local_path: str, table: str, checksum: str | None) -> bool:
    """Return whether a local file matches `checksum`. The result is cached until the file changes."""
    try:
        file_stat = Path(local_path).stat()
    except FileNotFoundError:
        return False
    return _verify_local_copy(local_path, table, checksum, (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ino))


@lru_cache(maxsize=4096)
def _verify_local_copy(local_path: str, table: str, checksum: str | None, file_status: tuple[int, ...]) -> bool:
    return _is_intact(Path(local_path).read_bytes(), table, checksum)


def _is_intact(data: bytes, table: str, checksum: str | None) -> bool:
    return compute_checksum(data) == checksum if checksum else is_consistent(data, TABLES[table])


@dataclass(frozen=True)
class TableFiles:
    storage: Storage
    table: str

    @property
    def directory(self) -> str:
        return f"catalog/{self.table}"

    @property
    def replica_directory(self) -> str:
        return f"catalog/replicas/{self.table}"

    def get_path(self, name: str) -> str:
        return f"{self.directory}/{name}.parquet"

    def get_replica_path(self, name: str, checksum: str) -> str:
        return f"{self.replica_directory}/{name}.{checksum}.parquet"

    def write(self, name: str, rows: pa.Table) -> None:
        data = encode_table(rows)
        self.storage.publish(self.get_path(name), data)
        self._write_replica(name, data)

    def _write_replica(self, name: str, data: bytes | memoryview) -> None:
        self.storage.publish(self.get_replica_path(name, compute_checksum(data)), data)

    def list_checksums(self) -> Checksums:
        """Return the checksum of each of the table's files by name, including missing files that have a replica."""
        replicas = self.storage.list_files(self.replica_directory, ".parquet")
        names = (parse_checksum(path)[0] for path in self.storage.list_files(self.directory, ".parquet"))
        return dict.fromkeys(names) | dict(map(parse_checksum, replicas))

    def read(self, name: str, checksum: str | None) -> pa.Table:
        """Return one file's rows in the current schema. Raises `CorruptFileError`."""
        return decode_table(self.read_bytes(name, checksum), TABLES[self.table])

    def read_bytes(self, name: str, checksum: str | None, replica: bool = False) -> bytes:
        """Return a file's bytes, or its replica's. Raises `CorruptFileError`."""
        path = self.get_replica_path(name, checksum) if replica and checksum else self.get_path(name)
        try:
            data = self.storage.read_bytes(path)
        except FileNotFoundError:
            raise self._make_error(path) from None
        if not _is_intact(data, self.table, checksum):
            raise self._make_error(path)
        return data

    def get_local_paths(self, checksums: Checksums) -> Sequence[str]:
        """Return the checked files' paths on this machine. Raises `CorruptFileError`."""
        paths = [self.get_path(name) for name in checksums]
        try:
            local_paths = self.storage.get_local_paths(paths)
        except FileNotFoundError:
            raise self._make_error(next(path for path in paths if not self.storage.exists(path))) from None
        for path, local_path, checksum in zip(paths, local_paths, checksums.values(), strict=True):
            if not is_intact_copy(local_path, self.table, checksum):
                if not self.storage.is_local:
                    # Download it again after a repair.
                    Path(local_path).unlink(missing_ok=True)
                raise self._make_error(path)
        return local_paths

    def require_all_present(self) -> None:
        """Raise `CorruptFileError` if a file that has a replica is missing. No file is read."""
        expected_paths = {self.get_path(name) for name in self.list_checksums()}
        if missing_paths := expected_paths - set(self.storage.list_files(self.directory, ".parquet")):
            raise self._make_error(min(missing_paths))

    def add_missing_replicas(self) -> None:
        """Replicate the files that have no replica. Raises `CorruptFileError` for one that fails its check."""
        for name, checksum in self.list_checksums().items():
            if checksum is None:
                self._write_replica(name, self.read_bytes(name, None))

    def _make_error(self, path: str) -> CorruptFileError:
        problem = "corrupt" if self.storage.exists(path) else "missing"
        return CorruptFileError(f"Catalog file {self.storage.url}/{path} is {problem}. Run `tsplat verify --repair`.")
