"""Metrics and losses of items with any number of correct candidates, against direct computations."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from tsplat.cache.batch import Batch
from tsplat.data.items import LabelledAnswer, make_answer_item
from tsplat_readers.analysis import shortcuts
from tsplat_readers.analysis.best_of_n import compute_best_of_n
from tsplat_readers.analysis.classification import compute_ranking_areas, compute_risk_curve
from tsplat_readers.learner import pairwise_loss
from tsplat_readers.metric import compute_chance_accuracy, compute_metrics, get_candidate_labels, has_both_labels
from tsplat_readers.steps import compute_first_error_influences, select_threshold


def make_labelled_item(question, labels):
    return make_answer_item(question, [LabelledAnswer(f"a{index}", label) for index, label in enumerate(labels)])


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=5))
def test_ranking_areas_equal_their_definitions_with_ties(pairs):
    scores, labels = map(np.array, zip(*pairs, strict=True))
    assume(0 < labels.mean() < 1)
    orders = [list(order) for order in permutations(range(len(pairs))) if (np.diff(scores[list(order)]) <= 0).all()]
    risks = np.mean([(~labels[order]).cumsum() / np.arange(1, len(pairs) + 1) for order in orders], axis=0)
    assert compute_risk_curve(scores, labels) == pytest.approx(risks)
    assert compute_ranking_areas(scores, labels) == pytest.approx(
        {
            "auprc": average_precision_score(labels, scores),
            "error_auprc": average_precision_score(~labels, -scores),
            "aurc": risks.mean(),
        }
    )


def test_the_auc_interval_resamples_questions():
    rng = np.random.default_rng(0)
    labels = np.repeat(rng.random(150) < 0.5, 6).reshape(150, 6)
    scores = labels + rng.normal(size=(150, 1)) + 0.1 * rng.normal(size=(150, 6))
    items = [make_labelled_item(f"q{index}", row) for index, row in enumerate(labels)]
    resamples = rng.integers(150, size=(400, 150))
    expected = np.quantile(
        [roc_auc_score(labels[rows].ravel(), scores[rows].ravel()) for rows in resamples], [0.025, 0.975]
    )
    metrics = compute_metrics(scores.ravel(), items)
    assert [metrics["auc_ci_low"], metrics["auc_ci_high"]] == pytest.approx(expected, abs=0.015)


def test_the_pairwise_loss_averages_over_each_questions_mixed_pairs():
    all_labels = [[True, False, True, False, False], [False, False], [True], [False, True]]
    items = [make_labelled_item("q", labels) for labels in all_labels]
    logits = torch.randn(10, requires_grad=True)
    expected = 0
    for item_logits, labels in zip(logits.split([5, 2, 1, 2]), map(torch.tensor, all_labels), strict=True):
        pairs = list(product(item_logits[labels], item_logits[~labels]))
        expected += sum(torch.log1p(torch.exp(incorrect - correct)) / len(pairs) for correct, incorrect in pairs)
    torch.testing.assert_close(pairwise_loss(logits, Batch(items, None)), expected)
    (gradient,) = torch.autograd.grad(pairwise_loss(logits[:3], Batch(items[1:3], None)), logits)
    assert not gradient.any()


def test_best_of_n_counts_votes_among_the_n_samples_only():
    answers = [LabelledAnswer(text, text == "right") for text in ("right", "right", "one", "two")]
    items = [make_answer_item("q", answers)]
    # In cyclic pairs the correct answer has both votes once, ties twice, and is absent once.
    assert [compute_best_of_n(items, None, n) for n in (1, 2, 4, 9)] == [compute_chance_accuracy(items), 0.5, 1, 1]
    assert [compute_best_of_n(items, get_candidate_labels(items), n) for n in (1, 2, 4)] == [0.5, 0.75, 1]


@given(st.lists(st.tuples(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(-1, 2)), max_size=8))
def test_the_threshold_has_the_highest_f1(solutions):
    solutions = [(scores, min(first_error, len(scores) - 1)) for scores, first_error in solutions]
    items = [
        make_answer_item(f"q{index}", [LabelledAnswer.from_steps(["step"] * len(scores), first_error)])
        for index, (scores, first_error) in enumerate(solutions)
    ]
    assume(has_both_labels(items))

    def compute_f1(threshold):
        hits = {False: [], True: []}
        for scores, first_error in solutions:
            prediction = next((step for step, score in enumerate(scores) if score < threshold), -1)
            hits[first_error == -1].append(prediction == first_error)
        error_accuracy, correct_accuracy = map(np.mean, hits.values())
        return error_accuracy * correct_accuracy and 2 / (1 / error_accuracy + 1 / correct_accuracy)

    step_scores = np.concatenate([scores for scores, _ in solutions]).astype(float)
    threshold = select_threshold(step_scores, items)
    assert compute_f1(threshold) == pytest.approx(max(map(compute_f1, range(6))))
    assert compute_first_error_influences(step_scores, items, threshold)["step_f1"][0] == pytest.approx(
        compute_f1(threshold)
    )


def test_audits_flag_length_and_style_without_excluding_a_models_answers():
    items = [
        make_answer_item(
            f"q{index}", [LabelledAnswer("Paris", True)] * (index % 2) + [LabelledAnswer("well, no idea", False)]
        )
        for index in range(40)
    ]
    lengths = [[len(text) for text in item.candidates] for item in items]
    _, shortest, longest = shortcuts.audit_lengths(items, lengths, shortcuts.LENGTH_THRESHOLD)
    assert (shortest.result.accuracy, longest.result.accuracy, shortest.length_gap) == (1, 0, 8)
    for finding in (shortest, *shortcuts.audit_answers(items)):
        assert finding.flagged and not finding.excluded
