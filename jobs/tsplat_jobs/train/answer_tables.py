"""Formats a grid's results on labelled answers, with a table for each target and one for its steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from tsplat.catalog import Catalog, Row, queries
from tsplat.data.items import Item
from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.display import TextTable, format_percent
from tsplat_readers.metric import compute_metrics, count_candidates

_ANSWER_COLUMNS = {"auc": "AUROC", "auprc": "AUPRC", "aurc": "AURC", "calibration_error": "Calibration error"}
_STEP_COLUMNS = {
    "step_auc": "Step AUROC",
    "step_f1": "F1",
    "first_error_accuracy": "First error found",
    "no_error_accuracy": "Correct accepted",
}
_REFERENCES = {"(random sample)": "chance", "(first sample)": "first_sample_accuracy", "(oracle)": "oracle_accuracy"}
_INTERVAL_PREFIXES = {"accuracy": "", "auc": "auc_", "step_auc": "step_auc_", "step_f1": "step_f1_"}


def build_answer_tables(catalog: Catalog, evaluation_ids: Sequence[str], items: Sequence[Item]) -> list[TextTable]:
    """Return the tables for evaluations of one target's `items`. Baselines are repeated on each donor's items."""
    rows = queries.select_results(catalog, evaluation_ids, "all_results").to_pylist()
    if not rows:
        return []
    has_samples = any(item.has_several_samples for item in items)
    columns = _ANSWER_COLUMNS | ({"accuracy": "Best-of-n"} if has_samples else {})
    left_out_by_donor = {row["donor"]: row["left_out"] for row in rows if row["donor"]} or {"": []}
    answer_cells, step_cells = [], []
    for donor, left_out in left_out_by_donor.items():
        donor_rows = [_restrict_baseline(catalog, row, items, left_out) for row in rows if not row["donor"]]
        donor_rows += [row for row in rows if row["donor"] == donor]
        answer_cells += _build_cells(donor, donor_rows, columns)
        step_cells += _build_cells(donor, [row for row in donor_rows if row.get("step_auc") is not None], _STEP_COLUMNS)
        for label, name in _REFERENCES.items() if has_samples else ():
            answer_cells.append(
                [None, label, None, *[None] * len(_ANSWER_COLUMNS), format_percent(donor_rows[-1][name])]
            )
    if rows[0]["shortcut"]:
        answer_cells.append(
            [None, "(shortcut)", None, format_percent(rows[0]["shortcut_accuracy"]), *[None] * (len(columns) - 1)]
        )

    title, key_header = get_dataset_title(rows[0]["target"]), ["Train", "Method", "Questions"]
    tables = [TextTable([*key_header, *columns.values()], answer_cells, 2, f"Answers of {title}")]
    if step_cells:
        tables.append(TextTable([*key_header, *_STEP_COLUMNS.values()], step_cells, 2, f"Steps of {title}"))
    return tables


def _restrict_baseline(catalog: Catalog, row: Row, items: Sequence[Item], left_out: Sequence[int]) -> Row:
    """Return a baseline's `row` with its metrics on `items` without those at the id ranks `left_out`."""
    if not left_out:
        return row
    sorted_items = sorted(items, key=lambda item: item.id)
    is_included = ~np.isin(np.arange(len(items)), left_out)
    included_items = [sorted_items[rank] for rank in np.flatnonzero(is_included)]
    scores = queries.load_scores(catalog, [row["evaluation_id"]])[row["evaluation_id"]]
    included_scores = scores[is_included.repeat(count_candidates(sorted_items))]
    metrics = compute_metrics(included_scores, included_items) if included_items else {}
    return dict.fromkeys(row) | {"method": row["method"], "n_items": 0} | metrics


def _build_cells(donor: str, rows: Sequence[Row], columns: Mapping[str, str]) -> list[list[object]]:
    rows_by_method = defaultdict(list)
    for row in rows:
        rows_by_method[row["method"]].append(row)
    return [
        [
            get_dataset_title(donor),
            method,
            f"{group[0]['n_items']:,}",
            *(_format_metric(group, name) for name in columns),
        ]
        for method, group in rows_by_method.items()
    ]


def _format_metric(seed_rows: Sequence[Row], name: str) -> str:
    """Return the mean over seeds. A single seed's 95% interval follows it, and the report has that of several."""
    values = [row[name] for row in seed_rows]
    if None in values:
        return format_percent(None)
    if len(values) > 1 or name not in _INTERVAL_PREFIXES:
        return format_percent(fmean(values))
    low, high = (format_percent(seed_rows[0][f"{_INTERVAL_PREFIXES[name]}ci_{bound}"]) for bound in ("low", "high"))
    return f"{format_percent(values[0])} [{low}, {high}]"
