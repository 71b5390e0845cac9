"""The grid trains runs that share batches in one task, and a new method needs only one module and one line."""

import re
import sys
from types import ModuleType, SimpleNamespace

import pytest

import tsplat as api
from tiny import REPOSITORY_ROOT, add_dataset, fill_cache, make_random_items
from tsplat.cache.cache import Cache
from tsplat.cache.memory_budget import get_memory_budget
from tsplat.cache.shard_reader import Shard
from tsplat.errors import CorruptShardError, TsplatError
from tsplat_jobs.display import JobError, format_size
from tsplat_jobs.executor.local import LocalExecutor
from tsplat_jobs.executor.node_resources import Node
from tsplat_jobs.train import runs as runs_module
from tsplat_jobs.train.groups import plan_tasks
from tsplat_jobs.train.plan import GridConfig, plan_grids
from tsplat_jobs.train.task import TrainingTask
from tsplat_jobs.train.variants import SHUFFLED_LABELS
from tsplat_readers import registry
from tsplat_readers.learner import TrainingConfig

METHODS = ["motion", "direction", "region", "three-stream-plus"]
FAILING_READER = """
from torch import nn
from tsplat.tree import Selection
from tsplat_readers.learner import Learner

class Failing(Learner):
    def __init__(self, n_layers, width):
        super().__init__()
        self.needs = Selection("last", (0,))
        self.head = nn.Linear(width, 1)

    def forward(self, batch):
        raise ValueError("reader error")
"""


class ClusterExecutor(LocalExecutor):
    max_worker_count = None

    def __init__(self, node):
        super().__init__()
        self.node = node

    def list_nodes(self):
        return [self.node]


@pytest.fixture
def cached_workspace(workspace, llama):
    add_dataset(
        workspace, "mine", train=make_random_items(30, 1), val=make_random_items(8, 2), test=make_random_items(8, 3)
    )
    fill_cache(workspace, llama, "mine")
    return workspace


@pytest.fixture
def reads(cached_workspace, monkeypatch):
    """The split, item count and bytes of states of every read from a cache."""
    read_records, read_states = [], Cache.read

    def record_read(cache, indices, selection):
        states = read_states(cache, indices, selection)
        read_records.append((cache.subset.split, len(indices), states.by_layer.nbytes))
        return states

    monkeypatch.setattr(Cache, "read", record_read)
    return read_records


def train_grid(workspace, methods, **options):
    options = {"seeds": [0], "epochs": 2, "memory_gb": 0} | options
    return api.train_grid(workspace, methods=methods, executor="local", progress=False, **options)


def plan_groups(runs, executor=None, memory_gb=0):
    return [task.runs for task in plan_tasks(runs, executor or LocalExecutor(), memory_gb)]


def plan_runs(workspace, methods, seeds=(0,), **options):
    (grid,) = plan_grids(
        workspace, GridConfig(methods=methods, seeds=seeds, training=TrainingConfig(epochs=2), **options)
    )
    return grid.runs


def count_item_reads(reads, split):
    return sum(item_count for read_split, item_count, _ in reads if read_split == split)


def list_trained_methods(workspace):
    return sorted(workspace.sql("SELECT method FROM results")["method"].to_pylist())


def test_a_group_reads_its_donor_once_an_epoch(cached_workspace, reads):
    train_grid(cached_workspace, ["motion", "direction", "motion+direction"])
    # Two epochs for the group, each run's `train_accuracy`, and the first step for each motion reader's statistics.
    assert count_item_reads(reads, "train") == 30 * (2 + 3 + 2)


def test_a_dry_run_gives_the_bytes_that_are_read(cached_workspace, reads):
    methods = [*METHODS, "late-fusion", "probe", "calibrated-likelihood"]
    groups = plan_groups(plan_runs(cached_workspace, methods))
    (table,) = train_grid(cached_workspace, methods, dry_run=True).sections
    assert [len(group) for group in groups] == [5, 1, 1] and not reads

    train_grid(cached_workspace, methods)
    assert table.rows[-1][-1] == format_size(sum(byte_count for _, _, byte_count in reads))


def test_groups_follow_seeds_and_labels_and_split_for_idle_workers(cached_workspace):
    shuffled_variant = ("motion", SHUFFLED_LABELS, registry.METHODS["motion"]["standard"])
    runs = plan_runs(cached_workspace, METHODS, seeds=(0, 1), variants=[shuffled_variant])
    groups = plan_groups(runs, LocalExecutor())
    assert [(len(group), {run.seed for run in group}) for group in groups] == [(4, {0}), (4, {1}), (1, {0}), (1, {1})]

    runs = plan_runs(cached_workspace, ["motion", "motion+region", "motion+direction", "three-stream"])
    for node, expected_sizes in [
        (Node(4, 0, None, None), [4]),
        (Node(8, 0, None, None), [2, 2]),
        (Node(64, 0, None, None), [1, 1, 1, 1]),
        (Node(8, 2, None, 16e9), [2, 2]),
        (Node(8, 1, None, 80e9), [4]),
    ]:
        groups = plan_groups(runs, ClusterExecutor(node))
        assert [len(group) for group in groups] == expected_sizes
        assert sorted(run.id for group in groups for run in group) == sorted(run.id for run in runs)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_donor_that_fits_the_budget_is_read_once_with_the_same_scores(tmp_path, llama, monkeypatch, caplog, bits):
    byte_counts, read_states = [], Shard.read_states

    def record_read(shard, item_indices, tokens, positions, buffers):
        byte_counts.append(sum(buffer.nbytes for buffer in buffers))
        read_states(shard, item_indices, tokens, positions, buffers)

    monkeypatch.setattr(Shard, "read_states", record_read)
    monkeypatch.setattr("tsplat_jobs.train.task._WORKING_MEMORY_BYTES", 0)
    initial_reserved_bytes = get_memory_budget().reserved_bytes
    methods, scores, read_bytes = ["motion", "region", "probe"], {}, {}
    for memory_gb in (0, 1):
        workspace = api.open(tmp_path / str(memory_gb), create=True)
        add_dataset(
            workspace, "mine", train=make_random_items(20, 1), val=make_random_items(8, 2), test=make_random_items(8, 3)
        )
        fill_cache(workspace, llama, "mine", bits=bits)
        options = {"seeds": [0, 1], "memory_gb": memory_gb}
        (table,) = train_grid(workspace, methods, dry_run=True, **options).sections
        byte_counts.clear()
        with caplog.at_level("INFO"):
            train_grid(workspace, methods, **options)
        read_bytes[memory_gb] = sum(byte_counts)
        assert bits == 8 or table.rows[-1][-1] == format_size(sum(byte_counts))
        scores[memory_gb] = workspace.sql("SELECT run_id, item_id, candidate, score FROM all_scores ORDER BY ALL")
    assert scores[0] == scores[1]

    splits = {split: workspace.activations(llama, "mine", split) for split in ("train", "val", "test")}
    split_bytes = {name: split.count_bytes(split.settings.selection) for name, split in splits.items()}
    # Scoring reads the validation and test splits once.
    assert read_bytes[1] == sum(split_bytes.values()) + split_bytes["val"] < read_bytes[0] / 2
    assert get_memory_budget().reserved_bytes <= initial_reserved_bytes

    assert re.search(r"Training took .* compute .* transfer .* checksum .* storage", caplog.text)
    for view in ("shards", "runs", "evaluations"):
        (seconds,) = workspace.sql(f"SELECT min(timings['compute']) FROM {view}").columns[0].to_pylist()
        assert seconds > 0


def test_a_donor_is_streamed_when_other_programs_use_the_memory(cached_workspace, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=100e9, available=1e9))
    monkeypatch.setattr("tsplat_jobs.train.task.keep_in_memory", lambda *_: pytest.fail("the donor was kept"))
    train_grid(cached_workspace, ["direction"], memory_gb=None)
    assert list_trained_methods(cached_workspace) == ["direction"]


def test_concurrent_tasks_divide_a_nodes_budget(cached_workspace):
    runs = plan_runs(cached_workspace, ["motion", "three-stream"], seeds=(0, 1, 2, 3))
    donor_bytes = TrainingTask(runs).donor_bytes
    executor = ClusterExecutor(Node(8, 0, 100e9, None))
    for memory_gb, expected_seed_counts, expected_budget in [
        (None, [2, 2], 20e9),
        (2.5 * donor_bytes / 1e9, [2, 2], 1.25 * donor_bytes),
        (1.5 * donor_bytes / 1e9, [1, 1, 1, 1], 0.75 * donor_bytes),
    ]:
        tasks = plan_tasks(runs, executor, memory_gb)
        assert [len({run.seed for run in task.runs}) for task in tasks] == expected_seed_counts
        assert [task.memory_bytes for task in tasks] == pytest.approx([expected_budget] * len(tasks), abs=1)


def test_a_failing_reader_does_not_stop_its_group(cached_workspace, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_READER)
    with pytest.raises(JobError, match="training Failing on mine, seed 0: ValueError: reader error"):
        train_grid(cached_workspace, [f"{tmp_path}/failing.py:Failing", "direction", "region"])
    assert list_trained_methods(cached_workspace) == ["direction", "region"]


def test_a_failed_read_stops_only_the_runs_that_need_those_states(cached_workspace, monkeypatch):
    read_states = Cache.read

    def read_without_questions(cache, indices, selection):
        if selection.tokens == "all":
            raise CorruptShardError("corrupt question states")
        return read_states(cache, indices, selection)

    monkeypatch.setattr(Cache, "read", read_without_questions)
    with pytest.raises(JobError, match="training motion on mine, seed 0: corrupt question states"):
        train_grid(cached_workspace, ["motion", "direction"])
    assert list_trained_methods(cached_workspace) == ["direction"]


def test_an_interrupted_group_resumes_from_its_checkpoints(cached_workspace, reads):
    methods, save_checkpoint = ["direction", "motion"], runs_module._save_checkpoint

    def save_checkpoint_then_interrupt(run, storage, checkpoint):
        save_checkpoint(run, storage, checkpoint)
        if run.method == methods[-1]:
            raise KeyboardInterrupt

    runs = plan_runs(cached_workspace, methods)
    initial_bytes = TrainingTask(runs).count_read_bytes(cached_workspace.storage)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs_module, "_save_checkpoint", save_checkpoint_then_interrupt)
        train_grid(cached_workspace, methods)
    first_epoch_bytes = sum(byte_count for _, _, byte_count in reads)
    assert TrainingTask(runs).count_read_bytes(cached_workspace.storage) == initial_bytes - first_epoch_bytes

    train_grid(cached_workspace, methods)
    # Two epochs, each run's `train_accuracy`, and the motion reader's statistics, which resuming does not repeat.
    assert count_item_reads(reads, "train") == 30 * (2 + 2 + 1)
    assert list_trained_methods(cached_workspace) == methods
    assert not cached_workspace.storage.list_sizes("checkpoints")


def test_the_documented_method_needs_one_module_and_one_registry_line(cached_workspace, monkeypatch, tmp_path, request):
    section = (REPOSITORY_ROOT / "docs/method.md").read_text().partition("## Adding a method")[2]
    module_source, registry_line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    module = ModuleType("tsplat_readers.models.middle")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(module_source, vars(module))
    exec(registry_line, vars(registry) | {"middle": module})
    request.addfinalizer(lambda: registry.KINDS.pop(module.KIND.name))
    request.addfinalizer(lambda: list(map(registry.METHODS.pop, module.KIND.methods)))

    results = train_grid(cached_workspace, ["middle", "middle-wide"]).results
    parameter_counts = cached_workspace.sql("SELECT n_parameters FROM runs ORDER BY method")["n_parameters"].to_pylist()
    assert parameter_counts == [34 * hidden_width + 1 for hidden_width in (32, 256)]
    directory = api.export_detector(cached_workspace, results["run_id"][0].as_py(), tmp_path / "detector")
    (row,) = api.score(directory, [{"question": "the quick", "choices": ["fox", "dog"]}])
    assert row.scores == pytest.approx(api.load_detector(directory).score("the quick", ["fox", "dog"]))
    with pytest.raises(TsplatError, match="already registered"):
        registry.register_kind(module.KIND)
