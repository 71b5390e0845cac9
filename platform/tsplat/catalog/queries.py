"""The queries that jobs run over the catalog's views, with typed results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tsplat.catalog import Catalog
from tsplat.catalog.records import AuditRecord, OverlapRecord, Record, RunRecord, ShardRecord
from tsplat.catalog.views import TRANSFER_VIEWS


@dataclass(frozen=True, kw_only=True)
class ApplicableAudit(AuditRecord):
    outdated: bool
    """True if it is of an earlier version, which applies until the current version is audited."""


@dataclass(frozen=True)
class Verdict:
    """A row of `verdicts`."""

    dataset: str
    excluded: bool = False
    shortcut: str | None = None
    shortcut_accuracy: float | None = None


@dataclass(frozen=True)
class Request:
    """A row of `requests`."""

    dataset: str
    split: str
    n_items: int
    extraction_id: str
    model: str
    latest: bool
    outdated: bool
    is_whole_split: bool


@dataclass(frozen=True)
class ExtractionStatus:
    """The progress of the latest request for a cache and split."""

    model: str
    cache_id: str
    prompt: str
    control: str | None
    dataset: str
    split: str
    n_cached: int
    n_items: int
    n_tokens: int
    bytes: int
    complete: bool
    outdated: bool


@dataclass(frozen=True)
class RunStatus:
    """The columns of `runs` that identify a run."""

    run_id: str
    model: str
    prompt: str | None
    method: str
    variant: str
    donor: str | None
    seed: int | None
    status: str
    val_accuracy: float | None
    has_detector: bool


@dataclass(frozen=True)
class Failure:
    """A row of `failures`. `target` is None if training failed."""

    run_id: str
    target: str | None
    error: str


@dataclass(frozen=True)
class TransferCell:
    """A row of `transfer_by_target`, with the means of its row of `transfer`."""

    donor: str | None
    method: str
    target: str
    accuracy: float | None
    mean_accuracy: float | None
    id_accuracy: float | None
    ood_accuracy: float | None


def _select_values(catalog: Catalog, sql: str, *parameters: object) -> list[str]:
    return list(catalog.query(sql, *parameters)[0].to_pylist())


def list_record_ids(catalog: Catalog, record_type: type[Record], **conditions: Sequence[str]) -> list[str]:
    """Return the ids of the records, superseded or not, whose columns each have one of the listed values."""
    where_clause = " AND ".join(f"list_contains(?::VARCHAR[], {column})" for column in conditions)
    sql = f"SELECT DISTINCT record_id FROM {record_type.TABLE} WHERE {where_clause}"
    return _select_values(catalog, sql, *map(list, conditions.values()))


def list_applicable_audits(catalog: Catalog) -> list[ApplicableAudit]:
    return catalog.select(ApplicableAudit, "FROM applicable_audits")


def list_unaudited_datasets(catalog: Catalog) -> list[str]:
    """Return the extracted datasets whose current version has no audit, or that an outdated audit excludes."""
    sql = """
        SELECT DISTINCT dataset FROM requests WHERE latest AND split != 'val' AND (
            (dataset, split) NOT IN (SELECT (dataset, split) FROM audits)
            OR dataset IN (SELECT dataset FROM applicable_audits WHERE outdated AND excluded))"""
    return _select_values(catalog, sql)


def get_verdicts(catalog: Catalog) -> dict[str, Verdict]:
    """Return the audited datasets' verdicts, by dataset."""
    return {verdict.dataset: verdict for verdict in catalog.select(Verdict, "FROM verdicts")}


def list_overlap_records(catalog: Catalog) -> list[OverlapRecord]:
    """Return the overlaps of all versions."""
    return catalog.select(OverlapRecord, "FROM overlap_records")


def list_overlaps(catalog: Catalog, donors: Sequence[str], targets: Sequence[str]) -> list[OverlapRecord]:
    """Return the current pairs of `donors` and `targets` that share items."""
    records = catalog.select(OverlapRecord, "FROM current_overlap WHERE n_shared > 0 ORDER BY donor, target")
    return [record for record in records if record.donor in donors and record.target in targets]


def list_requests(catalog: Catalog, cache_id: str) -> list[Request]:
    """Return a cache's requests, under any model name, oldest first."""
    sql = """
        SELECT * EXCLUDE (item_ids), (dataset, split, version, n_items)
               IN (SELECT (dataset, split, version, n_items) FROM split_records) AS is_whole_split
        FROM requests WHERE cache_id = ? ORDER BY record_id"""
    return catalog.select(Request, sql, cache_id)


def list_shards(catalog: Catalog, cache_id: str) -> list[ShardRecord]:
    return catalog.select(ShardRecord, "FROM shards WHERE cache_id = ? ORDER BY record_id", cache_id)


def list_extraction_statuses(catalog: Catalog) -> list[ExtractionStatus]:
    order_clause = "model, cache_id, dataset, list_position(['train', 'val', 'test'], split)"
    return catalog.select(ExtractionStatus, f"FROM all_extractions WHERE latest ORDER BY {order_clause}")


def list_model_names(catalog: Catalog) -> list[str]:
    """Return the models that have a cache or a run."""
    return _select_values(catalog, "SELECT model FROM extraction_records UNION SELECT model FROM run_records")


def get_selected_cache_id(catalog: Catalog, model: str) -> str | None:
    """Return the id of the cache that `results` uses for `model`."""
    return next(iter(_select_values(catalog, "SELECT cache_id FROM grids WHERE model = ?", model)), None)


def get_finished_runs(catalog: Catalog) -> dict[str, RunRecord]:
    """Return the runs that did not fail, superseded ones included, by run id."""
    return {run.run_id: run for run in catalog.select(RunRecord, "FROM runs WHERE status != 'failed'")}


def list_method_runs(catalog: Catalog, model: str, method: str) -> list[RunRecord]:
    return catalog.select(RunRecord, "FROM runs WHERE model = ? AND method = ?", model, method)


def list_trained_runs(catalog: Catalog, id_prefix: str = "") -> list[RunRecord]:
    """Return the runs that have a stored detector, and whose id starts with `id_prefix`."""
    return catalog.select(RunRecord, "FROM runs WHERE path IS NOT NULL AND starts_with(run_id, ?)", id_prefix)


def list_run_statuses(catalog: Catalog) -> list[RunStatus]:
    columns = "run_id, model, prompt, method, variant, donor, seed, status, val_accuracy"
    order_clause = "model, prompt, donor, method, variant, seed"
    return catalog.select(
        RunStatus, f"SELECT {columns}, path IS NOT NULL AS has_detector FROM runs ORDER BY {order_clause}"
    )


def list_published_paths(catalog: Catalog) -> set[str]:
    """Return the directories of the shards and detectors that an active record references."""
    return set(_select_values(catalog, "SELECT path FROM shards UNION SELECT path FROM runs"))


def list_finished_evaluation_ids(catalog: Catalog) -> set[str]:
    """Return the ids of the finished evaluations, which a grid skips.

    Format 1 kept a donor's items in the metrics, and did not store the `outcomes` that `transfer` needs of a baseline.
    Where a target overlaps a donor or has a smaller sample, those evaluations are unfinished. Labelled answers,
    which have an `oracle_accuracy`, need no `outcomes`.
    """
    sql = """
        SELECT evaluation_id FROM evaluations WHERE NOT may_leak AND NOT (
            outcomes IS NULL AND accuracy IS NOT NULL AND oracle_accuracy IS NULL AND split = 'test'
            AND run_id IN (SELECT run_id FROM run_records WHERE donor IS NULL)
            AND (target IN (SELECT target FROM overlap WHERE n_shared > 0) OR EXISTS (
                FROM evaluations AS other WHERE other.fresh AND other.split = 'test'
                AND other.target = evaluations.target AND other.n_sampled < evaluations.n_sampled)))"""
    return set(_select_values(catalog, sql))


def list_latest_failures(catalog: Catalog) -> list[Failure]:
    """Return the last failure of each run and evaluation that has not succeeded since."""
    sql = "FROM failures QUALIFY finished_at = max(finished_at) OVER (PARTITION BY run_id, target)"
    return catalog.select(Failure, sql)


def count_failed_evaluations(catalog: Catalog) -> int:
    """Return the number of evaluations that failed and have not succeeded since."""
    # The `failures` view is slow to plan, and most catalogs have no failure.
    if not _select_values(catalog, "SELECT record_id FROM evaluation_records WHERE error IS NOT NULL LIMIT 1"):
        return 0
    return sum(failure.target is not None for failure in list_latest_failures(catalog))


def list_measure_ids(catalog: Catalog) -> set[str]:
    return set(_select_values(catalog, "SELECT DISTINCT measure_id FROM measure_records"))


def load_scores(catalog: Catalog, evaluation_ids: Sequence[str], detail: str = "") -> dict[str, np.ndarray]:
    """Return each evaluation's [candidate] scores, or the entry `detail` of their `details`, in item id order."""
    sql = """
        SELECT evaluation_id, list(
            CASE $2 WHEN '' THEN score WHEN 'p_correct' THEN p_correct ELSE details[$2] END
            ORDER BY item_id, candidate) AS scores
        FROM all_scores WHERE evaluation_id IN (SELECT unnest($1)) GROUP BY evaluation_id"""
    table = catalog.query(sql, evaluation_ids, detail)
    arrays = [scores.values.to_numpy(zero_copy_only=False) for scores in table["scores"]]
    return dict(zip(table["evaluation_id"].to_pylist(), arrays, strict=True))


def select_results(catalog: Catalog, evaluation_ids: Sequence[str], view: str = "results") -> pa.Table:
    """Return these evaluations' rows of `results` or `all_results`."""
    sql = (
        f"FROM {view} WHERE evaluation_id IN (SELECT unnest(?::VARCHAR[])) ORDER BY model, donor, method, seed, target"
    )
    return catalog.query(sql, list(evaluation_ids))


def list_transfer_cells(catalog: Catalog, evaluation_ids: Sequence[str]) -> list[TransferCell]:
    """Return the `transfer` rows computed from one model's `evaluation_ids`, even those not in `results`.

    For statements, which `transfer` omits, the AUC replaces the accuracy.
    """
    views = "".join(f", {name} AS MATERIALIZED ({definition})" for name, definition in TRANSFER_VIEWS.items())
    sql = f"""
        WITH results AS MATERIALIZED (
            SELECT * REPLACE (coalesce(accuracy, auc) AS accuracy, if(family = 'statements', 'own', family) AS family)
            FROM all_results WHERE evaluation_id IN (SELECT unnest(?::VARCHAR[]))){views}
        SELECT cells.*, mean_accuracy, id_accuracy, ood_accuracy FROM transfer_by_target AS cells
        LEFT JOIN transfer AS means
        ON (cells.donor, cells.method, cells.seed) IS NOT DISTINCT FROM (means.donor, means.method, means.seed)"""
    return catalog.select(TransferCell, sql, list(evaluation_ids))


def get_donor_completion(catalog: Catalog, donor_versions: Sequence[str]) -> bool | None:
    """Return whether the items of these `dataset/split/version` entries are completions.

    The result is None if they are mixed, are statements or are no longer in the catalog.
    """
    sql = """
        SELECT DISTINCT concat_ws('/', dataset, split, version) AS donor_version, completion
        FROM item_rows JOIN split_records USING (record_id, split)
        WHERE list_contains(?, donor_version) AND NOT leaked AND len(candidates) > 1"""
    rows = catalog.query_rows(sql, list(donor_versions))
    completion_flags = {row["completion"] for row in rows}
    has_all_versions = {row["donor_version"] for row in rows} == set(donor_versions)
    return completion_flags.pop() if has_all_versions and len(completion_flags) == 1 else None
