"""Extraction and training on two real Ray nodes with declared GPUs, and what happens when parts of them fail."""

import logging
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import fsspec
import psutil
import pytest
from moto.server import ThreadedMotoServer

from conftest import Command
from tiny import add_dataset, assert_same_cache, fill_cache, make_random_items, save_model
from tsplat.catalog import Catalog
from tsplat.catalog.records import ShardRecord
from tsplat.io.storage import Storage
from tsplat.workspace import Workspace
from tsplat_jobs.executor.ray_executor import GPU_MEMORY_RESOURCE
from tsplat_jobs.executor.ray_startup import restrict_to_loopback
from tsplat_jobs.extract import plan, runner

pytestmark = pytest.mark.cluster

SHARD_TOKENS = 150
NODE = {"num_cpus": 2, "num_gpus": 2, "resources": {GPU_MEMORY_RESOURCE: 48}, "object_store_memory": 10**8}


class S3Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as port_socket:
            self.port = port_socket.getsockname()[1]
        self.start()

    def start(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def stop(self):
        self.server.stop()
        self.server._server.server_close()


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = S3Server()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        fsspec.filesystem("s3").mkdir("bucket")
        yield server
    server.stop()


@pytest.fixture(scope="module")
def nodes(s3):
    with restrict_to_loopback(), pytest.MonkeyPatch.context() as patch:
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
        cluster.add_node(**NODE)
        patch.setenv("RAY_ADDRESS", cluster.address)
        patch.setattr(plan, "_SHARD_TOKENS", SHARD_TOKENS)
        patch.setattr(runner, "_FLUSH_FRACTION", 0)
        yield cluster
        cluster.shutdown()


def add_items(workspace):
    add_dataset(workspace, "mine", train=make_random_items(40, 1), test=make_random_items(60, 2))
    return Command(workspace, executor="ray")


@pytest.fixture(scope="module")
def reference(llama, tmp_path_factory):
    workspace = add_items(Workspace(tmp_path_factory.mktemp("reference"), create=True)).workspace
    fill_cache(workspace, llama, "mine")
    return workspace


@pytest.fixture
def extract(llama):
    return ("extract", "--models", llama, "--datasets", "mine", "--dtype", "float32", "--workers", 1)


def inject_faults(monkeypatch, faults):
    """Run `faults[n]` once the n-th shard is published."""
    publish, shard_numbers = Catalog.publish, iter(range(1, 1000))

    def publish_then_inject_fault(self, records, **options):
        publish(self, records, **options)
        if isinstance(records[0], ShardRecord) and (fault := faults.pop(next(shard_numbers), None)):
            fault(records[0])

    monkeypatch.setattr(Catalog, "publish", publish_then_inject_fault)


def assert_cache_complete(tsplat, reference, llama, expect_no_duplicates=True):
    assert_same_cache(tsplat.workspace, reference, llama, "mine")
    assert tsplat.query_rows("SELECT count(*), count(DISTINCT item_id) FROM cached_items") == [(100, 100)]
    if expect_no_duplicates:
        assert tsplat.query_rows("SELECT sum(len(item_ids)) FROM shard_records") == [(100,)]


def start_driver(arguments, workspace, prelude=""):
    code = f"""
from tsplat_jobs.cli.main import run_program
from tsplat_jobs.extract import plan, runner
plan._SHARD_TOKENS, runner._FLUSH_FRACTION = {SHARD_TOKENS}, 0
{prelude}
run_program()
"""
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments), "--workspace", workspace.location])


def test_the_three_presets_extract_and_train_across_nodes(nodes, workspace):
    tsplat, root = add_items(workspace), Path(workspace.location)
    presets = {"llama-3.1-8b": "llama", "qwen2.5-14b": "qwen2", "qwen3-30b-a3b": "qwen3_moe"}
    for architecture in presets.values():
        save_model(architecture, root / architecture)
    (root / "tsplat.toml").write_text(
        "[models]\n" + "".join(f'"{preset}" = "{architecture_name}"\n' for preset, architecture_name in presets.items())
    )
    add_dataset(workspace, "long", test=make_random_items(250, 3))

    tsplat("extract", "--models", "all", "--datasets", "mine,long", "--gpus", 2)
    assert tsplat.query_rows("SELECT DISTINCT model, complete, dtype FROM extractions ORDER BY 1") == [
        (name, True, "bfloat16") for name in presets
    ]
    assert tsplat.query_rows("SELECT DISTINCT list_sort(gpu_ids) FROM shards") == [(["0", "1"],)]
    used_node_ids = {node_id for (node_id,) in tsplat.query_rows("SELECT node_id FROM shards")}
    assert used_node_ids == {node.node_id for node in nodes.list_all_nodes()}

    methods = ("--methods", "likelihood,three-stream", "--seeds", 0, "--epochs", 1)
    tsplat("train-grid", "--models", "all", "--donors", "mine", "--targets", "mine", *methods)
    assert tsplat.query_rows("SELECT model, count(*) FROM results GROUP BY 1 ORDER BY 1") == [
        (name, 2) for name in presets
    ]


def test_an_unsatisfiable_job_is_rejected_before_extraction(nodes, workspace, extract, monkeypatch):
    tsplat = add_items(workspace)
    assert "needs 1 CPU and 3 GPU on one node" in tsplat(*extract, "--gpus", 3, code=1)
    with monkeypatch.context() as patch:
        patch.setattr("tsplat_jobs.executor.context.get_code_version", lambda: "0.0.1+other")
        assert tsplat(*extract, code=1).count("but the job was started with 0.0.1+other") == 2
    # The nodes read the default heartbeat directory, which has no heartbeat of this job.
    monkeypatch.setattr("tsplat.io.heartbeat.WRITERS_DIRECTORY", "elsewhere")
    assert tsplat(*extract, code=1).count("cannot see the workspace") == 2
    assert not tsplat.query_rows("FROM extractions")


def test_extraction_completes_after_an_actor_is_killed_and_a_node_is_removed(
    nodes, workspace, extract, reference, llama, monkeypatch
):
    def kill_actors(record, processes=None):
        for process in processes or psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::PoolActor"):
                    process.kill()

    # Only these nodes have three GPUs, so the actor is always on one of them.
    large_nodes = {node.node_id: node for node in (nodes.add_node(**NODE | {"num_gpus": 3}) for _ in range(2))}

    def remove_node(record):
        # On one machine, an actor runs briefly after its node is removed, and could finish this small job.
        # List the processes first: after the removal, the actor is not a descendant of this process.
        processes = psutil.Process().children(recursive=True)
        nodes.remove_node(large_nodes.pop(record.node_id), allow_graceful=False)
        kill_actors(record, processes)

    faults = {2: kill_actors, 6: remove_node}
    inject_faults(monkeypatch, faults)
    tsplat = add_items(workspace)
    tsplat(*extract, "--gpus", 3)
    assert not faults and tsplat.err.count("Lost an actor") >= 2
    assert tsplat.query_rows("SELECT arg_max(node_id, record_id) FROM shards") == [(*large_nodes,)]
    nodes.remove_node(*large_nodes.values())
    assert_cache_complete(tsplat, reference, llama)


def test_a_killed_driver_is_resumed_by_other_workers(nodes, workspace, extract, reference, llama):
    tsplat = add_items(workspace)
    prelude = """
import os, ray
from tsplat_jobs.executor.ray_pools import PoolScheduler
dispatch_inputs = PoolScheduler._dispatch_inputs
def dispatch_then_kill_driver(self, state):
    dispatch_inputs(self, state)
    if self._calls and len(self._context.storage.list_sizes("catalog/shard_records")) > 3:
        ray.wait([call.completed() for call in self._calls])
        os.kill(os.getpid(), 9)
PoolScheduler._dispatch_inputs = dispatch_then_kill_driver
"""
    assert start_driver(extract, workspace, prelude).wait() == -signal.SIGKILL
    assert "unfinished" in tsplat("status") and "Died" in tsplat.out
    assert "tsplat extract" in tsplat("train-grid", "--donors", "mine", "--targets", "mine", code=1)
    tsplat("remove", "--leftovers", "--yes")
    remaining_shard_paths = {"/".join(path.split("/")[:3]) for path in workspace.storage.list_sizes("activations")}
    assert ".zarr" in tsplat.out and remaining_shard_paths == {
        path for (path,) in tsplat.query_rows("SELECT path FROM shards")
    }
    tsplat(*extract[:-1], 2)
    assert_cache_complete(tsplat, reference, llama)


def test_concurrent_identical_extractions_complete_while_a_connection_reads(
    nodes, workspace, extract, reference, llama
):
    tsplat, connection = add_items(workspace), workspace.connect()
    drivers = [start_driver(extract, workspace) for _ in range(2)]
    item_counts = [0]
    while any(process.poll() is None for process in drivers):
        item_counts.append(connection.sql("SELECT count(*) FROM cached_items").fetchall()[0][0])
        threading.Event().wait(0.3)
    assert (
        [process.returncode for process in drivers] == [0, 0]
        and item_counts == sorted(item_counts)
        and item_counts[-1] == 100
    )
    assert_cache_complete(tsplat, reference, llama, expect_no_duplicates=False)


def test_a_full_disk_stops_with_a_message_and_a_rerun_finishes(nodes, tmp_path, extract, reference, llama, monkeypatch):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk")
    try:
        tsplat = add_items(Workspace(tmp_path / "workspace", create=True))

        def fill_disk(record):
            with suppress(OSError):
                (tmp_path / "filler").write_bytes(bytes(2**23))

        inject_faults(monkeypatch, {3: fill_disk})
        assert "No space left" in tsplat(*extract, code=1)
        assert "--keep-tokens answer would need" in tsplat(*extract, code=1)
        (tmp_path / "filler").unlink()
        tsplat(*extract)
        assert_cache_complete(tsplat, reference, llama)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_extraction_to_s3_completes_after_a_server_restart(nodes, s3, tmp_path, extract, reference, llama, monkeypatch):
    def restart_server(record):
        s3.stop()
        threading.Timer(1, s3.start).start()

    tsplat = add_items(Workspace("s3://bucket/workspace", create=True))
    inject_faults(monkeypatch, faults := {2: restart_server})
    tsplat(*extract)
    assert not faults
    assert_cache_complete(tsplat, reference, llama)

    train_command = ("train-grid", "--methods", "direction", "--donors", "mine", "--targets", "mine", "--seeds", 0)
    tsplat(*train_command, "--epochs", 2, "--scratch", tmp_path / "scratch", "--scratch-gb", 0.0002)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "scratch").rglob("*.copy")) <= 200_000
    assert tsplat.query_rows("SELECT n_train, n_items FROM results") == [(36, 60)]
    assert "0 corrupt" in tsplat("verify")

    # A copied workspace is independent: removing the original's cache does not affect it.
    fsspec.filesystem("s3").get("bucket/workspace", str(tmp_path / "copy"), recursive=True)
    tsplat("remove", llama, "--yes")
    assert (
        not Storage("s3://bucket/workspace").list_sizes("activations") and len(tsplat.query_rows("FROM results")) == 1
    )
    assert_same_cache(Workspace(tmp_path / "copy"), reference, llama, "mine")
