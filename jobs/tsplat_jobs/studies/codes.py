"""Measures the usage of the region reader's codebook, and how well a code alone predicts a candidate's label."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import entr

from tsplat.errors import TsplatError
from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison, compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.published import get_published_mean
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.transfer import describe_training
from tsplat_jobs.results.variants import THREE_STREAM
from tsplat_jobs.studies.base import Study
from tsplat_readers.analysis.bootstrap import Estimate
from tsplat_readers.analysis.representations import assign_candidate_folds, compute_majority_vote
from tsplat_readers.metric import count_candidates, get_candidate_labels
from tsplat_readers.models.three_stream import DetectorConfig

_NAME = "codes"


def _estimate_vote_accuracy(target: Target, codes: np.ndarray, folds: np.ndarray | None = None) -> Estimate:
    """Estimate the fraction of candidates whose label is the majority label of their code. Arrays are [candidate]."""
    matches_majority = compute_majority_vote(codes, get_candidate_labels(target.items), folds).astype(float)
    candidate_counts = count_candidates(target.items)
    return target.estimate_mean(
        np.add.reduceat(matches_majority, candidate_counts.cumsum() - candidate_counts), candidate_counts
    )


def _present_codes(study: Study, results: ModelResults) -> Iterator[Output]:
    for comparison in compare_variants(results, study.variants):
        yield from _present_comparison(comparison)


def _present_comparison(comparison: Comparison) -> Iterator[Output]:
    model = comparison.results.model
    rows, usage_by_target = [], {}
    for target in comparison.targets:
        try:
            folds = assign_candidate_folds(target.items)
        except TsplatError:
            # The target has too few independent items for a held-out vote.
            continue
        codes = comparison.get_first_seed_scores(THREE_STREAM, target, "code").astype(int)
        code_counts = np.bincount(codes, minlength=DetectorConfig.n_codes)
        held_out_vote = _estimate_vote_accuracy(target, codes, folds)
        base_rate = _estimate_vote_accuracy(target, np.zeros_like(codes))
        get_published_value = partial(get_published_mean, model, _NAME, [comparison.donor], keys=[target.name])
        rows.append(
            (
                target.label,
                Number(len(set(codes)), published=get_published_value("used"), digits=0),
                Number(np.exp(entr(code_counts / len(codes)).sum())),
                Number.from_estimate(_estimate_vote_accuracy(target, codes), get_published_value("vote")),
                Number.from_estimate(held_out_vote),
                Number.from_estimate(base_rate, get_published_value("base rate")),
                Number.from_estimate(held_out_vote - base_rate),
            )
        )
        usage_by_target[target.label] = np.sqrt(code_counts / code_counts.max())
    if not rows:
        return
    header = ("Target", "Codes", "Perplexity", "Vote", "Held-out vote", "Base rate", "Held out minus base")
    caption = (
        f"Trained on {comparison}, first seed: the percentage of candidates whose label is their code's majority "
        "label. The paper's vote includes the candidates that it is scored on, so it cannot fall below the base rate."
        f"{describe_training(comparison.runs[THREE_STREAM][0])}"
    )
    yield Table(caption, header, rows)
    caption = "Use of each code: the darker, the more candidates (square root, scaled within each row)."
    yield Plot(
        caption,
        partial(plots.draw_matrices, {"": np.stack(list(usage_by_target.values()))}, list(usage_by_target), "Code"),
    )


STUDY = Study(
    name=_NAME,
    title="The region codes (Tables 4 and 15, Figure 10)",
    variants=[THREE_STREAM],
    present=_present_codes,
)
