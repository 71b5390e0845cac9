"""The detector's input scaling, its training metrics, and the displacements that a group's runs share."""

import gc
import json
import re
from dataclasses import replace

import duckdb
import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from tiny import REPOSITORY_ROOT
from tsplat.cache.batch import read_batch
from tsplat_readers.learner import Step, TrainingConfig
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.models import motion
from tsplat_readers.models.standardization import Standardizer
from tsplat_readers.registry import METHODS, STANDARD_VARIANT, ScorerConfig
from tsplat_readers.scorer import score_all
from tsplat_readers.serialization import pack_scorer, unpack_scorer
from tsplat_readers.training.group import GroupMember, RunGroup
from tsplat_readers.training.synthetic import SyntheticSource

CPU = torch.device("cpu")
LAYERS, WIDTH = 4, 16


def make_source(item_count, seed=0, scale=1):
    """Return float32 states, so that `scale` adds no float16 rounding. The correct answer is shifted at layer 2."""
    source = SyntheticSource.generate_random(item_count, LAYERS, WIDTH, question=2, answer=2, seed=seed)
    for item, tree, states in zip(source.items, source.trees, source.states, strict=True):
        states[2, tree.get_node_indices(item.label, "answer"), :4] += 1
    return replace(source, states=[states.astype(np.float32) * scale for states in source.states])


def build_detector(method="three-stream", **settings):
    config = METHODS[method][STANDARD_VARIANT]
    return ScorerConfig(config.kind, {**config.settings, "hidden": 32, **settings}).build(LAYERS, WIDTH)


def train_detectors(detectors, source, **training_settings):
    """Train `detectors` as one group, and return their histories."""
    members = [GroupMember(detector) for detector in detectors]
    config = TrainingConfig(**{"epochs": 2, "step_items": 16} | training_settings)
    RunGroup(source, source, config, 0, CPU).train_members(members)
    assert [member.error for member in members] == [None] * len(members)
    return [member.summary.history for member in members]


@pytest.mark.parametrize("method", ["motion", "three-stream", "late-fusion"])
@pytest.mark.parametrize("scale", [100, 0.01])
def test_the_scale_of_the_states_changes_no_pick(method, scale):
    def compute_scores(state_scale):
        detector = build_detector(method)
        train_detectors([detector], make_source(48, scale=state_scale))
        return score_all([detector], make_source(100, seed=1, scale=state_scale), CPU).reshape(-1, 4)

    expected, actual = compute_scores(1), compute_scores(scale)
    np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))
    assert len(set(expected.argmax(1))) == 4


def test_the_standardizer_equals_scikit_learn_for_any_split_of_the_samples():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(50, 2, 16, generator=generator) * torch.linspace(1, 9, 16) + torch.tensor([[0], [3000]])
    standardizer = Standardizer(2, 16)
    standardizer.fit_statistics(inputs.split([1, 30, 19]), norm=2, max_deviations=1.5)
    expected = StandardScaler().fit_transform(inputs.double().flatten(1)).clip(-1.5, 1.5) * 2 / 16**0.5
    np.testing.assert_allclose(standardizer(inputs).flatten(1), expected, atol=1e-3)


def test_constant_layers_and_dimensions_give_finite_outputs():
    inputs = torch.ones(4, 2, 3)
    inputs[:, 1, 0] = torch.arange(4)
    standardizer = Standardizer(2, 3)
    standardizer.fit_statistics([inputs], norm=1, max_deviations=4)
    outputs = standardizer(inputs + 1)
    assert not outputs[:, 0].any() and outputs.isfinite().all()


def test_outliers_at_the_first_token_do_not_affect_the_statistics():
    source, outlier_source = make_source(16), make_source(16)
    for tree, states in zip(outlier_source.trees, outlier_source.states, strict=True):
        states[:, tree.paths[0][0]] *= 1000
    detector, outlier_detector = build_detector(), build_detector()
    train_detectors([detector], source, epochs=1)
    train_detectors([outlier_detector], outlier_source, epochs=1)
    torch.testing.assert_close(*(reader.motion.standardizer.state_dict() for reader in (detector, outlier_detector)))


def test_a_detector_without_statistics_loads_and_reads_unscaled_displacements():
    source, detector = make_source(3), build_detector("motion", displacement_norm=None)
    del detector.motion.standardizer
    config = ScorerConfig("detector", {"streams": ["motion"], "hidden": 32})
    restored_detector = unpack_scorer(pack_scorer(detector, config, {"n_layers": LAYERS, "width": WIDTH}))
    batch = read_batch(source, range(3), detector.needs, CPU)
    sequences = [states.diff(dim=1).flatten(0, 1) for states in batch.gather_states()]
    embeddings = torch.stack([detector.motion.lstm(sequence)[1][0][2:].flatten() for sequence in sequences])
    torch.testing.assert_close(restored_detector(batch), detector.head([embeddings]))


def test_the_history_shows_saturation_only_for_unscaled_displacements():
    detectors = [build_detector(), build_detector(displacement_norm=None), build_detector("direction")]
    history, unscaled_history, direction_history = train_detectors(detectors, make_source(32, scale=100))
    assert all(epoch["gate_saturation"] < 0.01 for epoch in history)
    assert all(epoch["gate_saturation"] > 0.5 for epoch in unscaled_history)
    assert direction_history[0].keys() == {"loss", "val_accuracy", "train_accuracy"}

    documented_query = re.search(r"```sql\n(.*?)```", (REPOSITORY_ROOT / "docs/method.md").read_text(), re.DOTALL)[1]
    runs = "WITH runs(method, variant, donor, seed, history) AS (VALUES ('three-stream', 'standard', 'a', 0, ?))"
    rows = duckdb.execute(f"{runs} {documented_query}", [json.dumps(unscaled_history)]).fetchall()
    assert [row[3:] for row in rows] == [
        (epoch, entry["train_accuracy"], entry["val_accuracy"], entry["gate_saturation"])
        for epoch, entry in enumerate(unscaled_history, 1)
    ]


def test_the_step_metrics_equal_a_direct_computation(monkeypatch):
    monkeypatch.setattr(motion, "_SATURATION_STRIDE", 1)
    source, detector = make_source(40, scale=100), build_detector("motion", displacement_norm=None)
    step = Step(source, range(40), 0, TrainingConfig(), None, CPU)
    batches = [read_batch(source, indices, detector.needs, CPU) for indices in (range(9), range(9, 40))]
    metrics = detector.end_step(step, [detector.loss(batch, step)[1] for batch in batches])

    weights = torch.cat([detector.motion.lstm.weight_ih_l0, detector.motion.lstm.weight_ih_l0_reverse])
    saturations = [((batch.states.diff(dim=1) @ weights.T).abs() > 4).float().mean() for batch in batches]
    accuracy = compute_item_accuracy(score_all([detector], source, CPU)[0], source.items).mean()
    expected = {"train_accuracy": accuracy, "gate_saturation": np.average(saturations, weights=[9, 31])}
    assert metrics == pytest.approx(expected, abs=1e-4)
    assert all(0.1 < value < 0.99 for value in metrics.values())


def test_a_group_differences_each_batch_once_and_frees_the_result(monkeypatch):
    batch_sizes, compute_displacements = [], motion.compute_displacements

    def record_batch(batch):
        if batch.trees.selection.tokens == "all":
            batch_sizes.append(len(batch))
        return compute_displacements(batch)

    monkeypatch.setattr(motion, "compute_displacements", record_batch)
    initial_entry_count = len(motion._displacement_cache)
    detectors = [build_detector("motion"), build_detector(), build_detector(unit_displacements=True)]
    train_detectors(detectors, make_source(32), epochs=1)
    # One training pass and one validation pass.
    assert sum(batch_sizes) == 2 * 32
    gc.collect()
    assert len(motion._displacement_cache) <= initial_entry_count
