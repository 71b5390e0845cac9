"""The code version, library versions and host that produced a record."""

import hashlib
import json
import platform
from datetime import UTC, datetime
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from tsplat import __version__

_LIBRARIES = (
    "duckdb",
    "numba",
    "numpy",
    "pyarrow",
    "ray",
    "scikit-learn",
    "tokenizers",
    "torch",
    "transformers",
    "zarr",
)


def get_utc_now() -> datetime:
    """Return the current UTC time as a naive datetime, which every SQL client can display."""
    return datetime.now(UTC).replace(tzinfo=None)


@cache
def get_code_version() -> str:
    """Return the release version and a hash of the installed source, which is equal for a wheel and its checkout."""
    source_hash = hashlib.sha256()
    for package in ("tsplat", "tsplat_readers", "tsplat_jobs"):
        for path in sorted(Path(str(resources.files(package))).rglob("*.py")):
            source_hash.update(path.read_bytes())
    return f"{__version__}+{source_hash.hexdigest()[:12]}"


@cache
def _describe_environment() -> dict[str, str]:
    libraries = {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES}
    return {"code_version": get_code_version(), "libraries": json.dumps(libraries), "host": platform.node()}


def collect_provenance(started_at: datetime) -> dict[str, Any]:
    """Return the provenance columns for work that this process started at `started_at` and has just finished."""
    return {**_describe_environment(), "started_at": started_at, "finished_at": get_utc_now()}
