"""The API functions that inspect and maintain a workspace."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    ProgressOption,
    prepare_job,
)
from tsplat_jobs.arguments import NonNegative, validate_arguments
from tsplat_jobs.executor import ExecutorName

if TYPE_CHECKING:
    from tsplat_jobs.admin.remove import RemovalPlan
    from tsplat_jobs.admin.status import WorkspaceStatus
    from tsplat_jobs.admin.verify import VerifyResult


def get_status(workspace: WorkspaceLike = None) -> WorkspaceStatus:
    """Return the workspace's extractions, runs and active jobs."""
    from tsplat_jobs.admin import status

    return status.get_status(open_workspace(workspace))


@validate_arguments
def verify(
    workspace: WorkspaceLike,
    *,
    recompute: NonNegative = 0,
    repair: bool = False,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> VerifyResult:
    """Check every catalog file, shard and detector against its checksum.

    Args:
        recompute: Also compares this many items of each cache with a plain forward pass.
        repair: Whether to restore or recompute what is corrupt.

    Raises:
        JobError: Corruption remains. The error's `result` lists it.
    """
    opened_workspace = open_workspace(workspace)
    from tsplat_jobs.admin.verify import verify_workspace

    with prepare_job(progress, executor, address) as job_executor:
        return verify_workspace(opened_workspace, job_executor, recompute, repair)


@validate_arguments
def remove(
    workspace: WorkspaceLike, cache: str | None = None, *, leftovers: bool = False, dry_run: bool = False
) -> RemovalPlan:
    """Delete a cache's states, or the orphaned files of crashed jobs. Runs, detectors and results are retained.

    Args:
        cache: A cache's id or a prefix of it, or a model that has one cache.
        leftovers: Whether to delete orphaned files instead.
        dry_run: Whether to return the plan without deleting anything.

    Raises:
        TsplatError: `cache` is ambiguous, or a running job uses it.
    """
    from tsplat_jobs.admin.remove import plan_removal

    opened_workspace = open_workspace(workspace)
    plan = plan_removal(opened_workspace, cache, leftovers)
    if not dry_run:
        plan.execute(opened_workspace)
    return plan
