"""The resources that workers reserve."""

from itertools import product

import pytest

from tsplat.errors import TsplatError
from tsplat.model.resolution import Model
from tsplat_jobs.executor.interface import Placement, Task
from tsplat_jobs.executor.node_resources import Node, Resources
from tsplat_jobs.executor.placement import plan_placement, plan_task_resources
from tsplat_jobs.executor.ray_executor import RayExecutor


@pytest.mark.parametrize(
    ("parameter_billions", "node", "workers", "expected"),
    [
        (8.0, Node(48, 4, 4e11, 48e9, count=2), None, Placement(Resources(4, 1), 8)),
        (14.8, Node(48, 4, 4e11, 48e9), None, Placement(Resources(4, 1), 4)),
        (8.0, Node(10, 4, 4e11, 48e9), None, Placement(Resources(2, 1), 4)),
        (8.0, Node(3, 4, 4e11, 48e9), None, Placement(Resources(1, 1, cpu_fraction=0.5), 4)),
        (30.5, Node(48, 4, 4e11, 48e9), None, Placement(Resources(4, 2), 2)),
        (30.5, Node(48, 1, 4e11, 48e9, count=9), None, "needs 1 CPU and 2 GPU"),
        (0.1, Node(2, 0, 2e10, None), 3, Placement(Resources(1, 0), 2)),
        (14.8, Node(2, 0, 2e10, None), None, "needs 32.6 GB of memory"),
    ],
)
def test_placement_reserves_resources_for_the_model_size(
    monkeypatch, llama, parameter_billions, node, workers, expected
):
    monkeypatch.setattr(Model, "n_parameters", parameter_billions * 1e9)
    monkeypatch.setattr(RayExecutor, "list_nodes", lambda self: [node])
    model = Model.find(llama)
    if isinstance(expected, str):
        with pytest.raises(TsplatError, match=expected):
            plan_placement(model, "bfloat16", RayExecutor(), workers)
    else:
        assert plan_placement(model, "bfloat16", RayExecutor(), workers) == expected


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (Node(48, 4, 4e11, 48e9), Resources(3, 0.25)),
        (Node(16, 1, 4e11, 80e9), Resources(4, 0.25)),
        (Node(16, 4, 4e11, 48e9), Resources(2, 0.5)),
        (Node(4, 4, 4e11, 48e9), Resources(1, 1)),
        (Node(64, 1, 4e11, 16e9), Resources(4, 1)),
    ],
)
def test_a_gpu_task_reserves_cpus_for_its_reading_threads(node, expected):
    assert set(plan_task_resources([node], [Task(print)] * 100)) == {expected}


def test_tasks_share_a_gpu_only_when_every_gpu_has_work():
    node = Node(96, 8, 4e11, 80e9)
    fractions = [plan_task_resources([node], [Task(print)] * task_count)[0].gpus for task_count in (1, 9, 16, 100)]
    assert fractions == [1, 1, 0.5, 0.25]


def test_cpu_reservations_leave_no_gpu_idle_on_any_node(monkeypatch, llama):
    model = Model.find(llama)
    for cpu_count, gpu_count, gpus_per_worker in product(range(1, 34), range(1, 9), (1, 2, 3)):
        nodes = [Node(cpu_count, gpu_count, 4e11, 48e9), Node(96, 8, 4e11, 80e9), Node(0, 1, 4e11, 48e9)]
        monkeypatch.setattr(RayExecutor, "list_nodes", lambda self, nodes=nodes: nodes)
        placement = plan_placement(model, "bfloat16", RayExecutor(), gpus=gpus_per_worker)
        assert placement.worker_count == gpu_count // gpus_per_worker + 8 // gpus_per_worker
        resources, *_ = plan_task_resources(nodes, [Task(print)] * 100)
        assert gpu_count / resources.gpus * resources.reserved_cpus <= cpu_count
