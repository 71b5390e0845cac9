"""Each method's mean over a set of targets, and the plot of these means."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from statistics import fmean

from tsplat_jobs.results.comparison import Comparison
from tsplat_jobs.results.interval_plot import Marker, Panel, draw_intervals
from tsplat_jobs.results.outputs import Number, Plot, mark_best
from tsplat_jobs.results.targets import Target
from tsplat_jobs.results.variants import StudyVariant


@dataclass(frozen=True, eq=False)
class TargetMean:
    """A comparison's means over some of its targets: one panel of a figure."""

    comparison: Comparison
    targets: Sequence[Target]
    scope: str = "unseen"
    """What `targets` are to the donor: `unseen` or `in-domain`."""

    @property
    def model(self) -> str:
        return self.comparison.results.model

    @cached_property
    def accuracies(self) -> dict[str, Number]:
        """Each variant's mean in percent, by label."""
        comparison = self.comparison
        return {
            comparison.get_label(variant): Number.from_estimate(comparison.estimate_accuracy(variant, self.targets))
            for variant in comparison.runs
        }

    @cached_property
    def ranking(self) -> list[StudyVariant]:
        """The variants, best first."""
        return self.comparison.rank_variants(self.targets)

    def compute_difference(self, variant: StudyVariant, other_variant: StudyVariant) -> Number:
        """Return the mean of `variant` minus that of `other_variant`, in percentage points, paired by item."""
        return Number.from_estimate(self.comparison.estimate_difference(variant, other_variant, self.targets))


def build_chance_cell(targets: Sequence[Target]) -> Number:
    """Return the expected mean over `targets` of random scores, in percent."""
    return Number(100 * fmean(target.chance for target in targets))


def format_target_count(targets: Sequence[Target], scope: str = "") -> str:
    """Return text such as `3 unseen targets`."""
    return " ".join(filter(None, [str(len(targets)), scope, "target" if len(targets) == 1 else "targets"]))


def select_means(grids: Sequence[Sequence[Comparison]]) -> list[TargetMean]:
    """Return one mean for each model and training setup, given each model's `compare_grid` for one metric.

    The means are over the unseen targets or, if no donor has any, the in-domain targets. Of a setup's test sets, the
    one with the most pairs of a method and an item is chosen. Baselines appear alone only for a model without donors.
    """
    scopes = {"unseen": Comparison.get_unseen_targets, "in-domain": Comparison.get_in_domain_targets}
    comparisons = [
        comparison for grid in grids for comparison in [comparison for comparison in grid if comparison.donor] or grid
    ]
    for scope, get_targets in scopes.items():
        means = [
            TargetMean(comparison, targets, scope) for comparison in comparisons if (targets := get_targets(comparison))
        ]
        if means:
            setup_groups = groupby(means, key=lambda mean: (mean.model, mean.comparison.setup))
            return [max(setup_means, key=_count_scored_items) for _, setup_means in setup_groups]
    return []


def _count_scored_items(mean: TargetMean) -> int:
    return len(mean.comparison.runs) * sum(len(target.items) for target in mean.targets)


def rank_labels(means: Sequence[TargetMean]) -> list[str]:
    """Return the methods' labels by descending accuracy, averaged over those of `means` that have the method."""
    labels = dict.fromkeys(label for mean in means for label in mean.accuracies)
    return sorted(
        labels, key=lambda label: -fmean(mean.accuracies[label].value for mean in means if label in mean.accuracies)
    )


def format_panel_titles(means: Sequence[TargetMean]) -> tuple[list[str], str]:
    """Return a title for each of `means`, and text to append to the caption with their shared qualifiers."""
    qualifier_lists = [[*mean.comparison.qualifiers, format_target_count(mean.targets)] for mean in means]
    shared_qualifiers = [name for name in qualifier_lists[0] if all(name in names for names in qualifier_lists)]
    titles = []
    for mean, qualifiers in zip(means, qualifier_lists, strict=True):
        distinct_qualifiers = ", ".join(name for name in qualifiers if name not in shared_qualifiers)
        donor_title = f"Trained on {mean.comparison.title}" if mean.comparison.donor else "No donor"
        titles.append(f"{donor_title}\n{distinct_qualifiers}".strip())
    subject = "All panels" if len(means) > 1 else "Setup"
    return titles, f" {subject}: {', '.join(shared_qualifiers)}." if shared_qualifiers else ""


def build_accuracy_plot(means: Sequence[TargetMean], row_labels: Sequence[str]) -> Plot:
    """Return a plot with a panel for each of `means`, which share a metric and a scope, and a chance line in each."""
    titles, title_description = format_panel_titles(means)
    panels = []
    for mean, title in zip(means, titles, strict=True):
        points = {}
        numbers = mark_best(list(mean.accuracies.values()))
        for variant, label, number in zip(mean.comparison.runs, mean.accuracies, numbers, strict=True):
            assert number
            marker = Marker.TRAINED if mean.comparison.is_trained(variant) else Marker.UNTRAINED
            points[label] = (number, Marker.BEST if number.is_best else marker)
        panels.append(Panel(mean.model, title, points, build_chance_cell(mean.targets).value))
    quantity = f"Mean {means[0].comparison.metric} on {means[0].scope} targets"
    caption = f"{quantity}, with 95% intervals over items and seeds. The dashed line is chance.{title_description}"
    if len({(mean.model, *mean.targets) for mean in means}) > len({mean.model for mean in means}):
        caption += " The test items differ between panels, so compare methods within a panel."
    return Plot(caption, partial(draw_intervals, panels, row_labels, f"{quantity} (%)"))
