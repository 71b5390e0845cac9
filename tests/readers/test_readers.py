from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from tsplat.cache.batch import read_batch
from tsplat.cache.settings import AUXILIARY_BASELINES
from tsplat.data.items import make_labels
from tsplat.model.dense import apply_linear
from tsplat.tree import Selection
from tsplat_readers import scorer
from tsplat_readers.kernels import lstm
from tsplat_readers.learner import Step, TrainingConfig
from tsplat_readers.metric import compute_item_accuracy, compute_metrics
from tsplat_readers.models import pooling
from tsplat_readers.models.location import Codebook, select_layers
from tsplat_readers.models.motion import MotionReader
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import collect_outputs, prefetch_batches, score_all
from tsplat_readers.serialization import pack_scorer, unpack_scorer
from tsplat_readers.trainer import fit
from tsplat_readers.training.group import GroupMember, RunGroup
from tsplat_readers.training.optimization import Optimization
from tsplat_readers.training.synthetic import SyntheticSource

CPU = torch.device("cpu")
LAYERS, WIDTH = 8, 16


def build_scorer(method, n_layers=LAYERS, width=WIDTH, seed=0):
    return METHODS[method][STANDARD_VARIANT].build(n_layers, width, seed)


def make_source(n_items, seed=0, **shape):
    return SyntheticSource.generate_random(n_items, LAYERS, WIDTH, seed=seed, **{"question": 2, "answer": 3} | shape)


def train_method(method, train_source, val_source, **settings):
    """Return the trained scorer and its history."""
    member = GroupMember(build_scorer(method))
    RunGroup(train_source, val_source, TrainingConfig(**settings), 0, CPU).train_members([member])
    assert member.error is None
    return member.scorer, member.summary.history


def compute_step_gradients(learner, step):
    """Set the parameters' gradients, and return the step's loss."""
    optimization = Optimization(learner, step.recipe, step.device)
    optimization.begin_step(step)
    for batch in prefetch_batches(step.source, step.batches(learner.needs), learner.needs, step.device):
        optimization.accumulate_gradients(optimization.compute_gradients(step, batch))
    return optimization.step_loss


def measure_accuracy(model, source):
    return compute_item_accuracy(score_all([model], source, CPU)[0], source.items).mean()


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts_are_the_papers():
    detector = build_scorer("three-stream", 32, 4096)
    modules = [
        detector.motion,
        detector.direction,
        detector.region,
        detector.head,
        detector,
        build_scorer("motion", 32, 4096),
    ]
    assert list(map(count_parameters, modules)) == [4_722_688, 37_536, 276_640, 41_217, 5_078_081, 4_755_713]


def test_depths_are_the_papers_and_fit_shallow_models():
    assert select_layers("default", 32) == (8, 12, 16, 20, 24, 28)
    assert select_layers("default", 48) == (12, 18, 24, 30, 36, 42)
    assert [select_layers(window, 32)[::5] for window in ("early", "middle", "late")] == [(0, 10), (11, 21), (22, 31)]
    windows = ("default", "early", "middle", "late", "all")
    assert all(
        0 <= depth < n_layers
        for n_layers in range(1, 12)
        for window in windows
        for depth in select_layers(window, n_layers)
    )


def compute_reference_embeddings(detector, states, answer_start):
    """Return section 4's three embeddings and commitment loss for one candidate's [token, layer, width] `states`."""
    standardizer = detector.motion.standardizer
    displacements = states.diff(dim=1) * standardizer.scale + standardizer.offset
    _, (final_states, _) = detector.motion.lstm(displacements.clip(-1, 1).flatten(0, 1))
    unit_states = functional.normalize(
        states[answer_start:][-64:, list(select_layers("default", states.shape[1]))], dim=-1
    )
    encoder = detector.direction.encoder
    tokens = encoder.mlp(torch.cat([encoder.projection(unit_states[:, depth]) for depth in range(6)], 1))
    direction = detector.direction.combine(torch.cat([tokens[-1], tokens.mean(0)]))
    encoder, output_layer = detector.region.encoder
    code = output_layer(encoder.mlp(torch.cat([encoder.projection(unit_state) for unit_state in unit_states[-1]])))
    entries = detector.region.codebook.entries
    entry = entries[(entries - code).norm(dim=1).argmin()]
    return (
        torch.cat([final_states[2], final_states[3]]),
        direction,
        code + (entry - code).detach(),
        functional.mse_loss(code, entry),
    )


def compute_reference_logits(head, embeddings):
    if not hasattr(head, "mixture"):
        return head[2](functional.gelu(head[0](torch.cat(embeddings, 1))))[:, 0]
    stream_logits = torch.cat(
        [readout(embedding) for readout, embedding in zip(head.readouts, embeddings, strict=True)], 1
    )
    return functional.batch_norm(stream_logits, None, None, training=True) @ head.mixture.softmax(0)


def make_mixed_source():
    sources = [
        make_source(3, n_choices=2),
        make_source(3, seed=1, question=9, n_choices=5),
        make_source(1, seed=2, answer=130),
    ]
    return SyntheticSource(
        *([value for source in sources for value in getattr(source, name)] for name in ("items", "trees", "states"))
    )


@pytest.mark.parametrize(
    ("batch_states", "backend"),
    [(1, "kernels"), (900, "kernels"), (10**6, "kernels"), (900, "library")],
)
@pytest.mark.parametrize("method", ["three-stream", "late-fusion"])
def test_loss_and_gradients_equal_the_papers_one_candidate_at_a_time(monkeypatch, batch_states, backend, method):
    monkeypatch.setattr(scorer, "_CPU_BATCH_STATES", batch_states)
    if backend == "library":
        monkeypatch.setattr(lstm, "_load_recurrence", lambda *_: None)
    source, detector = make_mixed_source(), build_scorer(method)
    detector.region.codebook.entries.normal_(std=0.2)
    detector.motion.standardizer.scale.uniform_(0.2, 1)
    detector.motion.standardizer.offset.normal_(std=0.2)
    detector.motion.standardizer.limit.fill_(1)
    candidates = [
        compute_reference_embeddings(detector, torch.from_numpy(states).float().transpose(0, 1)[path], start)
        for tree, states in zip(source.trees, source.states, strict=True)
        for path, start in zip(tree.paths, tree.answer_starts, strict=True)
    ]
    *embeddings, commitments = map(torch.stack, zip(*candidates, strict=True))
    item_logits = compute_reference_logits(detector.head, embeddings).split(
        [len(item.candidates) for item in source.items]
    )
    pairwise_losses = []
    for item, logits in zip(source.items, item_logits, strict=True):
        incorrect_logits = torch.stack([logit for index, logit in enumerate(logits) if index != item.label])
        pairwise_losses.append(functional.softplus(incorrect_logits - logits[item.label]).mean())
    expected = torch.stack(pairwise_losses).mean() + 0.25 * commitments.mean()
    gradients = torch.autograd.grad(expected, list(detector.parameters()))

    step = Step(source, range(len(source.items)), 1, TrainingConfig(), None, CPU)
    loss = compute_step_gradients(detector, step)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for parameter, gradient in zip(detector.parameters(), gradients, strict=True):
        max_magnitude = gradient.abs().max().item()
        if parameter.ndim == 1 and max_magnitude < 1e-5:
            # A bias that shifts all logits equally has zero gradient, so the reference is only rounding error.
            assert parameter.grad.abs().max() <= 2e-6
        else:
            torch.testing.assert_close(parameter.grad, gradient, rtol=0, atol=1e-4 * max_magnitude)


def test_the_kernels_match_the_library_on_saturating_inputs():
    reader, inputs = MotionReader(LAYERS, WIDTH), torch.randn(50, WIDTH) * torch.logspace(-3, 4, 50)[:, None]
    sequences = [np.random.default_rng(length).integers(50, size=length) for length in (1, 2, 300, 17, 40)]
    expected = torch.stack([reader.lstm(inputs[rows])[1][0][2:].flatten() for rows in sequences])
    run_kernels = partial(lstm._run_kernels, reader.lstm, lstm._run_cpu_directions)
    torch.testing.assert_close(
        run_kernels(lstm.project_inputs(reader.lstm, inputs, 0), sequences), expected, atol=2e-5, rtol=0
    )
    inputs[sequences[0]] = torch.nan
    assert run_kernels(lstm.project_inputs(reader.lstm, inputs, 0), sequences)[0].isnan().all()


def test_the_check_of_kernels_accepts_correct_ones_and_rejects_incorrect_ones():
    correct_kernel, state = lstm._run_cpu_directions, torch.get_rng_state()
    with torch.inference_mode():
        lstm.check_recurrence(correct_kernel, CPU, 128)
    assert torch.equal(state, torch.get_rng_state())
    for incorrect_kernel in (
        lambda projections, weights, *layout: correct_kernel(projections[::-1], weights[::-1], *layout)[::-1],
        lambda projections, weights, *layout: correct_kernel(
            projections, [weight.detach() + 0 * weight for weight in weights], *layout
        ),
    ):
        with pytest.raises(AssertionError, match="not close"):
            lstm.check_recurrence(incorrect_kernel, CPU, 128)


def test_dense_has_the_gradients_of_linear(monkeypatch):
    monkeypatch.setattr("tsplat.model.dense._HAS_AVX512", torch.backends.mkldnn.is_available())
    leaf_tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 7), (11, 7), (11,))]
    actual, expected = (
        torch.autograd.grad(linear(*leaf_tensors).sin().sum(), leaf_tensors)
        for linear in (apply_linear, functional.linear)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


# These baselines read statistics, samples or step indices that only a grid supplies.
GRID_BASELINES = (*AUXILIARY_BASELINES, "majority-vote", "step-position")


@pytest.mark.parametrize("method", [method for method in METHODS if method not in GRID_BASELINES])
def test_a_score_depends_on_neither_batch_nor_position_nor_serialization(method):
    source = make_mixed_source()
    config = METHODS[method][STANDARD_VARIANT]
    model = train_method(method, source, source, epochs=1)[0] if config.has_donor else build_scorer(method)

    def score_indices(model, indices):
        with torch.no_grad():
            return model(read_batch(source, indices, model.needs, CPU))

    single_scores = [score_indices(model, [index]) for index in range(7)]
    order = [4, 6, 0, 2, 5, 1, 3]
    restored_model = unpack_scorer(pack_scorer(model, config.fill_defaults(), {"n_layers": LAYERS, "width": WIDTH}))
    torch.testing.assert_close(
        score_indices(restored_model, order), torch.cat([single_scores[index] for index in order]), atol=1e-5, rtol=1e-5
    )

    tree = source.trees[4]
    source.trees[4] = replace(
        tree, **{name: getattr(tree, name)[::-1] for name in ("last_nodes", "answer_starts", "bare_lengths")}
    )
    torch.testing.assert_close(score_indices(model, [4]), single_scores[4].flip(0), atol=1e-5, rtol=1e-5)


def make_signal_source(location, n_items, seed, amplitude=3):
    """Return noise, with one direction added to the correct candidate's states at `location`."""
    source = make_source(n_items, seed)
    for item, tree, states in zip(source.items, source.trees, source.states, strict=True):
        answer = tree.get_node_indices(item.label, "answer")
        layers, nodes = {
            "unread layer": ([1], answer),
            "before the last token": (range(LAYERS), answer[:-1]),
            "last token": (range(LAYERS), answer[-1:]),
            "nowhere": ([], answer),
        }[location]
        states[np.ix_(list(layers), nodes, range(4))] += amplitude
    return source


@pytest.mark.parametrize(
    ("method", "location", "is_learnable"),
    [
        ("motion", "unread layer", True),
        ("direction", "unread layer", False),
        ("region", "unread layer", False),
        ("probe", "unread layer", True),
        ("direction", "before the last token", True),
        ("region", "before the last token", False),
        ("probe", "before the last token", False),
        ("region", "last token", True),
        ("three-stream", "last token", True),
        # An equal shift at every layer gives zero displacement.
        ("motion", "last token", False),
    ],
)
def test_each_reader_learns_only_a_signal_in_the_states_that_it_reads(method, location, is_learnable):
    make_split = partial(make_signal_source, location, amplitude=8)
    model, _ = train_method(method, make_split(160, 1), make_split(40, 2), epochs=4, step_items=16)
    accuracy = measure_accuracy(model, make_split(300, 3))
    assert accuracy > 0.9 if is_learnable else accuracy < 0.33
    if method == "probe" and is_learnable:
        assert model.layer == 1


@pytest.mark.parametrize("method", ["probe", "motion", "direction", "region", "three-stream", "three-stream-plus"])
def test_shuffled_labels_give_chance(method):
    def make_shuffled_source(n_items, seed):
        source = make_signal_source("last token", n_items, seed)
        labels = np.random.default_rng(seed).permutation([item.label for item in source.items])
        source.items = [
            replace(item, labels=make_labels(label, len(item.labels)))
            for item, label in zip(source.items, labels, strict=True)
        ]
        return source

    model, _ = train_method(method, make_shuffled_source(96, 1), make_shuffled_source(30, 2), epochs=3, step_items=16)
    assert 0.17 < measure_accuracy(model, make_shuffled_source(400, 3)) < 0.33


class LikelihoodSignalSource(SyntheticSource):
    def read(self, indices, selection):
        states = super().read(indices, selection)
        for index, tree, logprobs in zip(indices, states.trees, states.logprobs, strict=True):
            logprobs[:] = np.random.default_rng(index).normal(-4, 0.3, len(tree))
            logprobs[tree.get_node_indices(self.items[index].label, "answer")] += 2
        return states


def test_plus_uses_the_informative_component_and_is_calibrated():
    train_source, val_source = (
        LikelihoodSignalSource(**vars(make_signal_source("nowhere", 160, seed))) for seed in (1, 2)
    )
    likelihood_model = fit(build_scorer("three-stream-plus"), train_source, val_source)
    assert (
        measure_accuracy(likelihood_model, LikelihoodSignalSource(**vars(make_signal_source("nowhere", 200, 3)))) > 0.75
    )

    splits = [make_signal_source("before the last token", 300, seed) for seed in (1, 2, 3)]
    direction_model = fit(build_scorer("three-stream-plus"), *splits[:2])
    (outputs,) = collect_outputs([direction_model.explain], splits[2], direction_model.needs, CPU)
    metrics = compute_metrics(outputs["score"], splits[2].items, outputs["p_correct"])
    assert metrics["accuracy"] > 0.9 and metrics["auc"] > 0.9 and metrics["calibration_error"] < 0.05


@pytest.mark.parametrize("n_items", [30, 100, 400])
def test_plus_components_have_unit_variance_after_few_steps(n_items):
    source = LikelihoodSignalSource(**vars(make_signal_source("before the last token", n_items, 1)))
    model = fit(
        build_scorer("three-stream-plus"),
        source,
        make_signal_source("before the last token", 20, 2),
        TrainingConfig(epochs=1),
    )
    (outputs,) = collect_outputs([model.explain], source, model.needs, CPU)
    end_offsets = np.cumsum([len(item.candidates) for item in source.items])
    for component in ("direction", "likelihood"):
        deviations = np.concatenate(
            [scores - scores.mean() for scores in np.split(outputs[component], end_offsets[:-1])]
        )
        assert deviations.var() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("n_items", [30, 400])
def test_plus_is_centered_without_changing_score_differences(n_items, monkeypatch):
    source = LikelihoodSignalSource(**vars(make_signal_source("before the last token", n_items, 1)))
    model = build_scorer("three-stream-plus")
    monkeypatch.setattr(model, "calibrate", lambda *arguments: None)
    RunGroup(source, source, TrainingConfig(epochs=1), 0, CPU).train_members([GroupMember(model)])
    monkeypatch.undo()
    (uncentered_scores,) = score_all([model], source, CPU)
    model.calibrate(source, CPU)
    (outputs,) = collect_outputs([model.explain], source, model.needs, CPU)
    assert uncentered_scores.mean() < -10
    assert outputs["direction"].mean() == pytest.approx(0, abs=1e-4)
    assert outputs["likelihood"].mean() == pytest.approx(0, abs=0.05)
    np.testing.assert_allclose(outputs["score"], outputs["direction"] + outputs["likelihood"], atol=1e-5)
    np.testing.assert_allclose(np.diff(outputs["score"]), np.diff(uncentered_scores), atol=1e-3)


@pytest.mark.parametrize(("method", "output"), [("probe", "score"), ("three-stream-plus", "direction")])
def test_linear_directions_give_the_gradient_with_respect_to_the_states(method, output):
    source = make_signal_source("last token", 60, 1)
    for states in source.states:
        states *= np.linspace(0.2, 5, WIDTH, dtype=np.float16)
    model, _ = train_method(method, source, source, epochs=1)
    batch = read_batch(source, [0], Selection("all", tuple(range(LAYERS))), CPU)
    states = vars(batch)["states"] = batch.states.float().requires_grad_()
    (expected,) = torch.autograd.grad(model.explain(batch)[output][0], states)

    answer = states[batch.paths("answer")[0]][:, model.layers]
    features = answer[-1] if method == "probe" else functional.normalize(answer, dim=-1).mean(0)
    (actual,) = torch.autograd.grad((features * model.directions).sum(), states)
    assert model.directions.shape == (len(set(model.layers)), WIDTH) and expected.any()
    torch.testing.assert_close(actual, expected)


def test_the_codebook_does_not_collapse_and_is_frozen_when_scoring():
    model, history = train_method(
        "region", make_signal_source("last token", 640, 1), make_signal_source("last token", 40, 2)
    )
    assert min(epoch["perplexity"] for epoch in history) > 20
    initial_entries = model.region.codebook.entries.clone()
    measure_accuracy(model, make_signal_source("nowhere", 20, 3))
    assert torch.equal(model.region.codebook.entries, initial_entries)


def test_codebook_entries_follow_a_moving_average_and_unused_ones_are_reseeded():
    codebook, rng = Codebook(2, 1), np.random.default_rng(0)
    codebook.entries[:, 0] = torch.tensor([0.0, 100.0])
    codebook.update_entries(torch.full((4, 1), 2.0), 0.5, rng)
    assert codebook.entries[:, 0].tolist() == pytest.approx([4 / 2.5, 100])
    assert codebook.compute_perplexity(torch.tensor([[0.0], [99.0]])) == pytest.approx(2)
    codebook.update_entries(torch.full((4, 1), 2.0), 0.5, rng)
    assert codebook.entries[1, 0] == 2


def test_training_keeps_the_best_epoch():
    train_source, val_source = make_signal_source("nowhere", 40, 1), make_signal_source("nowhere", 30, 2)
    model, history = train_method("three-stream", train_source, val_source, epochs=3, step_items=16)
    assert measure_accuracy(model, val_source) == max(epoch["val_accuracy"] for epoch in history)


@pytest.mark.parametrize("max_resident_values", [0, 10**9])
def test_the_probe_equals_scikit_learn(monkeypatch, max_resident_values):
    monkeypatch.setattr(pooling, "_MAX_RESIDENT_VALUES", max_resident_values)
    monkeypatch.setattr(pooling, "_CHUNK_VALUES", 2000)
    train_source, val_source = make_signal_source("unread layer", 100, 1), make_signal_source("unread layer", 30, 2)
    for states in (*train_source.states, *val_source.states):
        states[..., 5] = 7
        states[..., 6] = 300 + 20 * states[..., 6]
    model, _ = train_method("probe", train_source, val_source)
    batches = [read_batch(source, range(len(source.items)), model.needs, CPU) for source in (train_source, val_source)]
    reference = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / model.config.inverse_strength, tol=1e-8))
    reference.fit(batches[0].last()[:, 0].double(), batches[0].is_correct)
    np.testing.assert_allclose(model(batches[1]), reference.decision_function(batches[1].last()[:, 0]), atol=5e-3)
