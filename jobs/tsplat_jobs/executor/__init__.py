"""Runs a job's units of work: on Ray, or in the calling process. Ray is imported only when work is submitted to it."""

from typing import Literal

from tsplat.errors import ConfigurationError
from tsplat_jobs.executor.interface import Executor
from tsplat_jobs.executor.local import LocalExecutor
from tsplat_jobs.executor.ray_executor import RayExecutor

ExecutorName = Literal["ray", "local"]


def create_executor(name: ExecutorName, address: str | None = None) -> Executor:
    """Return an executor, to be used in a `with` block.

    Args:
        name: "ray" or "local".
        address: A Ray cluster to join. None starts a private Ray instance on this machine.
    """
    if name == "ray":
        return RayExecutor(address)
    if address:
        raise ConfigurationError(f"address: {address!r} names a Ray cluster, but executor is 'local'.")
    return LocalExecutor()
