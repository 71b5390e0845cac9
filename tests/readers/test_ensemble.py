"""`ensemble` against a scikit-learn implementation, and the properties that its documentation states."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import truncnorm
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from test_readers import (
    CPU,
    LAYERS,
    WIDTH,
    LikelihoodSignalSource,
    build_scorer,
    make_signal_source,
    make_source,
    measure_accuracy,
)
from test_trained_baselines import make_statement_source
from torch.nn import functional

import tsplat as api
from tiny import add_dataset, fill_cache, make_random_items
from tsplat.cache.batch import read_batch
from tsplat.cache.memory_budget import get_memory_budget, limit_memory
from tsplat.tree import Selection
from tsplat_readers.metric import compute_metrics, count_candidates, get_candidate_labels
from tsplat_readers.models import pooling
from tsplat_readers.scorer import collect_outputs, score_all
from tsplat_readers.trainer import fit
from tsplat_readers.training.calibration import Calibration
from tsplat_readers.training.synthetic import SyntheticSource


class RecordingSource(SyntheticSource):
    def read(self, indices, selection):
        vars(self).setdefault("reads", []).extend((index, layer) for index in indices for layer in selection.layers)
        return super().read(indices, selection)


def fit_ensemble(train, val):
    return fit(build_scorer("ensemble"), train, val)


def explain_source(model, source):
    return collect_outputs([model.explain], source, model.needs, CPU)[0]


def split_by_item(values, source):
    return np.split(values, count_candidates(source.items).cumsum()[:-1])


def center_rows(values, source):
    if not source.items[0].is_multiple_choice:
        return values - values.mean(0)
    return np.concatenate([rows - rows.mean(0) for rows in split_by_item(values, source)])


def count_degrees_of_freedom(source):
    return count_candidates(source.items).sum() - (len(source.items) if source.items[0].is_multiple_choice else 1)


def extract_reference_features(source):
    """Return the features of each regression, the wording, the mean likelihoods and the lengths."""
    batch = read_batch(source, range(len(source.items)), Selection("answer", tuple(range(LAYERS))), CPU)
    answers = [states.double().numpy() for states in batch.gather_states("answer")]
    unit_states = [[normalize(answer[:, layer]) for answer in answers] for layer in range(LAYERS)]
    features = [np.stack([states.mean(0) for states in unit_states[layer]]) for layer in range(2, 7)]
    features += [np.stack([states[-1] for states in unit_states[layer]]) for layer in range(2, 7)]
    lengths = np.array([len(answer) for answer in answers])
    wording = np.column_stack([[states.mean(0) * WIDTH**0.5 for states in unit_states[0]], 10 / lengths])
    return features, wording, np.array([logprobs.mean() for logprobs in batch.trees.answer_logprobs()]), lengths


def compute_reference_scores(train, val):
    """Return the scores of `val` by the definition in docs/detectors.md."""
    train_features, train_wording, train_likelihoods, _ = extract_reference_features(train)
    val_features, val_wording, val_likelihoods, val_lengths = extract_reference_features(val)
    row_count = len(train_wording)

    def fit_ridge(features, targets, penalty):
        return make_pipeline(StandardScaler(), Ridge(penalty * row_count)).fit(features, targets)

    train_labels, val_labels = (center_rows(1.0 * get_candidate_labels(split.items), split) for split in (train, val))
    wording_model = fit_ridge(center_rows(train_wording, train), train_labels, WIDTH / count_degrees_of_freedom(train))
    train_residuals = train_labels - wording_model.predict(center_rows(train_wording, train))
    val_residuals = val_labels - wording_model.predict(center_rows(val_wording, val))
    expected_likelihoods = Ridge(0.1 * row_count).fit(train_wording, train_likelihoods).predict(val_wording)
    likelihood = (val_likelihoods - expected_likelihoods) * val_lengths**0.5
    if train.items[0].samples:
        train_residuals, val_residuals, likelihood = train_labels, val_labels, val_likelihoods
    directions = [
        sum(
            fit_ridge(features, train_residuals, penalty).predict(test_features)
            for features, test_features in zip(train_features, val_features, strict=True)
        )
        for penalty in (100, 10, 1)
    ]

    def compute_correlation(component):
        return np.corrcoef(center_rows(component, val), val_residuals)[0, 1]

    standard_error = count_degrees_of_freedom(val) ** -0.5
    threshold = max(map(compute_correlation, directions)) - standard_error
    components = [next(scores for scores in directions if compute_correlation(scores) >= threshold), likelihood]
    scaled_components = np.column_stack([scores / center_rows(scores, val).std() for scores in components])
    regressors = center_rows(scaled_components, val)
    alpha = len(regressors) * standard_error**2
    coefficients = Ridge(alpha).fit(regressors, val_residuals / val_residuals.std()).coef_
    errors = np.sqrt(alpha * np.linalg.inv(regressors.T @ regressors + alpha * np.eye(2)).diagonal())
    return np.average(scaled_components, 1, truncnorm.mean(-coefficients / errors, np.inf, coefficients, errors))


class NoisyLikelihoodSource(SyntheticSource):
    def read(self, indices, selection):
        states = super().read(indices, selection)
        for index, logprobs in zip(indices, states.logprobs, strict=True):
            logprobs[:] = np.random.default_rng(index).normal(-4, 1, len(logprobs))
        return states


@pytest.mark.parametrize("chunk_values", [2_000, 10**6])
@pytest.mark.parametrize("kind", ["choices", "statements", "answers"])
def test_scores_equal_scikit_learns(monkeypatch, kind, chunk_values):
    monkeypatch.setattr(pooling, "_CHUNK_VALUES", chunk_values)
    if kind == "statements":
        train, val = (NoisyLikelihoodSource(**vars(make_statement_source(70, seed))) for seed in (1, 2))
    else:
        train, val = (LikelihoodSignalSource(**vars(make_signal_source("last token", 40, seed))) for seed in (1, 2))
    for split in (train, val) if kind == "answers" else ():
        split.items = [
            replace(item, samples=(0, 1, 2, 3), labels=(item.label < 2, *item.labels[1:])) for item in split.items
        ]
    outputs = explain_source(fit_ensemble(train, val), val)
    expected = compute_reference_scores(train, val)
    np.testing.assert_allclose(outputs["score"], expected, atol=1e-4)
    np.testing.assert_allclose(outputs["direction"] + outputs["likelihood"], expected, atol=1e-4)
    platt = make_pipeline(StandardScaler(), LogisticRegression()).fit(
        expected[:, None], get_candidate_labels(val.items)
    )
    np.testing.assert_allclose(outputs["p_correct"], platt.predict_proba(expected[:, None])[:, 1], atol=5e-3)


@pytest.mark.parametrize(
    ("source_type", "location", "min_weight", "max_weight"),
    [(LikelihoodSignalSource, "nowhere", 0.85, 1), (NoisyLikelihoodSource, "before the last token", 0, 0.15)],
)
def test_the_informative_component_gets_the_weight_and_probabilities_follow_scores(
    source_type, location, min_weight, max_weight
):
    train, val, test = (source_type(**vars(make_signal_source(location, 150, seed))) for seed in (1, 2, 3))
    model = fit_ensemble(train, val)
    assert min_weight < model.summarize_fit().history[0]["likelihood_weight"] < max_weight
    assert model.summarize_fit().val_accuracy == measure_accuracy(model, val)
    outputs = explain_source(model, test)
    metrics = compute_metrics(outputs["score"], test.items, outputs["p_correct"])
    assert metrics["accuracy"] > 0.9 and metrics["calibration_error"] < 0.05
    assert np.array_equal(outputs["score"].argsort(), outputs["p_correct"].argsort())


def test_probabilities_increase_with_scores_that_validation_contradicts():
    scores, calibration = np.linspace(-2, 2, 40), Calibration(1)
    calibration.fit_increasing(scores, scores < -1)
    probabilities = calibration(torch.from_numpy(scores)[:, None]).numpy()
    assert (np.diff(probabilities) > 0).all()
    np.testing.assert_allclose(probabilities, 0.25, atol=1e-3)


def test_a_wording_shortcut_of_the_donor_is_not_learned():
    def make_shortcut_source(seed, label_offset):
        """Add a direction to all layers of one candidate, and a weaker one to the correct one's later layers."""
        source = make_source(150, seed)
        rng = np.random.default_rng(seed)
        for item, tree, states in zip(source.items, source.trees, source.states, strict=True):
            candidate = (item.label + label_offset) % 4 if rng.random() < 0.6 else rng.integers(4)
            states[:, tree.get_node_indices(candidate, "answer"), :4] += 3
            states[2:, tree.get_node_indices(item.label, "answer"), 4:8] += 0.8
        return source

    train, val, target = make_shortcut_source(1, 0), make_shortcut_source(2, 0), make_shortcut_source(3, 1)
    assert measure_accuracy(fit(build_scorer("mass-mean"), train, val), target) < 0.3
    assert measure_accuracy(fit_ensemble(train, val), target) > 0.8


def test_scores_depend_on_neither_the_scale_of_the_states_nor_the_seed():
    source = NoisyLikelihoodSource(**vars(make_signal_source("last token", 30, 1)))
    scaled_source = replace(source, states=[states * 128 for states in source.states])
    scaled_model = fit(build_scorer("ensemble", seed=5), scaled_source, scaled_source, seed=5)
    expected = score_all([fit_ensemble(source, source)], source, CPU)
    assert np.array_equal(score_all([scaled_model], scaled_source, CPU), expected)


def test_one_item_with_constant_features_gives_finite_outputs():
    source = make_source(1, n_choices=2)
    source.states[0][:] = 1
    assert all(np.isfinite(values).all() for values in explain_source(fit_ensemble(source, source), source).values())


@pytest.mark.parametrize(("limit", "wording_read_count"), [(10**6, 1), (0, 2)])
def test_each_state_is_read_once_if_the_budget_holds_the_wording_layer(monkeypatch, limit, wording_read_count):
    monkeypatch.setattr(pooling, "_MAX_RESIDENT_VALUES", 0)
    monkeypatch.setattr(pooling, "_CHUNK_VALUES", 1000)
    train, val = (RecordingSource(**vars(make_source(20, seed))) for seed in (1, 2))
    reserved_bytes = get_memory_budget().reserved_bytes
    with limit_memory(reserved_bytes + limit):
        model = fit_ensemble(train, val)
    expected = {(index, layer): 1 for index in range(20) for layer in model.needs.layers}
    assert Counter(val.reads) == expected
    assert Counter(train.reads) == expected | {(index, 0): wording_read_count for index in range(20)}
    assert get_memory_budget().reserved_bytes <= reserved_bytes


def test_directions_give_the_effect_of_a_shift_of_the_unit_states(monkeypatch):
    source = make_signal_source("last token", 30, 1)
    model = fit_ensemble(source, source)
    initial_scores, shift, normalize_states = explain_source(model, source), torch.randn(WIDTH), functional.normalize
    monkeypatch.setattr(functional, "normalize", lambda states, dim: normalize_states(states, dim=dim) + shift)
    differences = explain_source(model, source)["direction"] - initial_scores["direction"]
    assert model.directions.shape == (len(model.layers), WIDTH)
    np.testing.assert_allclose(differences, (model.directions @ shift).sum(), rtol=1e-3)


def test_a_mixture_trains_once_and_its_export_gives_the_cached_scores(tsplat, workspace, llama, tmp_path):
    for seed, name in enumerate(["first", "second"]):
        splits = {
            split: make_random_items(12, 3 * seed + index) for index, split in enumerate(["train", "val", "test"])
        }
        add_dataset(workspace, name, **splits)
        fill_cache(workspace, llama, name)
    tsplat("train-grid", "--donors", "first+second", "--targets", "second", "--methods", "ensemble", "--seeds", "0,1")
    ((run_id, seed, item_count),) = tsplat.query_rows("SELECT run_id, seed, n_train FROM runs")
    assert (seed, item_count) == (None, 24)

    api.export_detector(workspace, run_id, tmp_path / "detector")
    detector, item = api.load_detector(tmp_path / "detector"), splits["test"][0]
    query = "SELECT score, p_correct FROM scores WHERE item_id = ? ORDER BY candidate"
    scores, probabilities = zip(*tsplat.query_rows(query, item.id), strict=True)
    assert detector.score(item.context, item.candidates) == pytest.approx(scores, abs=0.01)
    assert detector.p_correct(item.context, item.candidates[0]) == pytest.approx(probabilities[0], abs=0.01)
