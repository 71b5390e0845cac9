"""Gives each stream a separate head, and compares the sets of items that the streams answer correctly."""

from collections.abc import Iterator
from functools import partial
from itertools import compress, product

import numpy as np

from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison, compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.published import get_published_mean
from tsplat_jobs.results.transfer import describe_training
from tsplat_jobs.results.variants import StudyVariant
from tsplat_jobs.studies.base import Study
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.models.three_stream import STREAMS

_NAME = "late-fusion"
_LATE_FUSION = StudyVariant("late-fusion")


def _present_streams(study: Study, results: ModelResults) -> Iterator[Output]:
    for comparison in compare_variants(results, study.variants):
        if comparison.targets:
            yield from _present_comparison(comparison)


def _present_comparison(comparison: Comparison) -> Iterator[Output]:
    results, first_run = comparison.results, comparison.runs[_LATE_FUSION][0]
    rows, exclusive_counts, subset_counts, matrices = [], {}, {}, {}
    for target in comparison.targets:
        stream_scores = [comparison.get_first_seed_scores(_LATE_FUSION, target, stream) for stream in STREAMS]
        accuracies = np.stack(
            [compute_item_accuracy(scores, target.items) for scores in stream_scores]
        )  # [stream, item]
        estimates = {stream: target.estimate_mean(values) for stream, values in zip(STREAMS, accuracies, strict=True)}
        estimates["fused"] = comparison.estimate_run_accuracy(first_run, [target])
        estimates["oracle"] = target.estimate_mean(accuracies.max(axis=0))
        get_published_value = partial(get_published_mean, results.model, _NAME, [comparison.donor], keys=[target.name])
        cells = [Number.from_estimate(estimate, get_published_value(name)) for name, estimate in estimates.items()]
        exclusive_item_counts = accuracies[:, accuracies.sum(axis=0) == 1].sum(axis=1).astype(int).tolist()
        rows.append((target.label, *cells, *exclusive_item_counts))
        exclusive_counts[target.label] = dict(zip(STREAMS, exclusive_item_counts, strict=True))
        subset_counts[target.label] = _count_items_by_stream_subset(accuracies)
        matrices[target.label] = accuracies[:, np.lexsort(-accuracies[::-1])]

    header = ("Target", *STREAMS, "fused", "oracle", *(f"Only {stream}" for stream in STREAMS))
    caption = (
        f"Trained on {comparison}, first seed: selection accuracy in percent, and the number of items that only one "
        f"stream answers correctly.{describe_training(first_run)}"
    )
    yield Table(caption, header, rows)
    caption = f"Items that only one stream answers correctly. Trained on {comparison}."
    yield Plot(caption, partial(plots.draw_bars, exclusive_counts, "Items"))
    caption = "Items that exactly these streams answer correctly: M is motion, D direction and R region."
    yield Plot(caption, partial(plots.draw_bars, subset_counts, "Items"))
    caption = "Each column is an item, black where the stream is correct."
    yield Plot(caption, partial(plots.draw_matrices, matrices, STREAMS, "Items, sorted"))


def _count_items_by_stream_subset(accuracies: np.ndarray) -> dict[str, int]:
    """Count the items that exactly each subset of the streams answers correctly, given [stream, item] `accuracies`."""
    item_counts = {}
    for mask in sorted(product((1, 0), repeat=len(STREAMS)), key=sum, reverse=True):
        label = "+".join(stream[0].upper() for stream in compress(STREAMS, mask)) or "none"
        item_counts[label] = int(np.equal(accuracies.T, mask).all(axis=1).sum())
    return item_counts


STUDY = Study(
    name=_NAME,
    title="Each stream on its own (Table 10, Figures 7 to 9)",
    variants=[_LATE_FUSION],
    present=_present_streams,
)
