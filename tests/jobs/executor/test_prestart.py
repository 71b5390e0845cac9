"""Workers that start before the driver has imported torch, and the command's exit."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from tsplat_jobs.executor import ray_executor, ray_pools
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Placement, WorkerPool
from tsplat_jobs.executor.node_resources import Node, Resources
from tsplat_jobs.executor.ray_executor import RayExecutor

PRELOADED_MODULE = "wave"


@pytest.fixture
def prestart(monkeypatch):
    """Call a method as a driver does that has not imported torch, on a machine with 2 CPUs and no GPU driver."""
    monkeypatch.setattr(ray_executor, "count_available_cpus", lambda: 2)
    monkeypatch.setattr(ray_executor, "has_gpu_driver", lambda: False)
    monkeypatch.setattr(ray_executor, "detect_local_node", lambda: Node(2, 0, None, None))

    def call_without_torch(method, *arguments):
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "torch")
            method(*arguments)

    return call_without_torch


def test_a_prestarted_actor_has_the_users_proxy_and_serves_a_pool_with_its_options(prestart, monkeypatch):
    def inspect_worker(value):
        return PRELOADED_MODULE in sys.modules, os.environ["https_proxy"]

    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    pool = WorkerPool("pool", lambda resources: inspect_worker, [0], Placement(Resources(2), 1), concurrency=2)
    with RayExecutor() as executor:
        prestart(executor.prestart_pool_worker, [PRELOADED_MODULE, "no_such_module"], 2)
        values = [result.value for results in executor.run_pools(JobContext(), [pool]) for result in results]
    assert values == [(True, "http://127.0.0.1:1")]


def test_a_prestarted_actor_with_other_options_is_killed(monkeypatch):
    ray, actor = Mock(), object()
    monkeypatch.setattr(ray_pools, "receive_event", Mock(side_effect=KeyboardInterrupt))
    pool = WorkerPool("pool", print, [0], Placement(Resources(1), 1), concurrency=2)
    scheduler = ray_pools.PoolScheduler(ray, Mock(), JobContext(), {ray_pools.ActorOptions(Resources(2), 2): actor})
    with pytest.raises(KeyboardInterrupt):
        next(scheduler.run_pools([pool]))
    ray.kill.assert_any_call(actor)
    ray.remote().options.assert_called_once_with(num_cpus=1, num_gpus=0, max_concurrency=2)


def test_ray_restarts_with_the_gpus_of_an_unrecognized_driver(prestart, monkeypatch):
    events = []

    @contextmanager
    def record_start(node):
        events.append(f"start with {node.gpus} GPU")
        yield Mock()
        events.append("stop")

    monkeypatch.setattr(ray_executor, "start_private_ray", record_start)
    monkeypatch.setattr(ray_executor, "detect_local_node", lambda: Node(2, 1, None, 48e9))
    with RayExecutor() as executor:
        prestart(executor.prestart_task_worker, [])
        assert executor.ray
    assert events == ["start with 0 GPU", "stop", "start with 1 GPU", "stop"]


@pytest.mark.parametrize(("statement", "expected_code"), [("sys.exit(0)", 0), ("sys.exit(2)", 2), ("1 / 0", 1)])
def test_the_program_keeps_its_exit_code_output_and_exit_handlers(statement, expected_code):
    program = f"""
import atexit, sys
from tsplat_jobs.cli import main
def run_command():
    atexit.register(print, "handler", end="")
    print("output")
    {statement}
main.main = run_command
main.run_program()
"""
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (process.returncode, process.stdout) == (expected_code, "output\nhandler")
