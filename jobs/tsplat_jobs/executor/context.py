"""The job context that the driver passes to each worker."""

import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tsplat.errors import TsplatError
from tsplat.io.heartbeat import WRITERS_DIRECTORY, maintain_heartbeat
from tsplat.io.provenance import get_code_version
from tsplat.io.storage import Storage


@dataclass(frozen=True)
class JobContext:
    storage: Storage | None = None
    """The workspace. None for a job that writes nothing."""
    writer: str = ""
    """The job's heartbeat name, which is part of the name of every directory that the job writes."""
    code_version: str = field(default_factory=lambda: get_code_version())

    def check_node(self) -> None:
        """Raise `TsplatError` if the tsplat version differs from the driver's, or the workspace is inaccessible."""
        host, local_version = platform.node(), get_code_version()
        if local_version != self.code_version:
            raise TsplatError(f"{host} has tsplat {local_version}, but the job was started with {self.code_version}.")
        # Check for this job's heartbeat file, to reject a different workspace at the same path.
        if self.storage and not self.storage.exists(f"{WRITERS_DIRECTORY}/{self.writer}.json"):
            raise TsplatError(f"{host} cannot see the workspace {self.storage.url}. Every node needs it at that path.")


@contextmanager
def start_job(storage: Storage, name: str, cache_ids: Iterable[str]) -> Iterator[JobContext]:
    """Maintain a heartbeat while the block runs, which protects `cache_ids` and the job's unpublished files."""
    with maintain_heartbeat(storage, " ".join((name, *cache_ids))) as writer:
        yield JobContext(storage, writer)
