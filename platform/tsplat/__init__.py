"""Caches the residual streams of language models over questions and answers, and trains detectors on them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tsplat.errors import ConfigurationError, CorruptFileError, TsplatError

if TYPE_CHECKING:
    from tsplat.workspace import Workspace, WorkspaceLike
    from tsplat_jobs.api import (
        audit_length,
        download,
        evaluate,
        export_detector,
        extract,
        generate,
        get_status,
        ingest,
        load_detector,
        record_scores,
        remove,
        run_study,
        score,
        train_grid,
        unload_model,
        verify,
        write_report,
    )

__version__ = "0.1.0"
__all__ = [
    "ConfigurationError",
    "CorruptFileError",
    "TsplatError",
    "audit_length",
    "download",
    "evaluate",
    "export_detector",
    "extract",
    "generate",
    "get_status",
    "ingest",
    "load_detector",
    "open",
    "record_scores",
    "remove",
    "run_study",
    "score",
    "train_grid",
    "unload_model",
    "verify",
    "write_report",
]


def open(location: WorkspaceLike = None, *, create: bool = False) -> Workspace:
    """Open a workspace.

    Args:
        location: A directory or a URL. None means `$TSPLAT_WORKSPACE`, or else `./tsplat-workspace`.
        create: Whether to create the workspace if it does not exist.

    Raises:
        TsplatError: The workspace does not exist, or has a newer format.
    """
    # Imported here so that the engine and the readers load without Zarr or DuckDB.
    from tsplat.workspace import open_workspace

    return open_workspace(location, create=create)


def __getattr__(name: str) -> Any:
    """Resolve the API's functions on first use. This is the one import from a higher package."""
    if name not in __all__:
        raise AttributeError(f"module 'tsplat' has no attribute {name!r}")
    return getattr(import_module("tsplat_jobs.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
