"""What the report opens with: the methods' accuracy on unseen targets, as one figure and in words."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.means import (
    TargetMean,
    build_accuracy_plot,
    build_chance_cell,
    format_target_count,
    rank_labels,
)
from tsplat_jobs.results.outputs import Number, Plot


def build_finding_plot(means: Sequence[TargetMean], grids: Sequence[Sequence[Comparison]]) -> Plot:
    """Return the plot of `means`, best method first. Its caption names the methods of `grids` that a panel omits."""
    plot = build_accuracy_plot(means, rank_labels(means))
    omitted_labels = {
        comparison.get_label(variant)
        for mean in means
        for grid in grids
        for comparison in grid
        if comparison.results is mean.comparison.results and comparison.setup == mean.comparison.setup
        for variant in comparison.runs.keys() - mean.comparison.runs.keys()
    }
    if not omitted_labels:
        return plot
    note = f"A panel omits methods that were not scored on all of its items: {', '.join(sorted(omitted_labels))}."
    return replace(plot, caption=f"{plot.caption} {note} The summary has them.")


def describe_finding(means: Sequence[TargetMean]) -> str:
    """Return which method is best in `means`, and whether its lead over the next one is outside the noise."""
    if len(means) == 1:
        return _describe_mean(means[0])
    means_by_winner: dict[str, list[TargetMean]] = defaultdict(list)
    contested_means = [mean for mean in means if len(mean.ranking) > 1]
    tied_means = [mean for mean in contested_means if _is_tied(mean)]
    for mean in contested_means:
        if mean not in tied_means:
            means_by_winner[mean.comparison.get_label(mean.ranking[0])].append(mean)
    labels = sorted(means_by_winner, key=lambda label: -len(means_by_winner[label]))
    sentences = []
    if labels:
        won_means = means_by_winner[labels[0]]
        values = sorted(mean.accuracies[labels[0]].value for mean in won_means)
        value_range = " to ".join(dict.fromkeys(f"{Number(value)}%" for value in (values[0], values[-1])))
        clear_lead_count = sum(mean.compute_difference(*mean.ranking[:2]).excludes_zero for mean in won_means)
        sentences.append(
            f"On {means[0].scope} targets, {labels[0]} has the highest mean {means[0].comparison.metric} in "
            f"{len(won_means)} of {len(means)} panels ({value_range}). Its lead over the next method is outside the "
            f"noise in {clear_lead_count or 'none'} of them."
        )
    if other_winners := [f"{label} in {len(means_by_winner[label])}" for label in labels[1:]]:
        sentences.append(f"Highest in other panels: {', '.join(other_winners)}.")
    if tied_means:
        sentences.append(f"The best methods are tied in {len(tied_means)} of {len(means)} panels.")
    return " ".join(sentences)


def _is_tied(mean: TargetMean) -> bool:
    """Return whether the two best variants are equal at the displayed precision."""
    numbers = [mean.accuracies[mean.comparison.get_label(variant)] for variant in mean.ranking[:2]]
    return len({number.format_fields()[0] for number in numbers}) == 1


def _describe_mean(mean: TargetMean) -> str:
    comparison, (best_variant, *other_variants) = mean.comparison, mean.ranking
    label = comparison.get_label(best_variant)
    value, interval, _ = mean.accuracies[label].format_fields()
    subject = f"{label}, trained on {comparison.title}," if comparison.is_trained(best_variant) else label
    text = (
        f"On {format_target_count(mean.targets, mean.scope)}, {subject} has a mean {comparison.metric} of {value}% "
        f"{interval}, where chance is {build_chance_cell(mean.targets)}%."
    )
    if not other_variants:
        return text
    lead = mean.compute_difference(best_variant, other_variants[0])
    lead_value, lead_interval, _ = lead.format_fields()
    return (
        f"{text} Its lead over the next method, {comparison.get_label(other_variants[0])}, is {lead_value} points "
        f"{lead_interval}, which is {'outside' if lead.excludes_zero else 'within'} the noise."
    )
