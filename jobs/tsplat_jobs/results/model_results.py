"""Loads one model's results on one cache from the catalog."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tsplat.catalog import Catalog
from tsplat.catalog.queries import get_verdicts, load_scores
from tsplat.catalog.records import MeasureRecord
from tsplat.data.datasets import Datasets
from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.results import queries
from tsplat_jobs.results.published import REBUILT_DATASETS, load_published_values
from tsplat_jobs.results.queries import Evaluation
from tsplat_jobs.results.targets import ItemSet, Target, TargetSubset
from tsplat_readers.analysis.bootstrap import Estimate
from tsplat_readers.metric import compute_item_accuracy, count_candidates
from tsplat_readers.registry import STANDARD_VARIANT
from tsplat_readers.steps import count_steps


class ModelResults:
    """A model's test results on one cache and on the datasets' current versions, at every training size.

    Args:
        catalog: The workspace's catalog.
        model: The model's canonical name.
        cache_id: The cache. Scores that were recorded without a cache are included with any, and with None.
    """

    def __init__(self, catalog: Catalog, model: str, cache_id: str | None) -> None:
        self.model = model
        self.cache_id = cache_id
        self.verdicts = get_verdicts(catalog)
        """Rows of `verdicts`, by dataset."""
        self.evaluations = queries.list_evaluations(catalog, model, cache_id)
        """Rows of `all_results` with some columns of `runs`, ordered by seed."""
        self._catalog = catalog
        self._datasets = Datasets(catalog)
        self._subsets: dict[tuple[str, int], TargetSubset] = {}
        self._targets: dict[tuple[str, ItemSet], Target] = {}
        self._scores: dict[tuple[str, str], Mapping[str, np.ndarray]] = {}
        self._accuracies: dict[Target, dict[str, Estimate]] = defaultdict(dict)

    def list_grid_evaluations(self) -> list[Evaluation]:
        """Return the evaluations that the `results` view shows when this cache is selected."""
        return [row for row in self.evaluations if row.latest and row.variant == STANDARD_VARIANT]

    def is_excluded(self, dataset: str) -> bool:
        """Return whether the audit excludes `dataset` from means."""
        return dataset in self.verdicts and self.verdicts[dataset].excluded

    def get_target(self, name: str, item_set: ItemSet) -> Target:
        """Return the items `item_set` of the test split of the dataset `name`."""
        if (name, item_set) not in self._targets:
            record = self._datasets.get_record(name, "test")
            qualifiers = [f"n={item_set.n_items:,}"]
            if item_set.left_out:
                qualifiers.append(f"{len(item_set.left_out):,} left out")
            if item_set.n_sampled < record.n_items or record.is_subset:
                qualifiers.append("subset")
            if name in REBUILT_DATASETS and load_published_values(self.model):
                qualifiers.append("rebuilt")
            if self.is_excluded(name):
                qualifiers.append("excluded")
            label = f"{get_dataset_title(name)} ({', '.join(qualifiers)})"
            subset = self._get_subset(name, item_set.n_sampled)
            self._targets[name, item_set] = Target(subset, item_set, record.family, self.is_excluded(name), label)
        return self._targets[name, item_set]

    def get_scored_target(self, evaluation: Evaluation) -> Target:
        """Return the items that `evaluation` was scored on."""
        return self.get_target(evaluation.target, ItemSet.from_evaluation(evaluation))

    def _get_subset(self, name: str, n_sampled: int) -> TargetSubset:
        if (name, n_sampled) not in self._subsets:
            items = self._datasets.load_subset(name, "test", n_sampled).items
            self._subsets[name, n_sampled] = TargetSubset(name, sorted(items, key=lambda item: item.id))
        return self._subsets[name, n_sampled]

    def get_scores(self, evaluation: Evaluation, target: Target, detail: str = "") -> np.ndarray:
        """Return an evaluation's [candidate] scores, or the entry `detail` of their `details`.

        `target` is the evaluation's own items or a subset of them.
        """
        if (target.name, detail) not in self._scores:
            # One query for all of the dataset's evaluations, since each query scans every score file.
            evaluation_ids = [row.evaluation_id for row in self.evaluations if row.target == target.name]
            self._scores[target.name, detail] = load_scores(self._catalog, evaluation_ids, detail)
        scores = self._scores[target.name, detail][evaluation.evaluation_id]
        scored_target = self.get_scored_target(evaluation)
        if scored_target is target:
            return scores
        return scores[_build_candidate_mask(scored_target, target)]

    def estimate_accuracy(self, evaluation: Evaluation, target: Target) -> Estimate:
        """Return an evaluation's accuracy on `target`, or its AUC if `target.uses_auc`.

        On the evaluation's own items, that is the stored value, and the stored interval if there is one.
        """
        estimates = self._accuracies[target]
        if evaluation.evaluation_id not in estimates:
            estimate_metric = self._estimate_auc if target.uses_auc else self.estimate_selection_accuracy
            estimates[evaluation.evaluation_id] = estimate_metric(evaluation, target)
        return estimates[evaluation.evaluation_id]

    def estimate_selection_accuracy(self, evaluation: Evaluation, target: Target) -> Estimate:
        """Return an evaluation's selection accuracy on `target`, which is best-of-n for labelled answers."""
        estimate = target.estimate_mean(compute_item_accuracy(self.get_scores(evaluation, target), target.items))
        if self.get_scored_target(evaluation) is not target:
            return estimate
        assert evaluation.accuracy is not None and evaluation.ci_low is not None and evaluation.ci_high is not None
        return replace(estimate, value=evaluation.accuracy, interval=(evaluation.ci_low, evaluation.ci_high))

    def _estimate_auc(self, evaluation: Evaluation, target: Target) -> Estimate:
        estimate = target.estimate_auc(self.get_ranking_scores(evaluation, target))
        if self.get_scored_target(evaluation) is not target:
            return estimate
        assert evaluation.auc is not None
        if evaluation.auc_ci_low is not None and evaluation.auc_ci_high is not None:
            estimate = replace(estimate, interval=(evaluation.auc_ci_low, evaluation.auc_ci_high))
        return replace(estimate, value=evaluation.auc)

    def get_ranking_scores(self, evaluation: Evaluation, target: Target) -> np.ndarray:
        """Return the [candidate] values that rank answers across questions: the probabilities, or else the scores."""
        return self.get_scores(evaluation, target, "" if evaluation.brier is None else queries.PROBABILITY)

    def get_step_scores(self, evaluation: Evaluation, target: Target) -> np.ndarray:
        """Return the [step] scores of a run that was trained on steps. `target` is as in `get_scores`."""
        scored_target = self.get_scored_target(evaluation)
        step_mask = _build_candidate_mask(scored_target, target).repeat(count_steps(scored_target.items))
        return queries.load_step_scores(self._catalog, evaluation.evaluation_id)[step_mask]

    def load_probabilities(self, evaluation: Evaluation) -> np.ndarray:
        """Return the [candidate] `p_correct` of a calibrated method's evaluation."""
        return self.get_scores(evaluation, self.get_scored_target(evaluation), queries.PROBABILITY)

    def load_measures(self, analysis: str) -> list[MeasureRecord]:
        """Return the rows of `all_measures` for `analysis`, ordered by layer."""
        return queries.list_measures(self._catalog, self.model, self.cache_id, analysis)


def _build_candidate_mask(scored_target: Target, target: Target) -> np.ndarray:
    """Return [candidate of `scored_target`] booleans that are true where the candidate's item is in `target`."""
    is_included = np.isin(scored_target.item_set.ranks, target.item_set.ranks)
    return is_included.repeat(count_candidates(scored_target.items))
