"""Scaling from zero workers, under Ray's own autoscaler with its fake multi-node provider."""

import json
import socket
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from sockets import is_loopback
from tiny import add_dataset, make_random_items
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.executor.ray_executor import GPU_MEMORY_RESOURCE, RayExecutor
from tsplat_jobs.executor.ray_startup import restrict_to_loopback

pytestmark = pytest.mark.cluster

WORKER_RESOURCES = {"CPU": 1, "GPU": 1, GPU_MEMORY_RESOURCE: 24, "object_store_memory": 10**8}
EMPTY_LIST_FIELDS = (
    "cluster_synced_files",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
)


def build_config(port):
    return {
        "cluster_name": "test",
        "max_workers": 1,
        "auth": {},
        "file_mounts": {},
        **{name: [] for name in EMPTY_LIST_FIELDS},
        "idle_timeout_minutes": 10,
        # The type "fake_multinode" reads its defaults from a file that Ray's wheel omits.
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}},
            # The cluster's max_workers overrides this node type's larger value.
            "gpu": {"resources": WORKER_RESOURCES, "node_config": {}, "max_workers": 3},
            "disabled": {"resources": {"CPU": 64, "GPU": 8}, "node_config": {}, "max_workers": 0},
        },
    }


@pytest.fixture
def cluster_address(tmp_path, monkeypatch):
    """A head with no CPUs. Ray's AutoscalingCluster is unsuitable: its `ray stop` ends every Ray on the machine."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    config_path = tmp_path / "autoscaling.yaml"
    config_path.write_text(json.dumps(build_config(port)))
    existing_processes = set(psutil.Process().children(recursive=True))
    with restrict_to_loopback():
        from ray import cluster_utils
        from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

        monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
        monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
        # `ray up` sets this, and enables autoscaler v2.
        monkeypatch.setenv("PYTHONWARNINGS", "ignore")
        head_options = {
            "num_cpus": 0,
            "num_gpus": 0,
            "object_store_memory": 10**8,
            "include_dashboard": False,
            "gcs_server_port": port,
            "autoscaling_config": str(config_path),
            "env_vars": dict.fromkeys(("RAY_OVERRIDE_NODE_ID_FOR_TESTING", "RAY_CLOUD_INSTANCE_ID"), FAKE_HEAD_NODE_ID),
            "_system_config": {"enable_autoscaler_v2": True},
        }
        cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head_options)
        yield cluster.address
        # The provider's nodes are children of the monitor process, and do not exit with it.
        started_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        cluster.shutdown()
        for process in started_processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_extraction_starts_a_worker_from_zero(cluster_address, tsplat, llama, caplog):
    add_dataset(tsplat.workspace, "mine", test=make_random_items(5))
    extract_command = (
        "extract",
        "--models",
        llama,
        "--datasets",
        "mine",
        "--executor",
        "ray",
        "--address",
        cluster_address,
    )
    with RayExecutor(cluster_address) as executor:
        ray = executor.ray
        nodes = [(node.cpus, node.gpus, node.gpu_memory, node.count) for node in executor.list_nodes()]
        assert nodes == [(0, 0, None, 1), (1, 1, 24e9, 1)]
        assert "needs 1 CPU and 2 GPU" in tsplat(*extract_command, "--gpus", 2, code=1)
        assert len(ray.nodes()) == 1

        tsplat(*extract_command)

        (worker,) = (node for node in ray.nodes() if node["Resources"].get("GPU"))
        assert tsplat.query_rows("SELECT DISTINCT node_id FROM shards") == [(worker["NodeID"],)]
        assert tsplat.query_rows("SELECT complete, dtype FROM extractions") == [(True, "bfloat16")]
        assert executor.count_slots(Resources(1, 1)) == 1
        assert ray.get(ray.remote(num_cpus=0)(lambda: sys.warnoptions).remote()) == []

        addresses = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                for connection in process.net_connections():
                    addresses.update(filter(None, (connection.laddr, connection.raddr)))
        assert len(addresses) > 5 and all(map(is_loopback, addresses)), addresses
    assert caplog.text.count("declares GPUs to Ray, but torch finds none") == (0 if torch.cuda.is_available() else 1)
