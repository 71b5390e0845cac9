"""Groups a model's runs into comparisons, each of one training setup and one set of test items.

Every run of a comparison has a score for every item of every target, so tables have no missing cells and all
differences are paired. Runs that were scored on different items produce one comparison for each distinct item set.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from tsplat.data.benchmarks import BENCHMARKS
from tsplat.data.datasets import AUC_FAMILIES, MIXTURE_SEPARATOR
from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.queries import Evaluation
from tsplat_jobs.results.targets import ItemSet, Target, derive_seed
from tsplat_jobs.results.variants import StudyVariant
from tsplat_readers.analysis.bootstrap import Estimate
from tsplat_readers.registry import METHODS, ScorerConfig

Coverage = dict[str, ItemSet]
"""A set of test items for each target name."""


def format_run_label(evaluation: Evaluation) -> str:
    """Return the method and variant of `evaluation`, marked if its algorithm is outdated."""
    label = str(StudyVariant(evaluation.method, evaluation.variant))
    return f"{label} (outdated algorithm)" if is_outdated(evaluation) else label


def is_outdated(evaluation: Evaluation) -> bool:
    """Return whether the run of `evaluation` was trained by an earlier version of its method's algorithm."""
    if evaluation.kind == "recorded":
        return False
    return evaluation.algorithm_version < ScorerConfig(evaluation.kind).algorithm_version


@dataclass(frozen=True, order=True)
class TrainingSetup:
    """What the trained runs of a comparison share. The default is the setup of baselines, which have no donor."""

    donor: str = ""
    n_train: int = 0
    """0 for recorded scores, whose training is unknown."""
    n_val: int = 0
    epochs: int = 0
    """0 for methods that are not trained in epochs, such as the probe."""
    recipe: str = ""

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> TrainingSetup:
        """Return the setup of `evaluation`."""
        recipe = (evaluation.recipe or "") if evaluation.epochs else ""
        return cls(
            evaluation.donor or "", evaluation.n_train or 0, evaluation.n_val or 0, evaluation.epochs or 0, recipe
        )

    def includes(self, other: TrainingSetup) -> bool:
        """Return whether runs of `other` belong in this setup's tables: every field that `other` sets is equal."""
        if not other.donor:
            return True
        has_same_items = not other.n_train or (other.n_train, other.n_val) == (self.n_train, self.n_val)
        has_same_recipe = not other.epochs or (other.epochs, other.recipe) == (self.epochs, self.recipe)
        return other.donor == self.donor and has_same_items and has_same_recipe


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """A run, with its largest evaluation on each target."""

    evaluations: dict[str, Evaluation]

    @property
    def first_evaluation(self) -> Evaluation:
        """The first of `evaluations`. The fields that describe the run are equal in all of them."""
        return next(iter(self.evaluations.values()))

    @cached_property
    def variant(self) -> StudyVariant:
        return StudyVariant(self.first_evaluation.method, self.first_evaluation.variant)

    @cached_property
    def setup(self) -> TrainingSetup:
        return TrainingSetup.from_evaluation(self.first_evaluation)

    @cached_property
    def coverage(self) -> Coverage:
        return {name: ItemSet.from_evaluation(evaluation) for name, evaluation in self.evaluations.items()}

    def covers(self, coverage: Coverage) -> bool:
        """Return whether the run was scored on every item of `coverage`."""
        return _intersect_coverages(self.coverage, coverage) == coverage


@dataclass(frozen=True, eq=False)
class Comparison:
    """Variants that share a training setup, on test items that all of their runs were scored on."""

    results: ModelResults
    setup: TrainingSetup
    coverage: Coverage
    runs: dict[StudyVariant, list[ScoredRun]]
    """Each variant's runs, ordered by seed."""
    index: int = 0
    """The position among the comparisons of `setup`, by descending item count."""
    _estimates: dict[tuple[object, ...], Estimate] = field(default_factory=dict, init=False, repr=False)

    def __str__(self) -> str:
        return f"{self.title} ({', '.join(self.qualifiers)})" if self.qualifiers else self.title

    @property
    def title(self) -> str:
        return get_dataset_title(self.donor) or "no donor"

    @property
    def qualifiers(self) -> list[str]:
        """What distinguishes this comparison from others of its donor."""
        setup = self.setup
        qualifiers = []
        if setup.donor:
            qualifiers.append(f"{setup.n_train:,} items" if setup.n_train else "elsewhere")
        if setup.epochs:
            qualifiers.append("1 epoch" if setup.epochs == 1 else f"{setup.epochs} epochs")
        if any(map(self.results.is_excluded, self.donor_datasets)):
            qualifiers.append("excluded")
        if self.index:
            qualifiers.append(f"test set {self.index + 1}")
        return qualifiers

    @property
    def metric(self) -> str:
        """The name of what `estimate_accuracy` measures. It is the same for all targets."""
        return "AUC" if any(target.uses_auc for target in self.targets) else "selection accuracy"

    @property
    def donor(self) -> str:
        """The donor's name, or an empty string if the comparison has only baselines."""
        return self.setup.donor

    @property
    def donor_datasets(self) -> list[str]:
        return self.donor.split(MIXTURE_SEPARATOR)

    @cached_property
    def targets(self) -> list[Target]:
        """The targets whose metric is defined, with built-in benchmarks first."""
        names = [name for name in dict.fromkeys([*BENCHMARKS, *sorted(self.coverage)]) if name in self.coverage]
        targets = [self.results.get_target(name, self.coverage[name]) for name in names]
        return [target for target in targets if target.has_metric]

    def get_in_domain_targets(self) -> list[Target]:
        """Return the test splits of the donor's own datasets."""
        return [target for target in self.targets if target.name in self.donor_datasets]

    def get_averaged_targets(self, family: str | None = None) -> list[Target]:
        """Return the targets included in means: those of `family`, or of any family but `other`, unless excluded."""
        averaged_targets = [target for target in self.targets if target.family != "other" and not target.excluded]
        return [target for target in averaged_targets if family in (None, target.family)]

    def get_unseen_targets(self, family: str | None = None) -> list[Target]:
        """Return the averaged targets that are not among the donor's datasets."""
        return [target for target in self.get_averaged_targets(family) if target.name not in self.donor_datasets]

    def get_label(self, variant: StudyVariant) -> str:
        """Return the variant's name in tables and plots."""
        return format_run_label(self.runs[variant][0].first_evaluation)

    def get_first_seed_scores(self, variant: StudyVariant, target: Target, detail: str = "") -> np.ndarray:
        """Return the [candidate] scores of the variant's first run, or the entry `detail` of their `details`."""
        return self.results.get_scores(self.runs[variant][0].evaluations[target.name], target, detail)

    def estimate_run_accuracy(self, run: ScoredRun, targets: Sequence[Target]) -> Estimate:
        """Return one run's mean accuracy over `targets`, which must not be empty."""
        return Estimate.compute_mean(
            [self.results.estimate_accuracy(run.evaluations[target.name], target) for target in targets]
        )

    def estimate_accuracy(self, variant: StudyVariant, targets: Sequence[Target]) -> Estimate:
        """Return the variant's mean accuracy over its seeds and over `targets`, which must not be empty."""
        key = (variant, *targets)
        if key not in self._estimates:
            estimates = [self.estimate_run_accuracy(run, targets) for run in self.runs[variant]]
            self._estimates[key] = self.average_over_seeds(variant, estimates)
        return self._estimates[key]

    def average_over_seeds(self, variant: StudyVariant, estimates: Sequence[Estimate]) -> Estimate:
        """Return the mean of `estimates`, one for each of the variant's runs."""
        return Estimate.average_over_seeds(estimates, derive_seed(self.donor, str(variant)))

    def rank_variants(self, targets: Sequence[Target]) -> list[StudyVariant]:
        """Return the variants by descending mean accuracy over `targets`."""
        return sorted(self.runs, key=lambda variant: -self.estimate_accuracy(variant, targets).value)

    def is_trained(self, variant: StudyVariant) -> bool:
        """Return whether the variant's runs have a donor."""
        return bool(self.runs[variant][0].setup.donor)

    def estimate_difference(self, variant: StudyVariant, other: StudyVariant, targets: Sequence[Target]) -> Estimate:
        """Return the accuracy of `variant` minus that of `other`, paired by item."""
        return self.estimate_accuracy(variant, targets) - self.estimate_accuracy(other, targets)


def compare_grid(results: ModelResults, by_auc: bool = False) -> list[Comparison]:
    """Return the comparisons of the runs that the `results` view shows when this cache is selected.

    Each run appears on its own test items in one comparison. It also appears, restricted to fewer items, beside the
    runs that were scored on a subset of them. Baselines appear beside every donor in this way. The targets are
    those of multiple choice or, with `by_auc`, those of statements and labelled answers.
    """
    runs = _group_by_run(results.list_grid_evaluations(), by_auc)
    methods = dict.fromkeys([*METHODS, *sorted(run.variant.method for run in runs)])
    variants = [StudyVariant(method) for method in methods]
    baselines = [run for run in runs if not run.setup.donor]
    comparisons = []
    for setup in merge_setups(run.setup for run in runs):
        setup_runs = [run for run in runs if setup.includes(run.setup)]
        coverages = [run.coverage for run in setup_runs if run.setup.donor]
        # A baseline that was scored on fewer items is compared with the trained runs on those items.
        coverages += [_intersect_coverages(coverage, run.coverage) for coverage in coverages for run in baselines]
        comparisons += _build_comparisons(results, setup, setup_runs, variants, coverages)
    shown_coverages = [comparison.coverage for comparison in comparisons]
    remaining_coverages = [run.coverage for run in baselines if run.coverage not in shown_coverages]
    return comparisons + _build_comparisons(results, TrainingSetup(), baselines, variants, remaining_coverages)


def compare_variants(
    results: ModelResults, variants: Sequence[StudyVariant], all_setups: bool = False
) -> list[Comparison]:
    """Return the comparisons in which every one of `variants` has a run, on the items that they have in common.

    Each donor contributes its largest such training setup or, with `all_setups`, all of them, smallest first.
    """
    runs = [run for run in _group_by_run(results.evaluations) if run.variant in variants]
    comparisons_by_donor: dict[str, list[Comparison]] = {}
    for setup in merge_setups(run.setup for run in runs) or [TrainingSetup()]:
        setup_runs = _filter_newest_algorithm([run for run in runs if setup.includes(run.setup)])
        if not setup_runs:
            continue
        largest_coverages: dict[StudyVariant, Coverage] = {}
        for run in sorted(setup_runs, key=lambda run: _count_items(run.coverage)):
            largest_coverages[run.variant] = run.coverage
        common_coverage = reduce(_intersect_coverages, largest_coverages.values())
        coverages = [_intersect_coverages(run.coverage, common_coverage) for run in setup_runs]
        comparisons = _build_comparisons(results, setup, setup_runs, variants, coverages)
        if complete_comparisons := [comparison for comparison in comparisons if len(comparison.runs) == len(variants)]:
            smaller_setups = comparisons_by_donor.get(setup.donor, []) if all_setups else []
            comparisons_by_donor[setup.donor] = smaller_setups + complete_comparisons
    return [comparison for comparisons in comparisons_by_donor.values() for comparison in comparisons]


def _group_by_run(evaluations: Iterable[Evaluation], by_auc: bool = False) -> list[ScoredRun]:
    """Group the rows that `compare_grid` selects. They must be ordered by `n_sampled` within a run."""
    evaluations_by_run: dict[str, dict[str, Evaluation]] = defaultdict(dict)
    for evaluation in evaluations:
        if (evaluation.family in AUC_FAMILIES) == by_auc:
            evaluations_by_run[evaluation.run_id][evaluation.target] = evaluation
    return [ScoredRun(evaluations_by_target) for evaluations_by_target in evaluations_by_run.values()]


def _filter_newest_algorithm(runs: Sequence[ScoredRun]) -> list[ScoredRun]:
    """Drop each variant's runs of earlier algorithm versions, which would otherwise count as additional seeds."""
    versions = {run: run.first_evaluation.algorithm_version for run in runs}
    newest_versions = {run.variant: versions[run] for run in sorted(runs, key=versions.__getitem__)}
    return [run for run in runs if versions[run] == newest_versions[run.variant]]


def merge_setups(setups: Iterable[TrainingSetup]) -> list[TrainingSetup]:
    """Return the setups that have a donor and that no other setup includes, by donor and ascending size.

    Mixtures follow single donors.
    """
    donor_setups = {setup for setup in setups if setup.donor}
    return sorted(
        (setup for setup in donor_setups if not any(other.includes(setup) for other in donor_setups - {setup})),
        key=lambda setup: (MIXTURE_SEPARATOR in setup.donor, setup),
    )


def _intersect_coverages(first_coverage: Coverage, second_coverage: Coverage) -> Coverage:
    return {name: first_coverage[name] & second_coverage[name] for name in first_coverage if name in second_coverage}


def _count_items(coverage: Coverage) -> int:
    return sum(item_set.n_items for item_set in coverage.values())


def _build_comparisons(
    results: ModelResults,
    setup: TrainingSetup,
    runs: Sequence[ScoredRun],
    variants: Sequence[StudyVariant],
    coverages: Sequence[Coverage],
) -> list[Comparison]:
    """Return a comparison for each distinct non-empty coverage, with those of `runs` that cover it."""
    distinct_coverages = {frozenset(coverage.items()): coverage for coverage in coverages if coverage}
    comparisons = []
    for index, coverage in enumerate(sorted(distinct_coverages.values(), key=_count_items, reverse=True)):
        runs_by_variant = defaultdict(list)
        for run in runs:
            if run.covers(coverage):
                runs_by_variant[run.variant].append(run)
        ordered_runs = {variant: runs_by_variant[variant] for variant in variants if variant in runs_by_variant}
        comparisons.append(Comparison(results, setup, coverage, ordered_runs, index))
    return comparisons
