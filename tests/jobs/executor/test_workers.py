"""The processes that Ray starts for tsplat."""

import ctypes
import logging
import os
import platform
import time
import warnings
from functools import partial

import pytest

from tsplat_jobs.executor import create_executor
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Task
from tsplat_jobs.executor.ray_executor import RayExecutor
from tsplat_jobs.progress import report_progress_to


def run_tasks(executor, functions):
    results = executor.run_tasks(JobContext(), "Testing", [Task(function) for function in functions])
    return [(result.value, result.error) for result in sorted(results, key=lambda result: result.index)]


def test_each_warning_from_tasks_is_logged_once_in_the_driver(ray, caplog):
    def emit_warnings(index, context, report_fraction):
        warnings.warn("Triton failed", stacklevel=1)
        logging.getLogger("tsplat.example").warning("logged by %s", "every task")
        logging.getLogger("tsplat.example").info("below the threshold")
        if index == 2:
            warnings.warn("before the failure", RuntimeWarning, stacklevel=1)
            raise ValueError("invalid input")
        return index

    with RayExecutor() as executor:
        for _ in range(2):
            results = run_tasks(executor, [partial(emit_warnings, index) for index in range(3)])
            assert results == [(0, None), (1, None), (None, "ValueError: invalid input")]
    records = [record for record in caplog.records if record.name.startswith("tsplat")]
    assert sorted((record.levelname, record.getMessage()) for record in records) == [
        ("WARNING", message) for message in ("Triton failed", "before the failure", "logged by every task")
    ]


def test_a_task_is_retried_after_a_process_crash_but_not_after_an_exception(ray, tmp_path):
    def crash_first_attempt(context, report_fraction):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return "finished"

    def raise_error(context, report_fraction):
        with (tmp_path / "attempts").open("a") as file:
            file.write("x")
        raise ValueError("invalid input")

    with RayExecutor() as executor:
        results = run_tasks(executor, [crash_first_attempt, raise_error])
    assert results == [("finished", None), (None, "ValueError: invalid input")]
    assert (tmp_path / "attempts").read_text() == "x"


@pytest.mark.parametrize("executor_name", ["ray", "local"])
def test_progress_arrives_while_a_task_runs(ray, tmp_path, executor_name):
    def wait_for_driver(context, report_fraction):
        report_fraction(0.25)
        deadline = time.monotonic() + 60
        while not (tmp_path / "0.25").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return (tmp_path / "0.25").exists()

    def acknowledge_progress(progress):
        (tmp_path / str(progress.completed)).touch()

    with report_progress_to(acknowledge_progress), create_executor(executor_name) as executor:
        assert run_tasks(executor, [wait_for_driver]) == [(True, None)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_workers_heap_merges_freed_blocks_and_keeps_large_ones(ray):
    def inspect_heap():
        class Usage(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_int * 10)]

        libc = ctypes.CDLL(None)
        libc.mallinfo.restype, libc.malloc.restype, libc.free.argtypes = Usage, ctypes.c_void_p, [ctypes.c_void_p]
        blocks = [libc.malloc(size) for size in [2**26] + [32] * 100]
        for block in blocks[1:]:
            libc.free(block)
        _, _, unmerged_count, mapped_count, *_ = libc.mallinfo().counts
        libc.free(blocks[0])
        return unmerged_count, mapped_count

    # glibc reads its settings only as a process starts, so check the heap instead of `os.environ`.
    assert ray.get(ray.remote(inspect_heap).remote()) == (0, 0)
