"""The commands that query, verify and clean a workspace. `sql` and `status` bypass the API to start faster."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

import tsplat
from tsplat.errors import ConfigurationError, TsplatError
from tsplat_jobs.cli import options

logger = logging.getLogger(__name__)

app = typer.Typer()


@app.command("sql")
def run_query(
    query: Annotated[str | None, Argument(help="DuckDB SQL over the views; SHOW TABLES lists them.")] = None,
    output_format: Annotated[Literal["table", "csv", "json"], Option("--format")] = "table",
    print_views: Annotated[
        bool, Option("--print-views", help="Print SQL that creates the live views in another client.")
    ] = False,
    export: Annotated[Path | None, Option(help="Write a snapshot of the views to a new DuckDB file.")] = None,
    workspace: options.Workspace = None,
) -> None:
    """Query the catalog."""
    from tsplat_jobs.admin.snapshot import export_snapshot
    from tsplat_jobs.cli.formatters import print_query_result

    if sum(map(bool, (query, print_views, export))) != 1:
        raise ConfigurationError('Give one of a query, --print-views or --export, as in: tsplat sql "FROM results"')
    opened_workspace = tsplat.open(workspace)
    if query:
        print_query_result(opened_workspace.sql(query), output_format)
    elif export:
        export_snapshot(opened_workspace, export)
    else:
        print(*opened_workspace.catalog.build_view_statements().values(), sep="\n")


@app.command("status")
def print_status(workspace: options.Workspace = None) -> None:
    """Show what is cached, what is trained and what is running."""
    from tsplat_jobs.admin.status import get_status

    print(get_status(tsplat.open(workspace)))


@app.command()
def verify(
    context: Context,
    recompute: Annotated[int, Option(help="Also run this many items of each cache through the model.")] = 0,
    repair: Annotated[bool, Option("--repair", help="Restore or recompute what is corrupt.")] = False,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Check every catalog file, shard and detector against its checksum."""
    print(tsplat.verify(**context.params))


@app.command()
def remove(
    cache: Annotated[str | None, Argument(help="A cache's id, or a model that has one cache.")] = None,
    leftovers: Annotated[bool, Option("--leftovers", help="Remove the files that crashed jobs left instead.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    workspace: options.Workspace = None,
) -> None:
    """Free a cache or orphaned files, after showing what would be deleted."""
    opened_workspace = tsplat.open(workspace)
    plan = tsplat.remove(opened_workspace, cache, leftovers=leftovers, dry_run=True)
    print(plan, flush=True)
    if not plan.file_sizes and not plan.record_ids:
        return
    if not yes:
        typer.confirm("Remove these?", err=True, abort=True)
        # A job may have started while the prompt was open.
        if tsplat.remove(opened_workspace, cache, leftovers=leftovers, dry_run=True) != plan:
            raise TsplatError("The workspace has changed meanwhile, so nothing was removed. Run this again.")
    plan.execute(opened_workspace)
    logger.info("Removed.")
