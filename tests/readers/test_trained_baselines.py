"""`mass-mean`, `lda` and `attention-probe` against independent implementations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from test_readers import CPU, LAYERS, build_scorer, make_signal_source, make_source, measure_accuracy, train_method
from torch.nn import functional

from tsplat.cache.batch import read_batch
from tsplat.cache.memory_budget import limit_memory
from tsplat.data.items import make_statement
from tsplat.errors import TsplatError
from tsplat.tree import Selection
from tsplat_readers.learner import TrainingConfig
from tsplat_readers.metric import compute_validation_metric, get_candidate_labels
from tsplat_readers.models import pooling
from tsplat_readers.scorer import score_all
from tsplat_readers.trainer import fit

METHODS = ["mass-mean", "lda", "attention-probe"]


def make_statement_source(item_count, seed):
    """Return statements, of which the true ones have one direction added to their states."""
    rng = np.random.default_rng(seed)
    source = make_source(item_count, seed)
    source.trees = [
        replace(tree, **{name: getattr(tree, name)[:1] for name in ("last_nodes", "answer_starts", "bare_lengths")})
        for tree in source.trees
    ]
    source.items = [make_statement(item.context, bool(rng.integers(2))) for item in source.items]
    for item, states in zip(source.items, source.states, strict=True):
        states[2:, :, :4] += 2 * (item.label == 0)
    return source


def make_correlated_source(item_count, seed):
    """Return states with a signal at layer 1, correlated dimensions, a constant one and a large one."""
    source = make_signal_source("unread layer", item_count, seed)
    for states in source.states:
        states[..., 2:12] += states[..., 12:13]
        states[..., 13] = 7
        states[..., 14] = 300 + 20 * states[..., 14]
    return source


def read_last_states(source, layer):
    batch = read_batch(source, range(len(source.items)), Selection("last", (layer,)), CPU)
    return batch.last()[:, 0].double().numpy()


def score_with_centroids(states, labels, test_states):
    distances = np.square(test_states[:, None] - NearestCentroid().fit(states, labels).centroids_).sum(2)
    return (distances[:, 0] - distances[:, 1]) / 2


def score_with_lda(states, labels, test_states):
    return LinearDiscriminantAnalysis("lsqr", "auto").fit(states, labels).decision_function(test_states)


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
@pytest.mark.parametrize(("item_count", "max_resident_values"), [(4, 10**9), (60, 10**9), (60, 0)])
@pytest.mark.parametrize(("method", "score_reference"), [("mass-mean", score_with_centroids), ("lda", score_with_lda)])
def test_discriminants_equal_scikit_learn(monkeypatch, method, score_reference, item_count, max_resident_values):
    monkeypatch.setattr(pooling, "_MAX_RESIDENT_VALUES", max_resident_values)
    monkeypatch.setattr(pooling, "_CHUNK_VALUES", 2000)
    train, val = make_correlated_source(item_count, 1), make_correlated_source(20, 2)
    with limit_memory(0):
        model = fit(build_scorer(method), train, val)
    layer_scores = [
        score_reference(read_last_states(train, layer), get_candidate_labels(train.items), read_last_states(val, layer))
        for layer in range(LAYERS)
    ]
    accuracies = [compute_validation_metric(scores, val.items) for scores in layer_scores]
    assert model.val_accuracies == accuracies and model.layers == (np.argmax(accuracies),)
    np.testing.assert_allclose(score_all([model], val, CPU)[0], layer_scores[model.layers[0]], rtol=1e-3, atol=1e-3)


def test_lda_fits_one_item():
    source = make_source(1, n_choices=3)
    assert np.isfinite(score_all([fit(build_scorer("lda"), source, source)], source, CPU)).all()


def test_the_attention_probe_equals_torchs_attention_on_standardized_states():
    source = make_correlated_source(20, 1)
    model, _ = train_method("attention-probe", source, source, epochs=1, step_items=4, learning_rate=0.1)
    answers = [
        torch.from_numpy(states[model.needs.layers[0], path[start:]]).double()
        for tree, states in zip(source.trees, source.states, strict=True)
        for path, start in zip(tree.paths, tree.answer_starts, strict=True)
    ]
    deviation, mean = torch.std_mean(torch.cat(answers), 0, correction=0)
    queries, values, slopes = (
        parameter.detach().double() for parameter in (model.query.weight, model.value.weight, model.position_slopes)
    )
    expected = []
    for answer in answers:
        states = ((answer - mean) / deviation).nan_to_num()
        position_bias = slopes[:, None] * torch.arange(len(states))
        head_states = functional.scaled_dot_product_attention(queries, states, states, position_bias, scale=1)
        expected.append((head_states * values).sum(1).mean() + model.bias.item())
    assert slopes.all() and np.std(expected) > 0.05
    np.testing.assert_allclose(score_all([model], source, CPU)[0], expected, atol=1e-4)


def test_the_attention_probe_learns_a_signal_that_the_last_token_lacks():
    train, val, test = (make_signal_source("before the last token", 160, seed) for seed in (1, 2, 3))
    model, _ = train_method("attention-probe", train, val, epochs=3, step_items=16)
    assert measure_accuracy(model, test) > 0.9
    assert measure_accuracy(fit(build_scorer("lda"), train, val), test) < 0.35


@pytest.mark.parametrize("method", [*METHODS, "ensemble"])
def test_statements_train_and_need_both_labels(method):
    train, val, test = (make_statement_source(80, seed) for seed in (1, 2, 3))
    model = fit(build_scorer(method), train, val, TrainingConfig(epochs=2, step_items=16))
    assert compute_validation_metric(score_all([model], test, CPU)[0], test.items) > 0.9

    true_statements = replace(train, items=[replace(item, labels=(True,)) for item in train.items])
    with pytest.raises(TsplatError, match="got 80 that all have one label"):
        fit(build_scorer(method), true_statements, val)
