"""Best-of-n accuracy as a function of n, from questions with more than n samples."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tsplat.data.items import Item
from tsplat.data.splits import normalize_text


def list_vote_groups(item: Item) -> np.ndarray:
    """Return a [candidate] index that is equal for equal final answers, and -1 for a candidate without one."""
    answers = list(map(normalize_text, item.final_answers or item.candidates))
    return np.array([answers.index(answer) if answer else -1 for answer in answers])


def count_votes(groups: np.ndarray) -> np.ndarray:
    """Return, for [sample] `groups` of `list_vote_groups`, the number of samples that vote for each one's answer."""
    vote_counts = Counter(groups[groups >= 0].tolist())
    return np.array([vote_counts[group] for group in groups.tolist()])


def compute_best_of_n(items: Sequence[Item], scores: np.ndarray | None, sample_count: int) -> float:
    """Return the accuracy of selecting from `sample_count` of each question's samples, or from all if it has fewer.

    It is the mean over every run of that many consecutive samples, in cyclic order. A tie counts as a random pick.

    Args:
        items: Questions with labelled answers.
        scores: [candidate] scores. None selects by majority vote among the `sample_count` samples.
        sample_count: n.
    """
    accuracies = []
    offset = 0
    for item in items:
        positions = np.arange(len(item.samples))
        windows = np.array(item.samples)[(positions[:, None] + positions[:sample_count]) % len(positions)]
        if scores is None:
            window_scores = np.array(list(map(count_votes, list_vote_groups(item)[windows])))
        else:
            window_scores = scores[offset + windows]
        is_highest = window_scores == window_scores.max(1, keepdims=True)
        accuracies.append(np.mean((is_highest & np.array(item.labels)[windows]).sum(1) / is_highest.sum(1)))
        offset += len(item.candidates)
    return float(np.mean(accuracies))
