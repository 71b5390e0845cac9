"""Discovers the worker node types that a cluster's autoscaler can start."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tsplat.errors import TsplatError

HEAD_NODE_RESOURCE = "node:__internal_head__"
"""The resource that Ray assigns to the head node only."""

_UNLIMITED_NODE_COUNT = 10**6


@dataclass(frozen=True)
class NodeType:
    """A worker node type of the autoscaler."""

    resources: Mapping[str, float]
    """The Ray resources of one node."""
    max_count: int
    """The maximum number of nodes, including those that are running."""


def discover_node_types(ray: Any) -> list[NodeType]:
    """Return the node types with CPUs that the autoscaler can start. The list is empty for a fixed-size cluster.

    Args:
        ray: The `ray` module, connected to the cluster.

    Raises:
        TsplatError: The head node could not read the autoscaler's configuration.
    """
    from ray._private.state import state

    # Managed platforms report their node types to the GCS. The open-source autoscaler does not.
    cluster_config = state.get_cluster_config()
    if cluster_config and cluster_config.node_group_configs:
        node_types = [
            NodeType(dict(group.resources), group.max_count if group.max_count >= 0 else _UNLIMITED_NODE_COUNT)
            for group in cluster_config.node_group_configs
        ]
    else:
        task = ray.remote(num_cpus=0, resources={HEAD_NODE_RESOURCE: 0.001})(_read_node_types)
        try:
            node_types = ray.get(task.remote())
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise TsplatError(
                f"Cannot read the autoscaler's configuration on the head node, which needs the same tsplat: {cause}"
            ) from error
    return [node_type for node_type in node_types if node_type.max_count and node_type.resources.get("CPU")]


def _read_node_types() -> list[NodeType]:
    """Parse the autoscaler's configuration file with Ray's own reader, which fills in defaults. Runs on the head."""
    path = _find_config_path()
    if path is None:
        return []
    from ray.autoscaler.v2.instance_manager.config import FileConfigReader

    config = FileConfigReader(str(path)).get_cached_autoscaling_config()
    return [
        NodeType(node_type.resources, min(node_type.max_worker_nodes, config.get_max_num_worker_nodes()))
        for name, node_type in config.get_node_type_configs().items()
        if name != config.get_head_node_type()
    ]


def _find_config_path() -> Path | None:
    """Return the --autoscaling-config argument of this session's monitor process. Ray records it nowhere else."""
    from ray._private.worker import global_worker

    session_name = global_worker.node.session_name
    for process in psutil.process_iter(["cmdline"]):
        options = dict(argument.split("=", 1) for argument in process.info["cmdline"] or () if "=" in argument)
        if "--autoscaling-config" in options and session_name in Path(options.get("--logs-dir", "")).parts:
            return Path(process.cwd(), Path(options["--autoscaling-config"]).expanduser())
    return None
