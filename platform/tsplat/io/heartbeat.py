"""Heartbeat files, by which `status` and `remove` distinguish a running job's unpublished files from orphaned ones."""

import json
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tsplat.io.hashing import make_unique_name
from tsplat.io.storage import Storage

WRITERS_DIRECTORY = "writers"
_HEARTBEAT_INTERVAL_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Writer:
    """The content of a job's heartbeat file. The field names are its JSON keys."""

    name: str
    """Part of the name of every directory that the job or its workers write."""
    job: str
    host: str
    pid: int
    last_beat: float
    """The Unix time of the latest heartbeat."""
    pid_namespace: str | None = None
    """The kernel boot and PID namespace in which `pid` is valid. None in older files and on systems without procfs."""
    start_ticks: int | None = None
    """The process's start time in clock ticks since boot, which distinguishes it from a later one with that PID."""

    @property
    def is_alive(self) -> bool:
        """Whether the job may still write. For an unidentified process, this depends on the heartbeat's age."""
        # Containers can share a hostname and still have separate PID namespaces.
        if self.host == platform.node() and self.pid_namespace and self.pid_namespace == _get_pid_namespace():
            if not _has_process(self.pid):
                return False
            # A suspended job does not renew its heartbeat, but may resume.
            if self.start_ticks is not None and self.start_ticks == _get_start_ticks(self.pid):
                return True
        return time.time() - self.last_beat < _HEARTBEAT_TIMEOUT_SECONDS


def _has_process(pid: int) -> bool:
    # A signal also finds other users' processes, which procfs hides if it is mounted with hidepid.
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _get_pid_namespace() -> str | None:
    try:
        # procfs describes the PID namespace that mounted it, which need not be this process's.
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _get_start_ticks(pid: int) -> int | None:
    try:
        # starttime is field 22. Field 2 is the command name in parentheses, which can contain spaces.
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return None


@contextmanager
def maintain_heartbeat(storage: Storage, job: str) -> Iterator[str]:
    """Renew a heartbeat file for the command `job` until the context exits, then delete it. Yields `Writer.name`."""
    name = make_unique_name()
    path = f"{WRITERS_DIRECTORY}/{name}.json"
    stop_event = threading.Event()

    def write_heartbeat() -> None:
        pid = os.getpid()
        writer = Writer(name, job, platform.node(), pid, time.time(), _get_pid_namespace(), _get_start_ticks(pid))
        storage.publish(path, json.dumps(asdict(writer)).encode())

    def renew_heartbeat() -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            # The job's own writes report a full disk or an unreachable server.
            with suppress(Exception):
                write_heartbeat()

    write_heartbeat()
    thread = threading.Thread(target=renew_heartbeat, daemon=True)
    thread.start()
    try:
        yield name
    finally:
        stop_event.set()
        thread.join()
        with suppress(Exception):
            storage.delete([path])


def list_writers(storage: Storage) -> list[Writer]:
    """Return the writer of every heartbeat file in `storage`, including those of jobs that have terminated."""
    writers = []
    for path in storage.list_sizes(WRITERS_DIRECTORY):
        if path.endswith(".json"):
            with suppress(FileNotFoundError):
                writers.append(Writer(**json.loads(storage.read_bytes(path))))
    return writers
