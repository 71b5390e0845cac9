from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap

from tsplat.data.items import make_item
from tsplat.errors import TsplatError
from tsplat_readers.analysis.bootstrap import Estimate, Resampler, compute_interval
from tsplat_readers.metric import compute_item_accuracy, selection_accuracy


def build_item(n_choices, label, index=0):
    return make_item(str(index), list("abcdef"[:n_choices]), label)


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=5), st.integers(0, 1)), min_size=1))
def test_item_accuracy_equals_a_plain_loop(rows):
    items = [build_item(len(scores), label) for scores, label in rows]
    flat_scores = np.array([score for scores, _ in rows for score in scores])
    expected_accuracies = [(scores[label] == max(scores)) / scores.count(max(scores)) for scores, label in rows]
    assert compute_item_accuracy(flat_scores, items, share_ties=True).tolist() == expected_accuracies
    assert compute_item_accuracy(flat_scores, items).tolist() == [accuracy == 1 for accuracy in expected_accuracies]


@pytest.mark.parametrize("label", [0, 3])
def test_a_constant_scorer_has_zero_accuracy_and_its_ties_are_counted(label):
    result = selection_accuracy(np.zeros(40), [build_item(4, label, index) for index in range(10)])
    assert (result.accuracy, result.n_ties, result.chance) == (0, 10, 0.25)


def test_nan_is_an_error():
    with pytest.raises(TsplatError, match="NaN"):
        selection_accuracy(np.array([1, np.nan]), [build_item(2, 0)])


def test_the_interval_equals_scipys_and_widens_when_items_share_a_source():
    values = (np.arange(400) // 10 % 3 == 0).astype(float)
    items = [build_item(2, 0, index) for index in range(400)]
    grouped_items = [replace(item, group_id=str(index // 10)) for index, item in enumerate(items)]
    for subset, group_values in ((items, values), (grouped_items, values[::10])):
        expected = bootstrap((group_values,), np.mean, method="percentile", rng=0).confidence_interval
        assert compute_interval(values, subset) == pytest.approx(expected, abs=1.1 / len(group_values) + 0.003)


def test_intervals_equal_those_that_format_1_stored():
    items = [replace(build_item(2, 0, index), group_id=str(index // 3)) for index in range(100)]
    scores = np.array([[index % 7, 2.5] for index in range(100)]).ravel()
    result = selection_accuracy(scores, items)
    assert (result.accuracy, result.ci_low, result.ci_high) == (0.56, 0.4489795918367347, 0.6666666666666666)


def test_one_accuracy_has_one_interval_alone_as_a_mean_of_one_and_within_a_larger_sample():
    items = [build_item(2, 0, index) for index in range(120)]
    values = (np.arange(120) % 3 == 0).astype(float)
    estimate = Resampler(items, seed=5).estimate(values)
    for equivalent_estimate in (
        estimate,
        Estimate.compute_mean([estimate]),
        Estimate.average_over_seeds([estimate], seed=1),
    ):
        assert (
            equivalent_estimate.interval
            == compute_interval(values, items)
            == compute_interval(values[::-1], items[::-1])
        )

    for included_count in (1, 50):
        is_included = np.arange(120) < included_count
        subset_estimate = Resampler(items, seed=5).estimate(values * is_included, is_included)
        assert (subset_estimate.value, subset_estimate.interval) == (
            values[:included_count].mean(),
            compute_interval(values[:included_count], items[:included_count]),
        )
        assert subset_estimate.replicates.mean() == pytest.approx(subset_estimate.value, abs=0.01)
