"""Training curves, and the items on which methods disagree."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tsplat_jobs.results import plots
from tsplat_jobs.results.comparison import Comparison, format_run_label
from tsplat_jobs.results.outputs import Number, Plot, Table
from tsplat_jobs.results.targets import Target
from tsplat_readers.metric import compute_item_accuracy, count_candidates

_MAX_LISTED_ITEMS = 15
_HISTORY_TITLES = {
    "loss": "Loss",
    "train_accuracy": "Training accuracy",
    "val_accuracy": "Validation accuracy",
    "gate_saturation": "Saturated gates",
    "perplexity": "Codebook perplexity",
}


def build_training_plots(comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    """Yield the per-epoch curves of every run that is trained in epochs, in the first comparison that has it."""
    plotted_run_ids: set[str] = set()
    for comparison in comparisons:
        panels: dict[str, dict[str, tuple[Sequence[float], Sequence[float]]]] = defaultdict(dict)
        for run in (run for runs in comparison.runs.values() for run in runs):
            if not run.setup.epochs or run.first_evaluation.run_id in plotted_run_ids:
                continue
            plotted_run_ids.add(run.first_evaluation.run_id)
            history = json.loads(run.first_evaluation.history or "[]")
            label = f"{format_run_label(run.first_evaluation)}, seed {run.first_evaluation.seed}"
            for metric, title in _HISTORY_TITLES.items():
                if history and metric in history[0]:
                    panels[title][label] = (range(1, len(history) + 1), [epoch[metric] for epoch in history])
        if panels:
            caption = f"Training on {comparison}. A perplexity near 1 would mean that the codebook has collapsed."
            yield Plot(caption, partial(plots.draw_lines, panels, "Epoch", ""))


def build_disagreement_tables(comparisons: Sequence[Comparison]) -> Iterator[Table]:
    """Yield, for each comparison and target, the first items that some methods, but not all, answer correctly."""
    for comparison in comparisons:
        for target in comparison.targets:
            yield from _build_disagreement_table(comparison, target)


def _build_disagreement_table(comparison: Comparison, target: Target) -> Iterator[Table]:
    scores_by_method = {
        comparison.get_label(variant): comparison.get_first_seed_scores(variant, target)
        for variant in comparison.runs
        if variant.method != "length"
    }
    correct_method_counts = np.sum(
        [compute_item_accuracy(scores, target.items) for scores in scores_by_method.values()], axis=0
    )
    item_indices = np.flatnonzero((correct_method_counts > 0) & (correct_method_counts < len(scores_by_method)))
    candidate_counts = count_candidates(target.items)
    offsets = candidate_counts.cumsum() - candidate_counts
    rows = []
    for item_index in item_indices[:_MAX_LISTED_ITEMS]:
        item = target.items[item_index]
        for candidate_index, text in enumerate(item.candidates):
            cells = [
                Number(scores[offsets[item_index] + candidate_index], digits=2) for scores in scores_by_method.values()
            ]
            question = item.context if candidate_index == 0 else None
            rows.append((question, text, "correct" if candidate_index == item.label else "", *cells))
    if rows:
        caption = (
            f"{target.label}, trained on {comparison}: {min(len(item_indices), _MAX_LISTED_ITEMS)} of the "
            f"{len(item_indices):,} items that only some methods answer correctly, at their first seed."
        )
        yield Table(caption, ("Question", "Candidate", "Label", *scores_by_method), rows, collapsed=True)
