"""Catalogs of synthetic scores, and readers of the tables and plots that are built from them."""

import json

import numpy as np

from tiny import add_dataset, make_random_items
from tsplat.cache.index import CacheIndex
from tsplat.catalog.records import GridRecord, RunRecord, ScoreRow
from tsplat.data.datasets import Datasets
from tsplat.io.hashing import compute_digest
from tsplat.model.resolution import Model
from tsplat_jobs.datasets.overlap import OverlapIndex
from tsplat_jobs.extract.job import ExtractConfig
from tsplat_jobs.report.sections import build_sections
from tsplat_jobs.results.caches import choose_caches
from tsplat_jobs.results.outputs import Table
from tsplat_jobs.train.evaluation import EvaluationRequest, summarize_scores
from tsplat_readers.metric import get_candidate_labels
from tsplat_readers.registry import METHODS, STANDARD_VARIANT

TRAIN_ITEMS = make_random_items(40, 1)
TEST_ITEMS = {
    "a": make_random_items(50, 2),
    "b": make_random_items(60, 3),
    "overlapping": TRAIN_ITEMS[:14] + make_random_items(30, 4),
    "copied": TRAIN_ITEMS[14:24],
}


class CatalogBuilder:
    """Publishes runs with seeded random scores, without training or extracting anything."""

    def __init__(self, workspace, model_directory):
        self.workspace, self.catalog = workspace, workspace.catalog
        self.model = Model.find(model_directory)
        add_dataset(workspace, "a", train=TRAIN_ITEMS, test=TEST_ITEMS["a"])
        add_dataset(workspace, "b", train=make_random_items(40, 5), test=TEST_ITEMS["b"])
        for name in ("overlapping", "copied"):
            add_dataset(workspace, name, test=TEST_ITEMS[name])
        self.datasets, self.overlap = Datasets(self.catalog), OverlapIndex(self.catalog)
        self.cache = self.add_cache("bare")
        self.catalog.publish([GridRecord(model=self.cache.model, cache_id=self.cache.id)])

    def add_cache(self, prompt, **options):
        cache = ExtractConfig(models=[], prompt=prompt, **options).build_settings(self.model, on_gpus=False)
        CacheIndex(self.catalog, cache).record_request(self.datasets.load_subset("a", "test"))
        return cache

    def add_run(self, method, donor=None, seed=None, targets=("a", "b"), limit=None, cache=None, signal=1, **fields):
        """Return the run's accuracy, 0 or 1, for each item id. `signal` is added to the correct scores."""
        cache, scorer_config = cache or self.cache, METHODS[method][STANDARD_VARIANT]
        run_id = compute_digest(method, donor, seed, cache.id, fields)
        config = {"kind": scorer_config.kind, "recipe": {"step_items": 16} if scorer_config.has_seed else None}
        defaults = {"algorithm_version": scorer_config.algorithm_version, "donors": [], "donor_versions": []}
        if donor:
            donors = donor.split("+")
            records = [self.datasets.get_record(name, split) for name in donors for split in ("train", "val")]
            versions = [f"{record.dataset}/{record.split}/{record.version}" for record in records]
            defaults |= {"donors": donors, "donor_versions": versions, "layer": 1}
            defaults |= {"n_train": 36 * len(donors), "n_val": 4 * len(donors)}
        if scorer_config.has_seed:
            defaults |= {"epochs": 2, "history": json.dumps([{"loss": 1.0}, {"loss": 0.5}])}
        run = RunRecord(
            run_id=run_id,
            model=cache.model,
            method=method,
            variant=STANDARD_VARIANT,
            donor=donor,
            seed=seed,
            config=json.dumps(config),
            cache_id=cache.id,
            grid_cache_id=cache.id,
            **defaults | fields,
        )
        self.catalog.publish([run])
        rng, accuracies = (
            np.random.default_rng([seed or 0, len(method), len(fields), len(cache.template)]),
            {},
        )
        for target in targets:
            subset = self.datasets.load_subset(target, "test", limit)
            is_correct = get_candidate_labels(subset.items)
            scores = rng.normal(size=len(is_correct)) + signal * is_correct
            request = EvaluationRequest(run, self.overlap.find_left_out(run.donor_versions, subset))
            record, score_rows = summarize_scores(request, subset, {"score": scores, "code": np.zeros_like(scores)})
            self.catalog.publish([record], bulk=(ScoreRow.TABLE, score_rows))
            offsets = np.cumsum([len(item.candidates) for item in subset.items])[:-1]
            for item, item_scores in zip(subset.items, np.split(scores, offsets), strict=True):
                accuracies[item.id] = int(item_scores.argmax() == item.label)
        self.overlap.publish()
        return accuracies

    def build_outputs(self, **options):
        """Return each section's tables and plots, by section name."""
        sections = build_sections(self.catalog, choose_caches(self.catalog, **options))
        return {section.name: section.outputs for section in sections}


def find_tables(outputs, caption_start):
    return [output for output in outputs if isinstance(output, Table) and output.caption.startswith(caption_start)]


def find_rows(outputs, caption_start):
    """Return the rows of the tables whose caption starts with `caption_start`, as dictionaries."""
    tables = find_tables(outputs, caption_start)
    return [dict(zip(table.header, row, strict=True)) for table in tables for row in table.rows]


def compute_percent(accuracies, items):
    return 100 * np.mean([accuracies[item.id] for item in items])


def find_columns(outputs, caption_start):
    """Return each column of the first matching table as a dictionary by the row's first cell."""
    rows = find_rows([find_tables(outputs, caption_start)[0]], caption_start)
    label_heading, *headings = rows[0]
    return {heading: {row[label_heading]: row[heading] for row in rows} for heading in headings}


def get_panels(plot):
    return plot.draw.args[0]
