"""Whether a writer is alive, which determines whether `remove --leftovers` may delete its files."""

import json
import os
import platform
import subprocess
import sys
import time

import pytest

from tsplat.io.heartbeat import list_writers, maintain_heartbeat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="process identity comes from procfs")

UNUSED_PID = 2**22 + 1
EXPIRED_SECONDS = 3600


def write_heartbeat(storage, fields, age_seconds):
    storage.publish("writers/other.json", json.dumps(fields | {"last_beat": time.time() - age_seconds}).encode())


@pytest.mark.parametrize(
    ("changes", "age_seconds", "expected"),
    [
        pytest.param({}, EXPIRED_SECONDS, True, id="suspended"),
        pytest.param({"pid": UNUSED_PID}, 0, False, id="exited"),
        pytest.param({"start_ticks": -1}, EXPIRED_SECONDS, False, id="reused-pid"),
        pytest.param({"pid_namespace": "other", "pid": UNUSED_PID}, 0, True, id="live-in-another-container"),
        pytest.param({"pid_namespace": "other"}, EXPIRED_SECONDS, False, id="dead-in-another-container"),
        pytest.param({"host": "other", "pid": UNUSED_PID}, 0, True, id="live-on-another-host"),
    ],
)
def test_a_pid_is_checked_only_in_its_own_namespace(workspace, changes, age_seconds, expected):
    with maintain_heartbeat(workspace.storage, "extract") as name:
        fields = json.loads(workspace.storage.read_bytes(f"writers/{name}.json"))
    write_heartbeat(workspace.storage, fields | changes, age_seconds)
    assert [writer.is_alive for writer in list_writers(workspace.storage)] == [expected]


@pytest.mark.parametrize(("pid", "age_seconds", "expected"), [(UNUSED_PID, 0, True), (1, EXPIRED_SECONDS, False)])
def test_a_format_1_heartbeat_expires_by_age(workspace, pid, age_seconds, expected):
    fields = {"name": "other", "job": "extract", "host": platform.node(), "pid": pid}
    write_heartbeat(workspace.storage, fields, age_seconds)
    assert [writer.is_alive for writer in list_writers(workspace.storage)] == [expected]


def test_a_live_writer_is_alive_when_seen_from_another_pid_namespace(workspace):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs to create a PID namespace")
    code = (
        "import sys; from tsplat.io.storage import Storage; from tsplat.io.heartbeat import list_writers; "
        "print([(writer.pid, writer.is_alive) for writer in list_writers(Storage(sys.argv[1]))])"
    )
    with maintain_heartbeat(workspace.storage, "extract"):
        output = subprocess.check_output([*unshare, sys.executable, "-c", code, workspace.location], text=True)
    assert output.strip() == str([(os.getpid(), True)])
