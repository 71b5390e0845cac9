"""Kills an extraction's driver or one of its actors at seeded random times, reruns it, and checks the cache.

Two workspaces at a time are filled on one private Ray cluster. A complete workspace is replaced by a new one.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny import add_dataset, assert_same_cache, fill_cache, make_random_items, save_model
from tsplat.catalog.records import ShardRecord
from tsplat.workspace import Workspace
from tsplat_jobs.cli import main as cli
from tsplat_jobs.executor.ray_startup import restrict_to_loopback
from tsplat_jobs.extract import plan, runner, worker

_CONCURRENT_WORKSPACES = 2
_TRAIN_ITEM_COUNT = 300
_TEST_ITEM_COUNT = 900
_PID_FILE = "actor.pid"
_LOG_FILE = "commands.log"


def create_workspace(root: str) -> Workspace:
    workspace = Workspace(tempfile.mkdtemp(dir=root), create=True)
    add_dataset(
        workspace, "mine", train=make_random_items(_TRAIN_ITEM_COUNT, 1), test=make_random_items(_TEST_ITEM_COUNT, 2)
    )
    return workspace


def run_command(location: str, *arguments: str) -> None:
    """Run `tsplat` with small shards that are published immediately, so that most kills interrupt a write."""
    plan._SHARD_TOKENS = 100
    runner._FLUSH_FRACTION = 0
    pid_path = Path(location, _PID_FILE)

    def create_worker_and_write_pid(*worker_arguments: object) -> object:
        # This runs in the actor, where `worker.create_worker` is not patched.
        extract_shard = worker.create_worker(*worker_arguments)
        pid_path.write_text(str(os.getpid()))
        return extract_shard

    worker.create_worker = create_worker_and_write_pid
    sys.stdout = sys.stderr = Path(location, _LOG_FILE).open("a")  # noqa: SIM115
    sys.argv = ["tsplat", *arguments, "--workspace", location]
    cli.main()


def start_command(workspace: Workspace, *arguments: str) -> multiprocessing.Process:
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=run_command, args=(workspace.location, *arguments))
    process.start()
    return process


def check_cache(workspace: Workspace, reference: Workspace, model: str) -> None:
    """Assert that the cache equals that of `reference`, with no duplicate items and no orphaned files."""
    assert_same_cache(workspace, reference, model, "mine")
    shards = workspace.catalog.select(ShardRecord, "FROM shard_records")
    item_count, expected_count = sum(len(shard.item_ids) for shard in shards), _TRAIN_ITEM_COUNT + _TEST_ITEM_COUNT
    assert item_count == expected_count, f"Expected {expected_count} items in published shards, got {item_count}."
    directories = {"/".join(path.split("/")[:3]) for path in workspace.storage.list_sizes("activations")}
    assert directories == {shard.path for shard in shards}, "Shard directories differ from the shard records."


def run_kill_loop(
    seed: int, kill_count: int, root: str, model: str, address: str, reference: Workspace
) -> Counter[str]:
    """Fill workspaces until `kill_count` processes have been killed. Return the counts of kills and of caches."""
    rng = random.Random(seed)
    kill_counts: Counter[str] = Counter()
    cache_count = 0
    extract_arguments = ("extract", "--models", model, "--datasets", "mine", "--address", address)
    extract_arguments += ("--workers", "1", "--dtype", "float32")
    while kill_counts.total() < kill_count:
        workspace = create_workspace(root)
        pid_path = Path(workspace.location, _PID_FILE)
        driver = start_command(workspace, *extract_arguments)
        while driver.is_alive() and kill_counts.total() < kill_count:
            while driver.is_alive() and not (pid_path.exists() and pid_path.read_text()):
                time.sleep(0.02)
            driver.join(rng.uniform(0, 1))
            if not driver.is_alive():
                break
            pids = {"driver": driver.pid, "actor": int(pid_path.read_text())}
            role = rng.choice(list(pids))
            pid_path.unlink()
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pids[role]).kill()
                kill_counts[role] += 1
            if role == "driver":
                driver.join()
                driver = start_command(workspace, *extract_arguments)
        driver.join()
        cleanup_process = start_command(workspace, "remove", "--leftovers", "--yes")
        cleanup_process.join()
        assert driver.exitcode == cleanup_process.exitcode == 0, Path(workspace.location, _LOG_FILE).read_text()[-2000:]
        check_cache(workspace, reference, model)
        cache_count += 1
    return kill_counts + Counter({"complete caches": cache_count})


if __name__ == "__main__":
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("--kills", type=int, default=100)
    kills_per_loop = argument_parser.parse_args().kills // _CONCURRENT_WORKSPACES
    with (
        tempfile.TemporaryDirectory() as root,
        restrict_to_loopback(),
        ThreadPoolExecutor(_CONCURRENT_WORKSPACES) as pool,
    ):
        from ray.cluster_utils import Cluster

        multiprocessing.set_forkserver_preload(
            ["tsplat_jobs.extract.worker", "tsplat_jobs.extract.job", "transformers.models.llama.modeling_llama"]
        )
        model, reference = save_model("llama", f"{root}/model"), create_workspace(root)
        fill_cache(reference, model, "mine", shard_items=200)
        node_arguments = {
            "num_cpus": _CONCURRENT_WORKSPACES,
            "num_gpus": _CONCURRENT_WORKSPACES,
            "include_dashboard": False,
            "object_store_memory": 10**8,
        }
        cluster = Cluster(initialize_head=True, head_node_args=node_arguments)
        try:
            futures = [
                pool.submit(run_kill_loop, seed, kills_per_loop, root, model, cluster.address, reference)
                for seed in range(_CONCURRENT_WORKSPACES)
            ]
            print(dict(sum((future.result() for future in futures), Counter())))
        finally:
            cluster.shutdown()
