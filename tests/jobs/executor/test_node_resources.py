"""Memory and CPU limits of the local machine, and GPUs that CUDA cannot use."""

import os

import psutil
import pytest
import torch

from tiny import add_dataset, make_random_items
from tsplat.errors import TsplatError
from tsplat.model.resolution import Model
from tsplat_jobs.executor.node_resources import get_memory_limit
from tsplat_jobs.executor.placement import plan_placement
from tsplat_jobs.executor.ray_executor import RayExecutor

MEBIBYTE = 2**20
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def clear_slurm_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SLURM_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("filesystem", "membership", "mount_root", "limits", "expected"),
    [
        ("cgroup2", "0::/job/step", "/", {"job/memory.max": 5000, "job/step/memory.max": "max"}, 5000),
        ("cgroup2", "0::/job/step", "/", {"job/memory.max": 5000, "job/step/memory.max": 3000}, 3000),
        ("cgroup2", "0::/", "/", {"memory.max": 7000}, 7000),
        ("cgroup2", "0::/job", "/", {"job/memory.max": "max", "other/memory.max": 1000}, None),
        ("cgroup", "5:cpu:/other\n4:memory:/job/step\n0::/", "/", {"job/memory.limit_in_bytes": 6000}, 6000),
        ("cgroup", "4:memory:/docker/id/job", "/docker/id", {"job/memory.limit_in_bytes": 2000}, 2000),
        ("cgroup", "4:memory:/", "/", {"memory.limit_in_bytes": V1_UNLIMITED}, None),
    ],
)
def test_memory_limit_is_the_minimum_over_cgroup_ancestors(
    tmp_path, filesystem, membership, mount_root, limits, expected
):
    mount_point = tmp_path / "mount"
    for name, limit in limits.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        f"40 22 0:36 {mount_root} {mount_point} rw shared:9 - {filesystem} cgroup rw,memory\n"
    )
    assert get_memory_limit(tmp_path) == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("variables", "expected_mebibytes"),
    [
        ({"MEM_PER_NODE": 100}, 100),
        ({"MEM_PER_CPU": 30, "CPUS_ON_NODE": 4}, 120),
        ({"MEM_PER_GPU": 70, "GPUS_ON_NODE": 2, "CPUS_ON_NODE": 4}, 140),
        ({"MEM_PER_NODE": 0}, None),
    ],
)
def test_memory_limit_follows_the_slurm_allocation(tmp_path, monkeypatch, variables, expected_mebibytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    expected = expected_mebibytes * MEBIBYTE if expected_mebibytes else psutil.virtual_memory().total
    assert get_memory_limit(tmp_path) == expected


def test_placement_stays_within_the_slurm_allocation(monkeypatch, llama):
    monkeypatch.setattr(Model, "n_parameters", 1e8)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert plan_placement(Model.find(llama), "float32", RayExecutor(), gpus=0).resources.cpus == 1
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(TsplatError, match=r"needs 440\.0 MB of memory .* has 104\.9 MB"):
        plan_placement(Model.find(llama), "float32", RayExecutor(), gpus=0)


def test_an_old_driver_stops_extraction_unless_the_cpu_is_requested(tsplat, llama, monkeypatch, caplog):
    def fail_initialization(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    # NVML lists the GPU, and the CUDA runtime rejects the driver.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", fail_initialization)
    add_dataset(tsplat.workspace, "mine", train=make_random_items(20, 1), test=make_random_items(5, 2))
    extract_command = ("extract", "--models", llama, "--datasets", "mine")
    for options in ((), ("--gpus", 1)):
        message = tsplat(*extract_command, *options, code=1)
        assert "too old (found version 12040)" in message and "--gpus 0" in message
    assert not tsplat.query_rows("FROM extractions")

    with RayExecutor() as executor:
        tsplat.executor = "ray"
        assert "GPU" not in executor.ray.cluster_resources()
        tsplat(*extract_command, "--gpus", 0)
        assert tsplat.query_rows("SELECT DISTINCT complete, dtype FROM extractions") == [(True, "float32")]
        assert "too old" not in caplog.text

        tsplat("train-grid", "--methods", "probe", "--donors", "mine", "--targets", "mine", "--seeds", 0)
    (warning,) = (message for message in caplog.messages if "too old" in message)
    assert warning.startswith("Training and scoring use the CPU")
    assert tsplat.query_rows("SELECT n_items FROM results") == [(5,)]
