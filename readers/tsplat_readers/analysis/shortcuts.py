"""Rules that select answers without a model. High accuracy indicates a dataset artifact."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tsplat.data.items import Item
from tsplat.data.splits import partition_items
from tsplat_readers.analysis.bootstrap import compute_linearized_interval
from tsplat_readers.metric import (
    Accuracy,
    compute_auc_influences,
    count_candidates,
    expand_samples,
    get_candidate_labels,
    selection_accuracy,
)

LENGTH_RULES = ("shortest", "shortest-fair", "longest-fair")
CLASSIFIERS = ("bag-of-words", "surface-form")
LENGTH_THRESHOLD = 0.25
CLASSIFIER_THRESHOLD = 0.75
_FLAG_THRESHOLD = 0.05
_FOLD_COUNT = 5
MAX_CLASSIFIER_ITEMS = 20_000


@dataclass(frozen=True)
class Finding:
    """One rule's accuracy on a dataset."""

    rule: str
    result: Accuracy
    threshold: float | None
    """The normalized accuracy above which the dataset is excluded. None means never."""
    auc: float | None = None
    length_gap: float | None = None
    """The mean token count of the incorrect answers minus that of the correct answer."""
    can_exclude: bool = True
    """False for a model's own answers, whose length and style are properties of the model, not flaws of a dataset."""

    def _normalize_accuracy(self, accuracy: float) -> float:
        """Rescale `accuracy` so that chance is 0 and perfect accuracy is 1."""
        return (accuracy - self.result.chance) / (1 - self.result.chance)

    @property
    def excluded(self) -> bool:
        exceeds_threshold = (
            self.threshold is not None and self._normalize_accuracy(self.result.accuracy) > self.threshold
        )
        return self.can_exclude and exceeds_threshold

    @property
    def flagged(self) -> bool:
        """Whether it is excluded, or the interval's normalized lower bound exceeds `_FLAG_THRESHOLD`."""
        is_above_chance = self._normalize_accuracy(self.result.ci_low) > _FLAG_THRESHOLD
        return self.excluded or (self.threshold is not None and is_above_chance)


def _measure_rule(scores: np.ndarray, items: Sequence[Item], share_ties: bool = True) -> Accuracy:
    """Return the selection accuracy of [candidate] `scores` for multiple choice, and otherwise their AUC.

    The AUC is the accuracy on a random pair of a correct and an incorrect answer.
    """
    if items[0].is_multiple_choice:
        return selection_accuracy(scores, items, share_ties)
    auc, influences = compute_auc_influences(scores, items)
    return Accuracy(len(items), auc, *compute_linearized_interval(auc, influences, items), chance=0.5, n_ties=0)


def _compute_length_gap(lengths: np.ndarray, items: Sequence[Item]) -> float:
    """Return the mean of the incorrect answers' [candidate] `lengths` minus that of the correct ones."""
    sample_lengths, is_correct = expand_samples(items, lengths)
    incorrect_weights = None
    if items[0].is_multiple_choice:
        incorrect_counts = count_candidates(items) - 1
        incorrect_weights = (1 / incorrect_counts).repeat(incorrect_counts)
    return float(np.average(sample_lengths[~is_correct], weights=incorrect_weights) - sample_lengths[is_correct].mean())


def audit_lengths(items: Sequence[Item], lengths: Sequence[Sequence[int]], threshold: float) -> list[Finding]:
    """Return a finding for each of `LENGTH_RULES`. `lengths` has the token counts of each item's candidates."""
    flat_lengths = np.array([length for token_counts in lengths for length in token_counts])
    make_finding = partial(
        Finding, length_gap=_compute_length_gap(flat_lengths, items), can_exclude=not items[0].samples
    )
    return [
        # The paper's rule. Ties count as errors, so its accuracy is below chance and can mask a length bias.
        make_finding("shortest", _measure_rule(-flat_lengths, items, share_ties=False), None),
        make_finding("shortest-fair", _measure_rule(-flat_lengths, items), threshold),
        make_finding("longest-fair", _measure_rule(flat_lengths, items), threshold),
    ]


def extract_surface_ngrams(text: str) -> list[str]:
    """Return the character 2-grams and 3-grams of the text's shape, in which `Paris , 1.` is `Aa , 0.`."""
    shape = "".join(
        "A" if char.isupper() else "a" if char.isalpha() else "0" if char.isdigit() else char for char in text
    )
    shape = "^" + re.sub(r"([Aa0])\1+", r"\1", shape) + "$"
    return [shape[start : start + size] for size in (2, 3) for start in range(len(shape) - size + 1)]


def audit_answers(items: Sequence[Item]) -> list[Finding]:
    """Return an out-of-fold finding for each of `CLASSIFIERS`, which read only the answers.

    The list is empty if fewer than 2 folds of `items` have one of the labels.
    """
    from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

    folds = [fold for fold in partition_items(items, [1] * _FOLD_COUNT) if fold]
    label_counts = Counter(label for fold in folds for label in {label for item in fold for label in item.labels})
    if min(label_counts[True], label_counts[False]) < 2:
        return []
    items = [item for fold in folds for item in fold]
    fold_indices = np.repeat(range(len(folds)), [sum(len(item.candidates) for item in fold) for fold in folds])
    texts = [text for item in items for text in item.candidates]
    labels = get_candidate_labels(items)
    # The features are binary, since n-gram counts would duplicate the length rule.
    vectorizers = (
        TfidfVectorizer(token_pattern=r"\w+|^"),
        CountVectorizer(analyzer=extract_surface_ngrams, binary=True),
    )
    findings = []
    for rule, vectorizer in zip(CLASSIFIERS, vectorizers, strict=True):
        scores = _predict_out_of_fold(vectorizer.fit_transform(texts), labels, fold_indices)
        auc, _ = compute_auc_influences(scores, items)
        result = _measure_rule(scores, items)
        findings.append(Finding(rule, result, CLASSIFIER_THRESHOLD, auc, can_exclude=not items[0].samples))
    return findings


def _predict_out_of_fold(features: Any, labels: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    # The tolerance is tight, since answers that differ by one word have nearly equal scores.
    classifier = LogisticRegression(solver="newton-cg", tol=1e-8)
    return cross_val_predict(classifier, features, labels, cv=PredefinedSplit(fold_indices), method="decision_function")
