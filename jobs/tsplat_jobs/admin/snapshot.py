"""Exports the catalog's views to a DuckDB file."""

from pathlib import Path

from tsplat.catalog import quote_literal
from tsplat.catalog.views import VIEWS
from tsplat.errors import TsplatError
from tsplat.io.hashing import make_unique_name
from tsplat.workspace import Workspace


def export_snapshot(workspace: Workspace, path: Path) -> None:
    """Write every view as a table, in a new file that DuckDB 1.0 and later can open.

    Raises:
        TsplatError: `path` exists, or its directory does not.
    """
    if path.exists():
        raise TsplatError(f"{path} exists already. Remove it, or export to another name.")
    partial_path = path.absolute().with_name(f"{path.name}.{make_unique_name()}.partial")
    if not partial_path.parent.is_dir():
        raise TsplatError(f"The directory {partial_path.parent} does not exist.")
    try:
        with workspace.catalog.connect(" ".join(VIEWS)) as connection:
            connection.execute(f"ATTACH {quote_literal(str(partial_path))} AS snapshot (STORAGE_VERSION 'v1.0.0')")
            for view in VIEWS:
                connection.execute(f"CREATE TABLE snapshot.{view} AS FROM memory.{view}")
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
