"""The result of the `audit-length` job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tsplat.catalog.records import AuditRecord, OverlapRecord, SplitRecord
from tsplat_jobs.datasets.overlap import describe_overlap
from tsplat_jobs.display import JobResult, Section, TextTable, format_percent
from tsplat_readers.analysis.shortcuts import CLASSIFIERS, LENGTH_RULES

_PUBLISHED_AUC = {"halueval": 0.966}
_LEGEND = (
    "Selection accuracy in percent, or AUC for statements and labelled answers.\n"
    "Gap: the incorrect answers' tokens minus the correct ones'.\n"
    "! excludes the dataset   * clearly above chance   s a subset of the published rows"
)


@dataclass(frozen=True, kw_only=True)
class AuditResult(JobResult):
    splits: Sequence[SplitRecord]
    audits: Sequence[AuditRecord]
    tokenizers: Mapping[str, str]
    """Model names by tokenizer id."""
    overlaps: Sequence[OverlapRecord]
    exclusions: Mapping[str, str]
    """The reason for each excluded dataset."""
    unavailable: Sequence[str]
    """For each benchmark split that could not be loaded, a message that says how to obtain it."""

    def list_sections(self) -> Sequence[Section]:
        sections: list[Section] = [self._build_length_table(tokenizer_id) for tokenizer_id in self.tokenizers]
        if (classifier_table := self._build_classifier_table()).rows:
            sections.append(classifier_table)
        notes = [_LEGEND, *map(describe_overlap, self.overlaps)]
        notes += [f"Excluded: {name}, since {reason}." for name, reason in self.exclusions.items()]
        return [*sections, "\n".join([*notes, *self.unavailable])]

    def _find_audits(self, split: SplitRecord, tokenizer_id: str | None, rules: Sequence[str]) -> list[AuditRecord]:
        key = (split.dataset, split.split, tokenizer_id)
        audits_by_rule = {
            audit.rule: audit for audit in self.audits if (audit.dataset, audit.split, audit.tokenizer_id) == key
        }
        return [audits_by_rule[rule] for rule in rules if rule in audits_by_rule]

    def _build_length_table(self, tokenizer_id: str) -> TextTable:
        rows = []
        for split in self.splits:
            audits = self._find_audits(split, tokenizer_id, LENGTH_RULES)
            item_count = f"{audits[0].n_items:,} {'s' if split.is_subset else ' '}"
            summary = (item_count, format_percent(audits[0].chance), f"{audits[0].length_gap:+.1f}")
            rows.append((split.dataset, split.split, *summary, *map(_format_accuracy, audits)))
        header = ("Dataset", "Split", "Items  ", "Chance", "Gap", *LENGTH_RULES)
        return TextTable(header, rows, 2, f"Length rules, in tokens of {self.tokenizers[tokenizer_id]}")

    def _build_classifier_table(self) -> TextTable:
        rows = []
        for split in self.splits:
            if audits := self._find_audits(split, None, CLASSIFIERS):
                cells = [cell for audit in audits for cell in (_format_accuracy(audit), f"{audit.auc:.3f}")]
                if split.dataset in _PUBLISHED_AUC:
                    cells[1] += f" (paper: {_PUBLISHED_AUC[split.dataset]})"
                rows.append((split.dataset, split.split, format_percent(audits[0].chance), *cells))
        header = ("Dataset", "Split", "Chance", *(heading for rule in CLASSIFIERS for heading in (rule, "AUC")))
        return TextTable(header, rows, 2, "Classifiers on the answers alone, out of fold")


def _format_accuracy(audit: AuditRecord) -> str:
    marker = "!" if audit.excluded else "*" if audit.flagged else " "
    return f"{format_percent(audit.accuracy)} {marker}"
