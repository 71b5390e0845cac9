"""A run's result must not depend on the other runs of its group."""

from collections import Counter

import pytest
import safetensors.torch
import torch
from test_readers import CPU, WIDTH, build_scorer, make_source
from torch import nn

from tsplat.errors import TsplatError
from tsplat.tree import Selection
from tsplat_readers import scorer
from tsplat_readers.learner import Learner, TrainingConfig
from tsplat_readers.serialization import pack_tensors
from tsplat_readers.trainer import fit
from tsplat_readers.training.group import GroupMember, RunGroup
from tsplat_readers.training.synthetic import SyntheticSource

CONFIG = TrainingConfig(epochs=2, step_items=10)
SEED = 3


class DropoutReader(Learner):
    def __init__(self, needs, probability):
        super().__init__()
        self.needs = needs
        self.head = nn.Sequential(nn.Dropout(probability), nn.Linear(WIDTH, 1))
        nn.init.constant_(self.head[1].weight, 0.1)
        nn.init.zeros_(self.head[1].bias)

    def forward(self, batch):
        return self.head(batch.last().mean(1))[:, 0]


class MutatingReader(DropoutReader):
    def forward(self, batch):
        batch.states.mul_(2)
        return super().forward(batch)


class FailingReader(DropoutReader):
    def __init__(self, stage):
        super().__init__(Selection("last", (1,)), 0.5)
        self.stage = stage

    def raise_error_at(self, stage):
        if stage == self.stage:
            raise ValueError(stage)

    def forward(self, batch):
        self.raise_error_at("training" if self.training else "validation")
        return super().forward(batch)

    def begin_step(self, step):
        self.raise_error_at("begin_step")

    def end_step(self, step, auxiliary_outputs):
        self.raise_error_at("end_step")
        return {}

    def calibrate(self, val, device):
        self.raise_error_at("calibrate")


class CountingSource(SyntheticSource):
    def read(self, indices, selection):
        vars(self).setdefault("read_indices", []).extend(indices)
        return super().read(indices, selection)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Give each step several batches, with boundaries that differ between selections."""
    monkeypatch.setattr(scorer, "_CPU_BATCH_STATES", 400)


@pytest.fixture(scope="module")
def splits():
    return make_source(24, seed=1), make_source(12, seed=2)


def build_readers():
    return [
        MutatingReader(Selection("all", tuple(range(8))), 0),
        DropoutReader(Selection("answer", (5, 2, 7)), 0.5),
        *map(build_scorer, ["three-stream", "late-fusion", "region", "three-stream-plus", "probe"]),
        DropoutReader(Selection("last", (3,)), 0.2),
    ]


def train_members(members, splits):
    RunGroup(*splits, CONFIG, SEED, CPU).train_members(members)
    return members


def assert_same_result(actual, expected):
    assert actual.error is None and expected.error is None
    assert actual.summary == expected.summary
    torch.testing.assert_close(actual.scorer.state_dict(), expected.scorer.state_dict(), rtol=0, atol=0)


def test_each_run_equals_the_same_run_alone_also_when_some_are_resumed(splits):
    single_members, first_checkpoints = [], []
    for reader in build_readers():
        checkpoints = []
        member = GroupMember(
            reader,
            save_checkpoint=lambda state, saved_checkpoints=checkpoints: saved_checkpoints.append(pack_tensors(state)),
        )
        single_members += train_members([member], splits)
        first_checkpoints.append(safetensors.torch.load(checkpoints[0]) if checkpoints else None)

    grouped_members = train_members([GroupMember(reader) for reader in build_readers()], splits)
    # The readers at odd indices start at epoch 0, and the others resume at epoch 1.
    resumed_members = [
        GroupMember(reader, lambda index=index: None if index % 2 else first_checkpoints[index])
        for index, reader in enumerate(build_readers())
    ]
    train_members(resumed_members, splits)
    for members in (grouped_members, resumed_members):
        for actual, expected in zip(members, single_members, strict=True):
            assert_same_result(actual, expected)


def test_a_group_reads_each_item_once_an_epoch(splits):
    sources = [CountingSource(**vars(split)) for split in splits]
    readers = [build_scorer("motion"), build_scorer("direction"), *build_readers()[:2]]
    members = train_members([GroupMember(reader) for reader in readers], sources)
    assert all(member.summary for member in members)
    # The motion reader also reads the first step's answer tokens, for its statistics.
    for source, extra_read_count in zip(sources, (CONFIG.step_items, 0), strict=True):
        expected = {CONFIG.epochs: len(source.items) - extra_read_count, CONFIG.epochs + 1: extra_read_count}
        assert Counter(Counter(source.read_indices).values()) == Counter(expected)


def test_an_error_at_any_stage_stops_only_its_own_run(splits):
    stages = ["begin_step", "training", "end_step", "validation", "calibrate"]
    readers = [*map(FailingReader, stages), FailingReader(None)]
    *failed_members, successful_member = train_members([GroupMember(reader) for reader in readers], splits)
    assert [(str(member.error), member.summary) for member in failed_members] == [(stage, None) for stage in stages]
    assert_same_result(successful_member, *train_members([GroupMember(FailingReader(None))], splits))


def test_fit_preserves_the_global_random_state_and_raises_the_runs_error(splits):
    reader, diverging_reader = (DropoutReader(Selection("last", (3,)), 0.5) for _ in range(2))
    nn.init.constant_(diverging_reader.head[1].weight, torch.nan)
    state = torch.get_rng_state()
    assert fit(reader, *splits, CONFIG) is reader and not reader.training
    with pytest.raises(TsplatError, match="Training diverged"):
        fit(diverging_reader, *splits, CONFIG)
    assert torch.equal(torch.get_rng_state(), state)
