"""The `remove` job: deletes a cache, or the orphaned files of crashed jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from tsplat.cache.index import list_caches
from tsplat.catalog import queries
from tsplat.catalog.records import ExtractionRecord, Record, ShardRecord
from tsplat.errors import ConfigurationError, TsplatError
from tsplat.io.heartbeat import WRITERS_DIRECTORY, list_writers
from tsplat.model.resolution import canonicalize_name
from tsplat.workspace import Workspace
from tsplat_jobs.display import JobResult, Section, format_size

_JOB_DIRECTORIES = ("activations", "detectors", "checkpoints", "catalog", WRITERS_DIRECTORY)


@dataclass(frozen=True)
class RemovalPlan(JobResult):
    description: str
    file_sizes: dict[str, int]
    """By path. The paths come from a listing of the workspace, never from a record or an argument."""
    record_ids: dict[type[Record], list[str]] = field(default_factory=dict)
    """The records to tombstone."""

    def list_sections(self) -> Sequence[Section]:
        return [f"{self.description}\n{len(self.file_sizes):,} files, {format_size(sum(self.file_sizes.values()))}"]

    def execute(self, workspace: Workspace) -> None:
        # Tombstone records first: a file without a record is only orphaned, but a record without a file is corrupt.
        for record_type, record_ids in self.record_ids.items():
            workspace.catalog.tombstone(record_type, record_ids)
        workspace.storage.delete(list(self.file_sizes))


def plan_removal(workspace: Workspace, cache: str | None, leftovers: bool) -> RemovalPlan:
    """Return what `tsplat.remove` would delete for these arguments."""
    if bool(cache) == leftovers:
        raise ConfigurationError("Give either a cache, which `tsplat status` lists, or --leftovers.")
    return _plan_cache_removal(workspace, cache) if cache else _plan_orphan_removal(workspace)


def _plan_cache_removal(workspace: Workspace, name: str) -> RemovalPlan:
    caches = list_caches(workspace.catalog)
    model = canonicalize_name(name, workspace.model_aliases)
    matching_caches = [settings for settings in caches if settings.model == model or settings.id.startswith(name)]
    if len({settings.id for settings in matching_caches}) != 1:
        listing = "".join(f"\n  {settings}" for settings in matching_caches or caches)
        raise TsplatError(f"{name!r} names {len(matching_caches)} caches. Give one id of these:{listing or ' none'}")
    cache = matching_caches[0]
    file_sizes = workspace.storage.list_sizes(cache.directory)
    record_types: list[type[Record]] = [ExtractionRecord, ShardRecord]
    record_ids = {
        record_type: sorted(queries.list_record_ids(workspace.catalog, record_type, cache_id=[cache.id]))
        for record_type in record_types
    }
    for writer in list_writers(workspace.storage):
        if writer.is_alive and cache.id in writer.job:
            raise TsplatError(f"Cache {cache.id} is in use by process {writer.pid} on {writer.host} ({writer.job}).")
    cache_descriptions = "".join(f"Cache {settings}\n" for settings in caches if settings.id == cache.id)
    return RemovalPlan(
        f"{cache_descriptions}Its states are deleted. Its runs, detectors and results stay.", file_sizes, record_ids
    )


def _plan_orphan_removal(workspace: Workspace) -> RemovalPlan:
    """Select the files that no record references and no live job is writing."""
    storage = workspace.storage
    # List files, then writers, then records, so that a concurrent job has a live heartbeat or published records.
    file_sizes = {path: size for directory in _JOB_DIRECTORIES for path, size in storage.list_sizes(directory).items()}
    writers = list_writers(storage)
    live_writers = {writer.name for writer in writers if writer.is_alive}
    dead_heartbeats = {
        f"{WRITERS_DIRECTORY}/{writer.name}.json" for writer in writers if writer.name not in live_writers
    }
    published_paths = queries.list_published_paths(workspace.catalog)
    finished_runs = queries.get_finished_runs(workspace.catalog)

    def is_orphaned(path: str) -> bool:
        parts = PurePosixPath(path).parts
        if parts[0] in ("activations", "detectors"):
            # The layout is <directory>/<id>/<writer>-<unique>/<file>.
            if len(parts) <= 3 or "-" not in parts[2]:
                return False
            return "/".join(parts[:3]) not in published_paths and parts[2].partition("-")[0] not in live_writers
        # These names do not identify their writer. An unfinished run's checkpoint is retained for resuming.
        is_obsolete_checkpoint = parts[0] == "checkpoints" and PurePosixPath(path).stem in finished_runs
        return path in dead_heartbeats or (not live_writers and (path.endswith(".partial") or is_obsolete_checkpoint))

    orphan_sizes = {path: size for path, size in file_sizes.items() if is_orphaned(path)}
    directories = dict.fromkeys("/".join(PurePosixPath(path).parts[:3]) for path in orphan_sizes)
    return RemovalPlan("\n".join(["Left by jobs that ended early:", *directories]), orphan_sizes)
