"""The argument types and defaults that the API's functions share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tsplat.errors import ConfigurationError
from tsplat_jobs.executor import Executor, ExecutorName, create_executor
from tsplat_jobs.progress import ProgressBars, ProgressCallback, report_progress_to
from tsplat_jobs.scope import Limits

if TYPE_CHECKING:
    pass

ProgressOption = bool | ProgressCallback
PathLike = str | os.PathLike[str]


@contextmanager
def prepare_job(
    progress: ProgressOption, executor: ExecutorName = "local", address: str | None = None
) -> Iterator[Executor]:
    address = resolve_address(executor, address)
    callback = ProgressBars() if progress is True else progress or None
    with report_progress_to(callback), create_executor(executor, address) as job_executor:
        yield job_executor


def resolve_address(executor: ExecutorName | None, address: str | None) -> str | None:
    return address if executor == "local" else address or os.environ.get("RAY_ADDRESS")


def resolve_limits(limit: int | None, train_limit: int | None, test_limit: int | None) -> Limits:
    return Limits(train_limit or limit, test_limit or limit)


def resolve_data_dir(data_dir: PathLike | None) -> Path | None:
    data_dir = data_dir or os.environ.get("TSPLAT_DATA_DIR")
    return Path(data_dir) if data_dir else None


def reject_preset_conflicts(preset: str | None, **arguments: object) -> None:
    if preset and (flags := [f"--{name}" for name, value in arguments.items() if value is not None]):
        raise ConfigurationError(f"--preset {preset} sets {' and '.join(flags)} itself.")
