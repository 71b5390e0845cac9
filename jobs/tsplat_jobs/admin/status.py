"""The `status` job. It reads only the catalog, and has few imports, to minimize startup time."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tsplat.catalog import queries
from tsplat.catalog.queries import ExtractionStatus, RunStatus
from tsplat.io.heartbeat import Writer, list_writers
from tsplat.workspace import Workspace
from tsplat_jobs.display import JobResult, Section, TextTable, format_percent, format_size

_EXTRACTION_HEADER = ("Model", "Cache", "Prompt", "Dataset", "Split", "State", "Items", "Tokens", "Size")
_RUN_HEADER = ("Run", "Model", "Prompt", "Method", "Donor", "Seed", "Validation")


@dataclass(frozen=True)
class WorkspaceStatus(JobResult):
    location: str
    extractions: Sequence[ExtractionStatus]
    runs: Sequence[RunStatus]
    failed_evaluation_count: int
    writers: Sequence[Writer]
    """The jobs that are running, or that terminated without removing their heartbeat."""

    def list_sections(self) -> Sequence[Section]:
        total_size = format_size(sum(extraction.bytes for extraction in self.extractions))
        sections: list[Section] = [f"Workspace {self.location}: {total_size} of current extractions"]
        if self.extractions:
            sections.append(TextTable(_EXTRACTION_HEADER, list(map(_format_extraction, self.extractions)), 6))
        if detector_runs := [run for run in self.runs if run.has_detector and run.status == "complete"]:
            sections.append(TextTable(_RUN_HEADER, list(map(_format_run, detector_runs)), 5))
        status_counts = sorted(Counter(run.status for run in self.runs).items())
        lines = ["Runs: " + (", ".join(f"{run_count:,} {status}" for status, run_count in status_counts) or "none")]
        if self.failed_evaluation_count:
            lines.append(f"Failed evaluations: {self.failed_evaluation_count:,}. The `failures` view has the causes.")
        for writer in self.writers:
            state = "Running" if writer.is_alive else "Died (`tsplat remove --leftovers` frees its files)"
            lines.append(f"{state}: {writer.job}, process {writer.pid} on {writer.host}")
        return [*sections, "\n".join(lines)]


def _format_extraction(extraction: ExtractionStatus) -> tuple[object, ...]:
    state = "complete" if extraction.complete else "unfinished"
    return (
        extraction.model,
        extraction.cache_id,
        ", ".join(filter(None, (extraction.prompt, extraction.control))),
        extraction.dataset,
        extraction.split,
        "outdated" if extraction.outdated else state,
        f"{extraction.n_cached:,} of {extraction.n_items:,}",
        f"{extraction.n_tokens:,}",
        format_size(extraction.bytes),
    )


def _format_run(run: RunStatus) -> tuple[object, ...]:
    method = run.method if run.variant == "standard" else f"{run.method} ({run.variant})"
    return (run.run_id, run.model, run.prompt, method, run.donor, run.seed, format_percent(run.val_accuracy))


def get_status(workspace: Workspace) -> WorkspaceStatus:
    """Return the workspace's extractions, runs and active jobs."""
    catalog = workspace.catalog
    with ThreadPoolExecutor(1) as pool:
        extractions = pool.submit(queries.list_extraction_statuses, catalog)
        return WorkspaceStatus(
            location=workspace.location,
            runs=queries.list_run_statuses(catalog),
            failed_evaluation_count=queries.count_failed_evaluations(catalog),
            writers=list_writers(workspace.storage),
            extractions=extractions.result(),
        )
