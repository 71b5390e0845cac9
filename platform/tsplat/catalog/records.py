"""The catalog's record types. Each class is one table, and each field one column. `docs/format.md` explains them.

To add a column, add a field that defaults to None: files written without it read as NULL. Never rename, retype or
remove a field, since stored workspaces hold it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class Record:
    """The columns of every record. `Catalog.publish` fills in those that are None."""

    TABLE: ClassVar[str]

    record_id: str | None = None
    supersedes: Sequence[str] = ()
    """The ids of records in the same table that this one replaces."""
    code_version: str | None = None
    libraries: str | None = None
    host: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class SplitRecord(Record):
    """One split of a dataset. All splits of a dataset share one `record_id`."""

    TABLE = "split_records"

    dataset: str
    split: str
    version: str
    n_items: int
    family: str
    held_out: bool
    n_leaked: int
    n_restated: int
    n_capped: int
    n_merged: int
    source: str
    source_sha256: str
    n_rows: int
    n_published: int | None
    n_unusable: int
    content_id: str | None = None
    equivalent_versions: Sequence[str] | None = None
    """Earlier versions with the same item ids, which differ only in labels or groups."""
    generation: str | None = None
    """JSON of the settings with which `generate` sampled and graded the answers."""

    @property
    def is_subset(self) -> bool:
        """Whether the source file has fewer rows than its publisher's."""
        return bool(self.n_published and self.n_rows < self.n_published)


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Record):
    """One shortcut rule's result on one split."""

    TABLE = "audit_records"

    dataset: str
    split: str
    version: str
    rule: str
    tokenizer: str | None
    tokenizer_id: str | None
    n_items: int
    accuracy: float
    ci_low: float
    ci_high: float
    chance: float
    auc: float | None
    length_gap: float | None
    threshold: float | None
    flagged: bool
    excluded: bool


@dataclass(frozen=True, kw_only=True)
class OverlapRecord(Record):
    """The test items of a target that duplicate a donor's training or validation items."""

    TABLE = "overlap_records"

    donor: str
    donor_version: str
    target: str
    target_version: str
    n_items: int
    n_shared: int
    donor_val_version: str | None = None
    shared_ranks: Sequence[int] | None = None
    """The shared items' ranks, from 0, among the split's sorted item ids."""


@dataclass(frozen=True, kw_only=True)
class ExtractionRecord(Record):
    """A request to cache some items of a split, with the cache's settings."""

    TABLE = "extraction_records"

    model: str
    dataset: str
    split: str
    version: str
    n_items: int
    cache_id: str
    model_source: str
    model_revision: str | None
    weights_id: str
    tokenizer_id: str
    prompt: str
    template: str
    max_tokens: int | None
    dtype: str
    tokens: str
    layers: Sequence[int]
    bits: int
    n_layers: int
    width: int
    control: str | None
    extraction_id: str
    item_ids: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ShardRecord(Record):
    """One shard of a cache."""

    TABLE = "shard_records"

    cache_id: str
    path: str
    bytes: int
    files: str
    """JSON of each file's size and CRC-32C."""
    item_ids: Sequence[str]
    item_tokens: Sequence[int]
    item_path_tokens: Sequence[int]
    item_bytes: Sequence[int]
    node_id: str | None = None
    gpu_ids: Sequence[str] | None = None
    timings: Mapping[str, float] | None = None
    """Seconds in each phase of `tsplat.io.timings`, summed over threads."""


@dataclass(frozen=True, kw_only=True)
class GridRecord(Record):
    """The selection of the cache that `results` shows for a model."""

    TABLE = "grid_records"

    model: str
    cache_id: str


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """A trained run, an untrained baseline, recorded scores or, with an `error`, a failed attempt."""

    TABLE = "run_records"

    run_id: str
    model: str
    method: str
    variant: str
    donor: str | None
    seed: int | None
    n_train: int | None = None
    n_val: int | None = None
    epochs: int | None = None
    val_accuracy: float | None = None
    best_epoch: int | None = None
    layer: int | None = None
    perplexity: float | None = None
    n_parameters: int | None = None
    config: str
    history: str | None = None
    cache_id: str | None = None
    prompt: str | None = None
    model_revision: str | None = None
    grid_cache_id: str | None = None
    """The cache whose results include this run: its own or, for a control, the one that it is compared with."""
    donors: Sequence[str]
    donor_versions: Sequence[str]
    """`dataset/split/version` of each split that the run trained or validated on."""
    path: str | None = None
    files: str | None = None
    """JSON of each detector file's size and CRC-32C."""
    error: str | None = None
    algorithm_version: int | None = None
    train_accuracy: float | None = None
    step_threshold: float | None = None
    """For a run that was trained on steps, the score below which a step counts as an error."""
    timings: Mapping[str, float] | None = None
    """An equal share of its task's seconds in each phase of `tsplat.io.timings`."""


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord(Record):
    """One run's metrics on a sample of a split or, with an `error`, a failed attempt."""

    TABLE = "evaluation_records"

    evaluation_id: str
    run_id: str
    target: str
    split: str
    version: str
    n_items: int
    """The items that the metrics cover: the sample without `left_out`."""
    accuracy: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    chance: float | None = None
    n_ties: int | None = None
    auc: float | None = None
    brier: float | None = None
    calibration_error: float | None = None
    error: str | None = None
    left_out: Sequence[int] | None = None
    """The ranks, in item id order, of the items that overlap the donor. None in format 1, which kept them."""
    outcomes: str | None = None
    """For a run without a donor, `1` or `0` for each item in id order: whether the prediction was correct."""
    timings: Mapping[str, float] | None = None
    """An equal share of its task's seconds in each phase of `tsplat.io.timings`."""
    auc_ci_low: float | None = None
    """This and the next six columns are None for multiple choice."""
    auc_ci_high: float | None = None
    auprc: float | None = None
    error_auprc: float | None = None
    aurc: float | None = None
    first_sample_accuracy: float | None = None
    oracle_accuracy: float | None = None
    step_auc: float | None = None
    """This and the remaining columns are None unless the run was trained on steps."""
    step_auc_ci_low: float | None = None
    step_auc_ci_high: float | None = None
    step_f1: float | None = None
    step_f1_ci_low: float | None = None
    step_f1_ci_high: float | None = None
    first_error_accuracy: float | None = None
    no_error_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class MeasureRecord(Record):
    """One layer, representation or point of a study's analysis."""

    TABLE = "measure_records"

    measure_id: str
    analysis: str
    model: str
    cache_id: str
    run_id: str | None = None
    target: str
    version: str
    n_items: int
    subject: str | None = None
    layer: int | None = None
    figures: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class ItemRow:
    """The columns of the bulk table of a `SplitRecord`'s items."""

    TABLE: ClassVar[str] = "item_rows"

    record_id: str
    split: str
    position: int
    item_id: str
    context: str
    candidates: Sequence[str]
    label: int
    completion: bool
    spaced: bool
    group_id: str | None
    source_id: str | None
    meta: str
    n_merged: int
    leaked: bool
    labels: Sequence[bool] | None = None
    """None for choices and statements, whose `label` determines it. So are the remaining columns."""
    samples: Sequence[int] | None = None
    final_answers: Sequence[str] | None = None
    step_ends: Sequence[Sequence[int]] | None = None
    first_errors: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreRow:
    """The columns of the bulk table of an `EvaluationRecord`'s scores."""

    TABLE: ClassVar[str] = "score_rows"

    record_id: str
    run_id: str
    item_id: str
    candidate: int
    score: float
    p_correct: float | None
    details: Mapping[str, float]
    step_scores: Sequence[float] | None = None


RECORD_TYPES: tuple[type[Record], ...] = (
    SplitRecord,
    AuditRecord,
    OverlapRecord,
    ExtractionRecord,
    ShardRecord,
    GridRecord,
    RunRecord,
    EvaluationRecord,
    MeasureRecord,
)
BULK_ROW_TYPES: tuple[type[ItemRow | ScoreRow], ...] = (ItemRow, ScoreRow)
