"""The `audit-length` job: finds the shortcuts that solve a dataset without a model. It loads no weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from tsplat.cache.index import list_caches
from tsplat.catalog import Catalog, queries
from tsplat.catalog.queries import ApplicableAudit
from tsplat.catalog.records import AuditRecord, SplitRecord
from tsplat.data.datasets import Datasets
from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.model.prompts import count_answer_tokens
from tsplat.model.resolution import SMALL_MODEL, Model
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.audit_result import AuditResult
from tsplat_jobs.datasets.ingest import ensure_datasets
from tsplat_jobs.datasets.overlap import audit_overlap
from tsplat_jobs.display import format_percent
from tsplat_jobs.progress import ProgressTracker
from tsplat_jobs.scope import expand_model_names
from tsplat_readers.analysis import shortcuts

logger = logging.getLogger(__name__)

_AUDITED_SPLITS = ("train", "test")
_TOKENIZER_BATCH_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """`tsplat.audit_length` documents the fields."""

    datasets: Sequence[str] = ("all",)
    tokenizers: Sequence[str] = ()
    threshold: float | None = None
    length_only: bool = False
    data_dir: Path | None = None


@dataclass(frozen=True)
class _PendingAudit:
    split: SplitRecord
    model: Model | None
    """The model whose tokenizer the length rules use, or None for the classifiers."""
    previous_audits: Sequence[ApplicableAudit]
    """The stored audits of the same split by the same tokenizer or classifiers."""


def audit_datasets(workspace: Workspace, config: AuditConfig) -> AuditResult:
    """Run the audits that are missing, and return all audits of the selected datasets."""
    catalog = workspace.catalog
    names, unavailable_messages = ensure_datasets(workspace, config.datasets, config.data_dir)
    models = [Model.find(name, workspace.model_aliases) for name in expand_model_names(workspace, config.tokenizers)]
    models = models or find_workspace_models(workspace)
    run_audits(workspace, names, models, config.threshold, classifiers=not config.length_only)
    if not config.length_only:
        audit_overlap(catalog, names, names)
    records = Datasets(catalog).records
    audits = queries.list_applicable_audits(catalog)
    return AuditResult(
        splits=[records[name][split] for name in names for split in _AUDITED_SPLITS if split in records[name]],
        audits=[audit for audit in audits if audit.dataset in names and not audit.outdated],
        tokenizers={model.tokenizer_id: model.name for model in models},
        overlaps=queries.list_overlaps(catalog, names, names),
        exclusions={name: reason for name, reason in list_exclusions(catalog).items() if name in names},
        unavailable=unavailable_messages,
    )


def find_workspace_models(workspace: Workspace) -> list[Model]:
    """Return the models that have a cache, or else a small ungated one."""
    names = dict.fromkeys(settings.model for settings in list_caches(workspace.catalog)) or [SMALL_MODEL]
    return [Model.find(name, workspace.model_aliases) for name in names]


def list_exclusions(catalog: Catalog) -> dict[str, str]:
    """Return the reason for each excluded dataset. An exclusion by one tokenizer applies to all models."""
    audits = [audit for audit in queries.list_applicable_audits(catalog) if audit.excluded]
    # The last audit of a dataset is reported: a length rule before a classifier, and the test split before train.
    audits.sort(key=lambda audit: (audit.tokenizer is not None, audit.split == "test", audit.accuracy))
    return {
        audit.dataset: f"{audit.rule} gets {format_percent(audit.accuracy)}% of its {audit.split} split, "
        f"where chance is {format_percent(audit.chance)}%"
        for audit in audits
    }


def run_audits(
    workspace: Workspace,
    names: Sequence[str],
    models: Sequence[Model],
    threshold: float | None = None,
    classifiers: bool = True,
) -> None:
    """Run the audits that are missing or outdated.

    Args:
        workspace: Holds the datasets.
        names: The datasets to audit.
        models: The length rules run with each one's tokenizer, and with any that excluded an earlier version.
        threshold: Length audits with a different threshold are repeated. None means the stored or default value.
        classifiers: Whether to run the classifiers too.
    """
    catalog, datasets = workspace.catalog, Datasets(workspace.catalog)
    stored_audits = [audit for audit in queries.list_applicable_audits(catalog) if audit.threshold is not None]
    splits = [record for name in names for record in datasets.records[name].values() if record.split in _AUDITED_SPLITS]
    pending_audits = []
    for split in splits:
        audits = [audit for audit in stored_audits if (audit.dataset, audit.split) == (split.dataset, split.split)]
        models_by_tokenizer = {
            model.tokenizer_id: model for model in (*_find_excluding_models(workspace, audits), *models)
        }
        for model in [*models_by_tokenizer.values(), None] if classifiers else models_by_tokenizer.values():
            previous_audits = [audit for audit in audits if _is_same_auditor(audit, model)]
            current_audits = [audit for audit in previous_audits if not audit.outdated]
            if not current_audits or (model and threshold not in (None, current_audits[0].threshold)):
                pending_audits.append(_PendingAudit(split, model, previous_audits))
    if not pending_audits:
        return
    with ProgressTracker("Auditing", sum(audit.split.n_items for audit in pending_audits)) as progress:
        for audit in pending_audits:
            if records := _audit_split(datasets, audit, threshold):
                catalog.publish(records, supersedes=_list_superseded_ids(audit))
            progress.advance(audit.split.n_items)


def _is_same_auditor(audit: ApplicableAudit, model: Model | None) -> bool:
    if model is None:
        return audit.tokenizer_id is None
    return audit.tokenizer_id == model.tokenizer_id or (audit.outdated and audit.tokenizer == model.name)


def _list_superseded_ids(pending_audit: _PendingAudit) -> set[str]:
    """Return the ids of the previous audits that are current or have a different tokenizer id.

    Audits of other dataset versions are retained, since the dataset can be reverted to those versions.
    """
    tokenizer_id = pending_audit.model.tokenizer_id if pending_audit.model else None
    return {
        str(audit.record_id)
        for audit in pending_audit.previous_audits
        if not audit.outdated or audit.tokenizer_id != tokenizer_id
    }


def _find_excluding_models(workspace: Workspace, audits: Sequence[ApplicableAudit]) -> list[Model]:
    """Return the models whose tokenizers excluded a previous version. Only their new audit clears the exclusion."""
    models = []
    for name in {audit.tokenizer for audit in audits if audit.outdated and audit.excluded and audit.tokenizer}:
        try:
            models.append(Model.find(name, workspace.model_aliases))
        except TsplatError as error:
            logger.warning(
                "Cannot repeat the audit with the tokenizer of %s, so its exclusion remains in effect. %s", name, error
            )
    return models


def _audit_split(datasets: Datasets, pending_audit: _PendingAudit, threshold: float | None) -> list[AuditRecord]:
    split, model = pending_audit.split, pending_audit.model
    subset = datasets.load_subset(split.dataset, split.split, None if model else shortcuts.MAX_CLASSIFIER_ITEMS)
    items = subset.items
    if model:
        thresholds = (
            threshold,
            *(audit.threshold for audit in pending_audit.previous_audits),
            shortcuts.LENGTH_THRESHOLD,
        )
        effective_threshold = next(value for value in thresholds if value is not None)
        findings = shortcuts.audit_lengths(items, _count_tokens(model, items), effective_threshold)
    else:
        findings = shortcuts.audit_answers(items)
    return [
        AuditRecord(
            dataset=split.dataset,
            split=split.split,
            version=split.version,
            rule=finding.rule,
            tokenizer=model.name if model else None,
            tokenizer_id=model.tokenizer_id if model else None,
            n_items=finding.result.n_items,
            accuracy=finding.result.accuracy,
            ci_low=finding.result.ci_low,
            ci_high=finding.result.ci_high,
            chance=finding.result.chance,
            auc=finding.auc,
            length_gap=finding.length_gap,
            threshold=finding.threshold,
            flagged=finding.flagged,
            excluded=finding.excluded,
        )
        for finding in findings
    ]


def _count_tokens(model: Model, items: Sequence[Item]) -> list[list[int]]:
    batches = batched(items, _TOKENIZER_BATCH_SIZE, strict=False)
    return [counts for batch in batches for counts in count_answer_tokens(model.tokenizer, batch)]
