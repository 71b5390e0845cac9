"""The API functions that write reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    PathLike,
)
from tsplat_jobs.arguments import Names, validate_arguments

if TYPE_CHECKING:
    pass


@validate_arguments
def write_report(
    workspace: WorkspaceLike, out: PathLike | None = None, *, prompt: str | None = None, cache: Names | None = None
) -> str:
    """Write the catalog's results as one HTML page, with figures as SVG and PDF and tables as CSV and LaTeX.

    Args:
        out: The output directory. None means `report` in the workspace.
        prompt: Reports the caches with this prompt, instead of those that `results` shows.
        cache: Reports these caches, by id.

    Returns:
        The location of `index.html`.
    """
    opened_workspace = open_workspace(workspace)
    from tsplat_jobs.report import page

    return page.write_report(opened_workspace, out, prompt=prompt, cache=cache)
