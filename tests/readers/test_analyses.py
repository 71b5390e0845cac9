"""The studies' statistics, on cases with known answers."""

import numpy as np
import pytest
import torch
from scipy import stats

from tiny import WORDS, make_random_items
from tsplat.cache.batch import read_batch
from tsplat_jobs.studies import STUDIES
from tsplat_readers.analysis import representations
from tsplat_readers.analysis.bootstrap import Estimate, Resampler
from tsplat_readers.analysis.classification import compute_classification_metrics
from tsplat_readers.metric import get_candidate_labels
from tsplat_readers.models.motion import MotionReader
from tsplat_readers.training.synthetic import SyntheticSource


def test_only_the_in_sample_majority_vote_overrates_uninformative_codes():
    is_correct, folds = np.arange(400) % 4 == 0, np.arange(400) // 80
    assert representations.compute_majority_vote(np.arange(400), is_correct).mean() == 1
    assert representations.compute_majority_vote(np.arange(400), is_correct, folds).mean() == 0.75
    assert representations.compute_majority_vote(np.arange(400) % 4, is_correct, folds).mean() == 1
    assert (
        representations.compute_majority_vote(np.array([0, 0, 0, 1]), np.array([True, True, False, False])).mean()
        == 0.75
    )


def test_wording_leakage_is_high_for_word_features_and_zero_for_noise():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 2, replace=False)) for _ in range(300)]
    word_features = np.array([[word in text.split() for word in WORDS] for text in texts], float)
    word_leakage, noise_leakage = (
        representations.measure_wording_leakage(features, texts, np.arange(300) % 5)
        for features in (word_features, rng.normal(size=word_features.shape))
    )
    assert word_leakage["r2"] > 0.95 and word_leakage["retrieval"] > 5
    assert abs(noise_leakage["r2"]) < 0.03 and noise_leakage["retrieval"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("shift", [0, 1.5])
def test_the_out_of_fold_auc_is_that_of_two_normal_distributions(shift):
    items = make_random_items(900)
    is_correct = get_candidate_labels(items)
    states = np.random.default_rng(0).normal(size=(len(is_correct), 40))
    states[:, 0] += shift * is_correct
    scores = representations.cross_validate_probe(states, is_correct, representations.assign_candidate_folds(items))
    assert compute_classification_metrics(scores, is_correct)["auc"] == pytest.approx(
        stats.norm.cdf(shift / 2**0.5), abs=0.035
    )


def test_differences_are_paired_and_cover_seeds():
    resampler, rng = Resampler(make_random_items(1000), 0), np.random.default_rng(0)
    baseline_accuracies = (rng.random(1000) < 0.5) * 1.0
    improved_accuracies = np.maximum(baseline_accuracies, rng.random(1000) < 0.05)
    gain = resampler.estimate(improved_accuracies) - resampler.estimate(baseline_accuracies)
    assert gain.interval == pytest.approx(
        stats.ttest_rel(improved_accuracies, baseline_accuracies).confidence_interval(), abs=0.002
    )
    seed_estimates = [resampler.estimate(np.full(1000, value)) for value in (0.25, 0.75)]
    assert (
        Estimate.average_over_seeds(seed_estimates, 0).interval == (0.25, 0.75)
        and Estimate.average_over_seeds(seed_estimates, 0).value == 0.5
    )


def test_wider_readers_have_the_papers_sizes():
    parameter_counts = [
        sum(map(torch.numel, variant.scorer_config.build(32, 4096).parameters()))
        for variant in STUDIES["width"].variants
    ]
    assert [round(parameter_count / 1e6, 1) for parameter_count in parameter_counts] == [
        4.8,
        5.1,
        10.6,
        11.3,
        25.7,
        27.3,
    ]


def test_unit_displacements_and_injection_equal_a_plain_lstm_with_wider_inputs():
    source = SyntheticSource.generate_random(2, 3, 8, question=2, answer=2)
    reader = MotionReader(3, 8, 32, unit=True)
    batch = read_batch(source, [0, 1], STUDIES["fusion"].variants[1].scorer_config.get_required_selection(3), "cpu")
    location_embeddings, weight = torch.randn(8, 5), torch.randn(256, 5)
    wide_lstm, weights = torch.nn.LSTM(13, 32, 2, bidirectional=True), reader.lstm.state_dict()
    for name, extra_columns in zip(("weight_ih_l0", "weight_ih_l0_reverse"), weight.chunk(2), strict=True):
        weights[name] = torch.cat([weights[name], extra_columns], 1)
    wide_lstm.load_state_dict(weights)
    steps = [
        torch.nn.functional.normalize(batch.states[path].float().diff(dim=1).flatten(0, 1)) for path in batch.paths()
    ]
    inputs = [
        torch.cat([sequence, extra_columns.expand(len(sequence), -1)], 1)
        for sequence, extra_columns in zip(steps, location_embeddings, strict=True)
    ]
    expected = torch.stack([wide_lstm(sequence)[1][0][2:].flatten() for sequence in inputs])
    torch.testing.assert_close(reader(batch, location_embeddings @ weight.T)[0], expected, atol=1e-5, rtol=0)
