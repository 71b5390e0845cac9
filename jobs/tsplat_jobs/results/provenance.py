"""Tables that describe the whole workspace: audits, datasets, caches, runs and failures."""

from collections.abc import Iterator

from tsplat.catalog import Catalog
from tsplat_jobs.results import queries
from tsplat_jobs.results.outputs import Number, Table


def build_audit_tables(catalog: Catalog) -> Iterator[Table]:
    """Yield a table of the flagged audit rules and one of all rules, unless they would be empty."""
    all_rows, flagged_rows = [], []
    for audit in queries.list_audits(catalog):
        verdict = "excludes" if audit.excluded else "flags" if audit.flagged else ""
        row = (
            audit.dataset,
            audit.split,
            audit.rule,
            audit.tokenizer,
            audit.n_items,
            Number.from_fractions(audit.accuracy, audit.ci_low, audit.ci_high),
            Number(100 * audit.chance),
            None if audit.auc is None else Number(audit.auc, digits=3),
            verdict,
        )
        all_rows.append(row)
        if verdict:
            flagged_rows.append(row)
    header = ("Dataset", "Split", "Rule", "Tokenizer", "Items", "Accuracy", "Chance", "AUC", "Verdict")
    if flagged_rows:
        yield Table("Rules that need no model, and are clearly above chance.", header, flagged_rows)
    if all_rows:
        yield Table("Every rule on every split.", header, all_rows, collapsed=True)


def build_provenance_tables(catalog: Catalog) -> Iterator[Table]:
    """Yield the non-empty tables of datasets, caches, overlap, code versions, runs and failures."""
    for caption, table in queries.load_provenance_tables(catalog).items():
        if rows := [list(row.values()) for row in table.to_pylist()]:
            yield Table(caption, table.column_names, rows, collapsed=True)
