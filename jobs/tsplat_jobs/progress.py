"""Progress reporting. Jobs report to the callback that their caller installs, and draw nothing themselves."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Progress:
    """The state of one stage of a job."""

    stage: str
    completed: float
    total: float
    unit: str | None = None
    """None if only the ratio of `completed` to `total` has a meaning."""
    finished: bool = False
    """True in the stage's last report, also if it failed."""


ProgressCallback = Callable[[Progress], None]

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def report_progress_to(callback: ProgressCallback | None) -> Iterator[None]:
    """Send the progress of the jobs in the block to `callback`."""
    with _callback.set(callback):
        yield


class ProgressTracker:
    """Reports one stage, from the start to the end of a `with` block."""

    def __init__(self, stage: str, total: float, unit: str | None = None) -> None:
        self._progress = Progress(stage, 0, total, unit)
        self._callback = _callback.get()

    def __enter__(self) -> ProgressTracker:
        self._report_progress()
        return self

    def __exit__(self, *exception: object) -> None:
        self._report_progress(finished=True)

    def advance(self, amount: float) -> None:
        self.set_completed(self._progress.completed + amount)

    def set_completed(self, amount: float) -> None:
        self._report_progress(completed=amount)

    def _report_progress(self, **changes: Any) -> None:
        self._progress = replace(self._progress, **changes)
        if self._callback:
            self._callback(self._progress)


class ProgressBars:
    """A `ProgressCallback` that draws a tqdm bar for each stage: on standard error, or as a widget in Jupyter."""

    def __init__(self) -> None:
        self._bars: dict[str, Any] = {}

    def __call__(self, progress: Progress) -> None:
        if progress.stage not in self._bars:
            self._bars[progress.stage] = _create_bar(progress)
        bar = self._bars[progress.stage]
        bar.update(max(0, min(progress.completed, progress.total) - bar.n))
        if progress.finished:
            self._bars.pop(progress.stage).close()


def _create_bar(progress: Progress) -> Any:
    with warnings.catch_warnings():
        # Without ipywidgets, Jupyter gets the text bar.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    count_format = " {n_fmt}/{total_fmt} {unit}" if progress.unit else ""
    return tqdm(
        desc=progress.stage,
        total=progress.total,
        unit=progress.unit or "",
        unit_scale=True,
        smoothing=0.1,
        miniters=0,
        mininterval=0.5 if is_interactive else 20,
        bar_format="{l_bar}{bar}|" + count_format + " [{elapsed} elapsed, {remaining} remaining]",
    )
