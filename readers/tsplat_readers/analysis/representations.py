"""The statistics of the paper's studies. Arrays over candidates are in the order of the items."""

from collections.abc import Sequence

import numpy as np
import torch

from tsplat.data.items import Item
from tsplat.data.splits import partition_items
from tsplat.errors import TsplatError
from tsplat_readers.models.probe import ProbeConfig, fit_logistic

_FOLD_COUNT = 5
_TEXT_DIMENSIONS = 64
_NEIGHBOR_COUNT = 10


def assign_folds(items: Sequence[Item]) -> np.ndarray:
    """Return [item] fold indices, equal for related items. Raises `TsplatError` if there is only one fold."""
    folds_by_id = {
        item.id: fold
        for fold, fold_items in enumerate(partition_items(items, [1] * _FOLD_COUNT))
        for item in fold_items
    }
    if len(set(folds_by_id.values())) < 2:
        raise TsplatError(f"Cross-validation needs at least 2 non-empty folds, got 1 from {len(items)} items.")
    return np.array([folds_by_id[item.id] for item in items])


def assign_candidate_folds(items: Sequence[Item]) -> np.ndarray:
    """Return the result of `assign_folds` as [candidate] fold indices."""
    return np.repeat(assign_folds(items), [len(item.candidates) for item in items])


def compute_probe_scores(train_states: np.ndarray, is_correct: np.ndarray, test_states: np.ndarray) -> np.ndarray:
    """Fit the probe on `train_states`, and return its logits for `test_states`. States are [candidate, width]."""
    chunk = (torch.from_numpy(train_states).float(), torch.from_numpy(is_correct).float())
    weight, bias = fit_logistic([chunk], ProbeConfig().inverse_strength)
    return (torch.from_numpy(test_states).double() @ weight + bias).numpy()


def cross_validate_probe(states: np.ndarray, is_correct: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the probe's out-of-fold [candidate] logits for [candidate, width] `states`."""
    scores = np.empty(len(states))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        scores[is_held_out] = compute_probe_scores(states[~is_held_out], is_correct[~is_held_out], states[is_held_out])
    return scores


def compute_majority_vote(codes: np.ndarray, is_correct: np.ndarray, folds: np.ndarray | None = None) -> np.ndarray:
    """Return [candidate] booleans: whether the majority label of the candidate's code is its own label.

    With `folds`, the majority is taken over the other folds. Without, it includes the candidate, as in the paper.
    """
    matches_majority = np.empty(len(codes), bool)
    for fold in [None] if folds is None else np.unique(folds):
        is_held_out = np.ones(len(codes), bool) if folds is None else folds == fold
        is_training = is_held_out if folds is None else ~is_held_out
        margins = np.bincount(codes[is_training], np.where(is_correct[is_training], 1, -1), codes.max() + 1)
        # A tied or new code gets the overall majority label.
        majority_labels = np.where(margins == 0, margins.sum(), margins) > 0
        matches_majority[is_held_out] = majority_labels[codes[is_held_out]] == is_correct[is_held_out]
    return matches_majority


def measure_wording_leakage(features: np.ndarray, texts: Sequence[str], folds: np.ndarray) -> dict[str, float]:
    """Measure how well [text, size] `features` predict the wording of `texts`.

    Returns:
        "r2", the out-of-fold R² of a ridge regression to reduced TF-IDF vectors, and "retrieval", the TF-IDF
        similarity of nearest neighbors in feature space divided by that of random pairs.
    """
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import r2_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.neighbors import NearestNeighbors
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    tfidf = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]").fit_transform(texts)
    n_dimensions = min(_TEXT_DIMENSIONS, *(size - 1 for size in tfidf.shape))
    wording_vectors = TruncatedSVD(n_dimensions, random_state=0).fit_transform(tfidf)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 7, 17)))
    predicted_vectors = cross_val_predict(ridge, features, wording_vectors, cv=PredefinedSplit(folds))

    text_count = len(texts)
    neighbor_search = NearestNeighbors(n_neighbors=min(_NEIGHBOR_COUNT, text_count - 1), metric="cosine")
    neighbor_indices = neighbor_search.fit(features - features.mean(0)).kneighbors(return_distance=False)
    neighbor_similarity = np.mean([tfidf.multiply(tfidf[column]).sum() / text_count for column in neighbor_indices.T])
    random_similarity = (np.square(tfidf.sum(0)).sum() - text_count) / (text_count * (text_count - 1))
    return {
        "r2": float(r2_score(wording_vectors, predicted_vectors, multioutput="variance_weighted")),
        "retrieval": float(neighbor_similarity / random_similarity) if random_similarity > 1e-12 else float("nan"),
    }
