"""Starts a private Ray instance on loopback, or connects to an existing cluster."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from tsplat.errors import TsplatError
from tsplat_jobs.executor.node_resources import Node

_CLOSED_PORT = "http://127.0.0.1:9"
_PROXY_SETTINGS = {"http_proxy": _CLOSED_PORT, "https_proxy": _CLOSED_PORT, "no_proxy": "127.0.0.1,localhost"}
_USER_PROXIES_VARIABLE = "TSPLAT_USER_PROXIES"
_RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_LOGGING_OPTIONS = {"logging_level": "ERROR", "log_to_driver": False}
_MONITOR_SCRIPT = "ray/autoscaler/*/monitor.py"
WORKER_SETTINGS = {
    # glibc otherwise returns each large tensor to the kernel, and the next one incurs a fault for every page.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # glibc's small-block caches prevent freed blocks from coalescing, so a long job's heap would grow.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}

# The longest socket path below Ray's temporary directory, and the portable limit on an AF_UNIX path in bytes.
_SOCKET_SUFFIX = "/session_YYYY-MM-DD_hh-mm-ss_ffffff_4194304/sockets/plasma_store"
_MAX_SOCKET_PATH_LENGTH = 103


@contextmanager
def _override_environment(settings: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def restrict_to_loopback() -> Iterator[dict[str, str]]:
    """Make Ray processes started in the block listen on loopback, and send their metadata probes to a closed port.

    Yields:
        The user's own proxy settings, for the workers.

    Raises:
        TsplatError: Ray was already imported without the loopback setting.
    """
    user_proxies = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _PROXY_SETTINGS}
    # Ray reads this once, on import, so it is not restored afterward.
    os.environ.update(_RAY_SETTINGS, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with _override_environment(_PROXY_SETTINGS):
        from ray._private import ray_constants

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise TsplatError(
                "Ray was imported before tsplat could keep it to this machine. Import it later, "
                "or set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 first."
            )
        yield user_proxies


def restore_user_proxies() -> None:
    """In a private Ray's worker, replace the closed port with the user's proxy settings. Elsewhere, do nothing."""
    os.environ.update(json.loads(os.environ.pop(_USER_PROXIES_VARIABLE, "{}")))


@contextmanager
def _shorten_temp_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a short symbolic link to it if Ray's socket paths below it would be too long."""
    if len(os.fsencode(directory)) + len(_SOCKET_SUFFIX) <= _MAX_SOCKET_PATH_LENGTH:
        yield directory
        return
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="tsplat-", dir="/tmp") as link_directory:
        link = Path(link_directory, "ray")
        link.symlink_to(directory)
        yield link


def _kill_autoscaler_monitor(previous_children: Collection[psutil.Process]) -> None:
    """Kill the monitor that `ray.init` started, which has no nodes to manage on a private instance.

    `ray.shutdown` would wait a second for it, while it tries to report its termination to the stopped GCS.
    """
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if process not in previous_children and any(
                Path(argument).match(_MONITOR_SCRIPT) for argument in process.cmdline()
            ):
                process.kill()


@contextmanager
def start_private_ray(node: Node) -> Iterator[Any]:
    """Run a Ray instance with the CPUs and GPUs of `node` until the block ends. Yields the `ray` module."""
    with ExitStack() as stack:
        # Workers inherit these variables. With `runtime_env`, each would start Python and import Ray twice.
        with (
            restrict_to_loopback() as user_proxies,
            _override_environment(WORKER_SETTINGS | {_USER_PROXIES_VARIABLE: json.dumps(user_proxies)}),
        ):
            import ray
            from ray._common.utils import get_default_ray_temp_dir

            temp_directory = stack.enter_context(_shorten_temp_directory(Path(get_default_ray_temp_dir()).absolute()))
            stack.callback(ray.shutdown)
            previous_children = psutil.Process().children()
            ray.init(
                "local",
                include_dashboard=False,
                num_cpus=node.cpus,
                num_gpus=node.gpus,
                # States never pass through Ray, only items and token ids.
                object_store_memory=2**29,
                _temp_dir=str(temp_directory),
                # Ray would prestart a worker for each CPU, and most jobs use far fewer.
                _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
                **_LOGGING_OPTIONS,
            )
            _kill_autoscaler_monitor(previous_children)
        yield ray


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    """Maintain a connection to the cluster at `address` until the block ends. Yields the `ray` module.

    Raises:
        TsplatError: The connection failed.
    """
    os.environ.update(_RAY_SETTINGS)
    import ray

    # Ray reads this setting on import. With it, the driver would advertise an address that other nodes cannot reach.
    is_restricted = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    if is_restricted and not address.startswith(("auto", "127.0.0.1:", "localhost:")):
        raise TsplatError(
            f"Cannot join {address}: Ray is restricted to loopback in this process, as after a job on a private Ray. "
            "Start a new process or kernel."
        )
    # `ray up` starts every node with PYTHONWARNINGS=ignore, which would discard warnings before they are forwarded.
    environment = WORKER_SETTINGS | {"PYTHONWARNINGS": ""}
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, runtime_env={"env_vars": environment}, **_LOGGING_OPTIONS)
        except (ConnectionError, ValueError) as error:
            raise TsplatError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield ray
