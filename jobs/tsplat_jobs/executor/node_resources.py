"""Describes a node's CPUs, GPUs and memory, and detects those of the local machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}
_GPU_DRIVER_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
"""NVIDIA's driver (two paths), WSL's and AMD's."""


@dataclass(frozen=True)
class Resources:
    """What one task or worker reserves."""

    cpus: int
    gpus: float = 0
    cpu_fraction: float = 1
    """The fraction of `cpus` to reserve. Below 1 only on nodes that have fewer CPUs than GPUs."""

    @property
    def reserved_cpus(self) -> float:
        return self.cpus * self.cpu_fraction

    def __str__(self) -> str:
        return f"{self.cpus} CPU and {self.gpus:g} GPU" if self.gpus else f"{self.cpus} CPU"


@dataclass(frozen=True)
class Node:
    """A running node, or a node type that the autoscaler can start."""

    cpus: int
    gpus: int
    memory: float | None
    """Bytes, or None if unknown."""
    gpu_memory: float | None
    """Bytes on each GPU, or None if unknown."""
    count: int = 1
    gpu_error: str | None = None
    """Why CUDA cannot use the node's GPUs. If set, `gpus` is 0."""

    def count_slots(self, resources: Resources) -> int:
        """Return how many tasks or workers with `resources` fit, over all nodes of this type."""
        slot_count = int(self.cpus / resources.reserved_cpus)
        if resources.gpus:
            slot_count = min(slot_count, int(self.gpus / resources.gpus))
        return self.count * slot_count


def detect_local_node() -> Node:
    """Return the resources that this process may use. A CUDA failure is reported in `gpu_error`, not raised."""
    from tsplat.model.gpus import GpuUnavailableError, get_gpu_memory_sizes

    cpu_count = count_available_cpus()
    try:
        gpu_memory_sizes = get_gpu_memory_sizes()
    except GpuUnavailableError as error:
        return Node(cpu_count, 0, get_memory_limit(), None, gpu_error=str(error))
    return Node(cpu_count, len(gpu_memory_sizes), get_memory_limit(), min(gpu_memory_sizes, default=None))


def count_available_cpus() -> int:
    """Return the number of CPUs that this process may use."""
    import joblib

    # joblib applies the affinity mask and the cgroup quota. Slurm sets those only if the site configures it to.
    cpu_count: int = joblib.cpu_count()
    return min(cpu_count, _get_slurm_integer("CPUS_ON_NODE") or cpu_count)


def has_gpu_driver() -> bool:
    """Return whether the kernel exposes a GPU driver, without importing torch."""
    return any(map(os.path.exists, _GPU_DRIVER_PATHS))


def get_memory_limit(process_directory: Path = Path("/proc/self")) -> int:
    """Return the minimum of physical memory, the cgroup limits and the Slurm allocation, in bytes.

    Args:
        process_directory: The procfs directory whose `cgroup` and `mountinfo` files locate the cgroups.
    """
    slurm_mebibytes = (
        _get_slurm_integer("MEM_PER_NODE")
        or _get_slurm_integer("MEM_PER_CPU") * _get_slurm_integer("CPUS_ON_NODE")
        or _get_slurm_integer("MEM_PER_GPU") * _get_slurm_integer("GPUS_ON_NODE")
    )
    limits = [psutil.virtual_memory().total]
    # --mem=0 requests all of the node's memory.
    if slurm_mebibytes:
        limits.append(slurm_mebibytes * 2**20)
    for path in _find_cgroup_limit_files(process_directory):
        # The file is absent where the memory controller is disabled, and contains "max" where there is no limit.
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _get_slurm_integer(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _find_cgroup_limit_files(process_directory: Path) -> Iterator[Path]:
    """Yield the limit file of the process's memory cgroup and of each ancestor, for cgroup v1 and v2.

    Ray reads only the root cgroup's file, whereas Slurm and systemd set the limit on a nested cgroup.
    """
    try:
        memberships = (process_directory / "cgroup").read_text().splitlines()
        mounts = (process_directory / "mountinfo").read_text().splitlines()
    except OSError:
        return
    cgroup_paths = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = Path(path)
        elif "memory" in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for mount in mounts:
        mount_fields, _, filesystem_fields = mount.partition(" - ")
        mount_root, mount_point = mount_fields.split()[3:5]
        filesystem_type = filesystem_fields.split()[0]
        cgroup_path = cgroup_paths.get(filesystem_type)
        # A container mounts only its own subtree, which starts at mount_root.
        if cgroup_path and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            for directory in (relative_path, *relative_path.parents):
                yield Path(mount_point, directory, _CGROUP_LIMIT_FILES[filesystem_type])
