"""The catalog queries of `results`, and their row types."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tsplat.cache.settings import CacheSettings
from tsplat.catalog import Catalog
from tsplat.catalog.records import AuditRecord, GridRecord, MeasureRecord


@dataclass(frozen=True)
class Evaluation:
    """A test row of `all_results`, with some columns of its run."""

    evaluation_id: str
    run_id: str
    model: str
    grid_cache_id: str | None
    method: str
    variant: str
    kind: str
    """The scorer's kind, or "recorded" for scores that were computed elsewhere."""
    algorithm_version: int
    donor: str | None
    seed: int | None
    n_train: int | None
    n_val: int | None
    epochs: int | None
    recipe: str | None
    """The training configuration, as JSON."""
    history: str | None
    """The metrics of each epoch, as JSON."""
    n_steps: int | None
    train_accuracy: float | None
    layer: int | None
    n_parameters: int | None
    target: str
    family: str
    n_items: int
    n_sampled: int
    left_out: Sequence[int]
    latest: bool
    accuracy: float | None
    ci_low: float | None
    ci_high: float | None
    auc: float | None
    brier: float | None
    calibration_error: float | None
    auc_ci_low: float | None
    auc_ci_high: float | None
    val_accuracy: float | None
    step_threshold: float | None
    step_auc_ci_low: float | None
    step_auc_ci_high: float | None
    step_f1_ci_low: float | None
    step_f1_ci_high: float | None


@dataclass(frozen=True)
class ScoredCache:
    """A model and a cache that has results. `cache_id` is None for scores that were recorded without a cache."""

    model: str
    cache_id: str | None


PROBABILITY = "p_correct"
"""As the `detail` of `load_scores`, it selects the calibrated probabilities."""

_EVALUATIONS = """
    SELECT * FROM all_results JOIN (
        SELECT run_id, n_val, layer, n_parameters, history, status, val_accuracy, step_threshold,
               config ->> 'kind' AS kind, config ->> 'recipe' AS recipe
        FROM runs) USING (run_id)"""

_PROVENANCE_QUERIES = {
    "Datasets.": """
        SELECT dataset, split, n_items, n_rows, n_published, source, source_sha256[:12] AS sha256, version
        FROM splits ORDER BY ALL""",
    "Generated datasets.": "SELECT DISTINCT dataset, generation FROM splits WHERE generation IS NOT NULL ORDER BY ALL",
    "Caches.": """
        SELECT model, model_revision, weights_id, cache_id, prompt, dtype, tokens, bits, control, sum(n_cached) AS items
        FROM all_extractions WHERE current GROUP BY ALL ORDER BY ALL""",
    "Test items that a donor trains on.": "FROM overlap WHERE n_shared > 0 ORDER BY ALL",
    "Code and machines.": """
        SELECT code_version, host, count(*) AS runs, max(finished_at)::DATE AS latest, libraries
        FROM runs GROUP BY ALL ORDER BY ALL""",
    "Runs.": """
        SELECT run_id, model, method, variant, algorithm_version, donor, seed, n_train, epochs, best_epoch, n_steps,
               status, cache_id
        FROM runs WHERE fresh ORDER BY model, method, variant, donor, seed, run_id""",
    "Failures.": "FROM failures",
}


def list_evaluations(catalog: Catalog, model: str, cache_id: str | None) -> list[Evaluation]:
    """Return a model's test evaluations on `cache_id` or on no cache, by seed, run, target and `n_sampled`."""
    sql = f"""{_EVALUATIONS}
        WHERE model = ? AND (grid_cache_id IS NULL OR grid_cache_id = ?) AND fresh AND split = 'test'
        ORDER BY seed, run_id, target, n_sampled"""
    return catalog.select(Evaluation, sql, model, cache_id)


def load_step_scores(catalog: Catalog, evaluation_id: str) -> np.ndarray:
    """Return an evaluation's [step] scores, in item id order."""
    sql = """
        SELECT step_scores FROM score_rows JOIN evaluations USING (record_id, run_id)
        WHERE evaluation_id = ? ORDER BY item_id, candidate"""
    return catalog.query(sql, evaluation_id)["step_scores"].combine_chunks().flatten().to_numpy()


def count_extracted_items(catalog: Catalog, model: str, cache_id: str | None) -> dict[tuple[str, str], int]:
    """Return the item count of the cache's largest request, by dataset and split: what a job without limits uses."""
    sql = "SELECT dataset, split, n_items FROM requests WHERE model = ? AND cache_id = ? AND latest"
    return {(row["dataset"], row["split"]): row["n_items"] for row in catalog.query_rows(sql, model, cache_id)}


def list_measures(catalog: Catalog, model: str, cache_id: str | None, analysis: str) -> list[MeasureRecord]:
    """Return the rows of `all_measures` for one model, cache and analysis, by layer and subject."""
    sql = "FROM all_measures WHERE model = ? AND cache_id = ? AND analysis = ? ORDER BY layer, subject"
    records = catalog.select(MeasureRecord, sql, model, cache_id, analysis)
    # Arrow returns a map as a list of pairs.
    return [replace(record, figures=dict(record.figures)) for record in records]


def list_scored_caches(catalog: Catalog) -> list[ScoredCache]:
    """Return the caches that have results or measurements, or are selected."""
    sql = """
        SELECT model, grid_cache_id AS cache_id FROM all_results WHERE fresh AND variant = 'standard'
        UNION SELECT model, cache_id FROM all_measures
        UNION SELECT model, cache_id FROM grids
        ORDER BY ALL"""
    return catalog.select(ScoredCache, sql)


def list_selected_caches(catalog: Catalog) -> list[GridRecord]:
    """Return the cache of each model that `results` shows."""
    return catalog.select(GridRecord, "FROM grids")


def list_cache_settings(catalog: Catalog) -> list[CacheSettings]:
    """Return the settings of every cache, including removed caches, whose results remain in the catalog."""
    sql = """
        SELECT DISTINCT ON (model, cache_id) * EXCLUDE (item_ids) FROM extraction_records
        WHERE extraction_id IS NOT NULL ORDER BY model, cache_id"""
    return [CacheSettings.from_row(row) for row in catalog.query_rows(sql)]


def list_audits(catalog: Catalog) -> list[AuditRecord]:
    """Return the audits of the datasets' current versions."""
    return catalog.select(AuditRecord, "FROM audits ORDER BY dataset, split, tokenizer, rule")


def list_withheld_results(catalog: Catalog) -> list[Evaluation]:
    """Return the evaluations of complete runs that `results` omits because they may include training items."""
    sql = f"{_EVALUATIONS} WHERE may_leak AND status = 'complete' ORDER BY model, donor, target, method, seed"
    return catalog.select(Evaluation, sql)


def load_provenance_tables(catalog: Catalog) -> dict[str, pa.Table]:
    """Return the tables of datasets, caches, overlap, code versions, runs and failures, by caption."""
    return {caption: catalog.query(sql) for caption, sql in _PROVENANCE_QUERIES.items()}
