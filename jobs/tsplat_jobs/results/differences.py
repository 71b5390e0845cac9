"""Paired comparisons: between the methods of one donor, and between a mixture of donors and single donors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.interval_plot import Panel, draw_intervals, make_difference_point
from tsplat_jobs.results.means import TargetMean, format_panel_titles, format_target_count, rank_labels
from tsplat_jobs.results.outputs import Number, Output, Plot, Table
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.transfer import build_pair_table
from tsplat_jobs.results.variants import MOTION, PROBE, THREE_STREAM, StudyVariant

_Pair = tuple[StudyVariant, StudyVariant]

_PAPER_PAIRS = ((THREE_STREAM, PROBE), (THREE_STREAM, MOTION))
"""The differences that the paper claims to be positive."""
_MINUS = " \N{MINUS SIGN} "
_BEST = "best"


def build_method_differences(means: Sequence[TargetMean]) -> Iterator[Output]:
    """Yield one plot of the paired differences between methods, then a table of them for each model.

    A panel compares its best method with each other one, and has the paper's comparisons. No pair occurs twice.
    """
    means = [mean for mean in means if len(mean.ranking) > 1]
    if not means:
        return
    pairs_by_mean = {mean: _list_pairs(mean) for mean in means}
    titles, title_description = format_panel_titles(means)
    row_labels = [f"{_BEST}{_MINUS}{label}" for label in rank_labels(means)]
    row_labels += dict.fromkeys(label for pairs in pairs_by_mean.values() for label in pairs if label not in row_labels)
    row_labels = [label for label in row_labels if any(label in pairs for pairs in pairs_by_mean.values())]
    panels = []
    for (mean, pairs), title in zip(pairs_by_mean.items(), titles, strict=True):
        best_label = mean.comparison.get_label(mean.ranking[0])
        points = {label: make_difference_point(mean.compute_difference(*pair)) for label, pair in pairs.items()}
        notes = {f"{_BEST}{_MINUS}{best_label}": _BEST}
        notes |= {label: "\N{DAGGER}" for label, pair in _list_paper_pairs(mean).items() if label not in pairs}
        panels.append(Panel(mean.model, f"{title}\n{_BEST}: {best_label}", points, notes=notes))
    quantity = f"Difference in {means[0].comparison.metric} on {means[0].scope} targets"
    caption = (
        f"{quantity}, with paired 95% intervals over items and seeds.{title_description} The best method is selected "
        "on these same items, which favors it, and the intervals are not corrected for multiple comparisons."
    )
    if any(note != _BEST and label in row_labels for panel in panels for label, note in panel.notes.items()):
        caption += " \N{DAGGER} One of the two methods is the best, so a row above has this pair."
    yield Plot(caption, partial(draw_intervals, panels, row_labels, f"{quantity} (points)"))

    for model, model_means in groupby(means, key=lambda mean: mean.model):
        rows = [(mean.comparison, *pair) for mean in model_means for pair in pairs_by_mean[mean].values()]
        for table in build_pair_table(f"Differences in {means[0].comparison.metric} of {model}", rows):
            yield replace(table, collapsed=True)


def _list_paper_pairs(mean: TargetMean) -> dict[str, _Pair]:
    comparison = mean.comparison
    return {
        _MINUS.join(map(comparison.get_label, pair)): pair
        for pair in _PAPER_PAIRS
        if all(variant in comparison.runs for variant in pair)
    }


def _list_pairs(mean: TargetMean) -> dict[str, _Pair]:
    """Return the pairs of a panel by row label. A pair of the paper that has the best method is listed once."""
    best_variant, *other_variants = mean.ranking
    pairs = {
        f"{_BEST}{_MINUS}{mean.comparison.get_label(variant)}": (best_variant, variant) for variant in other_variants
    }
    return pairs | {label: pair for label, pair in _list_paper_pairs(mean).items() if best_variant not in pair}


def build_mixture_differences(means: Sequence[TargetMean]) -> Iterator[Output]:
    """Yield, for each mixture among `means`, a plot and a table of its accuracy minus that of each single donor."""
    for mixture_mean in means:
        if len(mixture_mean.comparison.donor_datasets) > 1:
            single_donors = [
                mean.comparison
                for mean in means
                if mean.model == mixture_mean.model and len(mean.comparison.donor_datasets) == 1
            ]
            yield from _compare_mixture(mixture_mean, single_donors)


def _compare_mixture(mixture_mean: TargetMean, single_donors: Sequence[Comparison]) -> Iterator[Output]:
    mixture = mixture_mean.comparison
    heading = f"{mixture_mean.model}, trained on {mixture.title}"
    panels, rows = [], []
    for single_donor in single_donors:
        targets = _intersect_unseen_targets(mixture, single_donor)
        differences = _compute_donor_differences(mixture, single_donor, targets) if targets else {}
        if differences:
            qualifiers = ", ".join([*single_donor.qualifiers, format_target_count(targets)])
            points = {label: make_difference_point(number) for label, number in differences.items()}
            panels.append(Panel(heading, f"minus {single_donor.title}\n{qualifiers}", points))
            item_count = sum(len(target.items) for target in targets)
            rows += [(str(single_donor), label, len(targets), item_count, cell) for label, cell in differences.items()]
    if not panels:
        return
    caption = (
        f"Mixture {mixture} minus each single donor: {mixture.metric} of {mixture_mean.model} in percentage points, "
        "with paired 95% intervals. Both are scored on the same items of the targets that are unseen for both."
    )
    x_label = f"Mixture{_MINUS}single donor: {mixture.metric} (points)"
    yield Plot(caption, partial(draw_intervals, panels, rank_labels([mixture_mean]), x_label))
    yield Table(caption, ("Single donor", "Method", "Targets", "Items", "Difference"), rows, collapsed=True)


def _intersect_unseen_targets(comparison: Comparison, other_comparison: Comparison) -> list[Target]:
    """Return the targets that are unseen for both donors, with the items that both were scored on."""
    other_item_sets = {target.name: target.item_set for target in other_comparison.get_unseen_targets()}
    targets = [
        comparison.results.get_target(target.name, target.item_set & other_item_sets[target.name])
        for target in comparison.get_unseen_targets()
        if target.name in other_item_sets
    ]
    return [target for target in targets if target.has_metric]


def _compute_donor_differences(
    comparison: Comparison, other_comparison: Comparison, targets: Sequence[Target]
) -> dict[str, Number]:
    """Return the difference between the donors for each method that both trained, by label."""
    differences = {}
    for variant in comparison.runs:
        if variant not in other_comparison.runs or not comparison.is_trained(variant):
            continue
        # Labels differ if only one of the runs has an outdated algorithm, which would confound the difference.
        if (label := comparison.get_label(variant)) == other_comparison.get_label(variant):
            estimate = comparison.estimate_accuracy(variant, targets)
            differences[label] = Number.from_estimate(estimate - other_comparison.estimate_accuracy(variant, targets))
    return differences
