"""What a job on a private Ray connects to, and how it stops."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from sockets import is_loopback
from tiny import add_dataset, make_random_items


def test_a_local_run_uses_only_loopback_and_sigint_stops_all_its_processes(tsplat, llama):
    workspace, token = tsplat.workspace, "hf_madeUpSecretToken"
    add_dataset(workspace, "mine", test=make_random_items(3000))
    # A shell's background job, which a test run may be, starts with Ctrl-C ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += "from tsplat_jobs.extract import plan; plan._SHARD_TOKENS = 20; import tsplat_jobs.__main__"
    arguments = ["extract", "--models", llama, "--datasets", "mine", "--workspace", workspace.location]
    job = psutil.Popen(
        [sys.executable, "-c", code, *arguments],
        env=os.environ | {"HF_TOKEN": token},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    processes, addresses = {job}, set()
    while len(workspace.storage.list_sizes("catalog/shard_records")) < 4:
        assert job.poll() is None, job.communicate()[0]
        processes.update(job.children(recursive=True))
        for process in processes:
            with suppress(psutil.Error):
                addresses.update(
                    address
                    for connection in process.net_connections()
                    for address in (connection.laddr, connection.raddr)
                    if address
                )
        time.sleep(0.2)
    assert "Running: extract" in tsplat("status") and "in use" in tsplat("remove", llama, "--yes", code=1)
    os.killpg(job.pid, signal.SIGINT)
    output = job.communicate(timeout=60)[0].decode()

    assert len(addresses) > 5 and all(map(is_loopback, addresses)), addresses
    assert job.returncode and "Traceback" not in output and token not in output
    running_processes = psutil.wait_procs(processes - {job}, timeout=20)[1]
    assert not [process for process in running_processes if process.status() != psutil.STATUS_ZOMBIE]
    assert "unfinished" in tsplat("status") and "Running" not in tsplat.out
    for (view,) in tsplat.query_rows("SHOW TABLES"):
        assert token not in str(tsplat.query_rows(f"FROM {view}"))
