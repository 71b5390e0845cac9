"""Argument parsing, test items and timers for the benchmarks."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tsplat.data.benchmarks import load_benchmark
from tsplat.data.items import Item
from tsplat.model.resolution import SMALL_MODEL
from tsplat_jobs.executor.ray_startup import WORKER_SETTINGS


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `--model` and `--rounds`.

    First re-executes the script with `WORKER_SETTINGS` in its environment, so that every implementation has the
    allocator settings of tsplat's workers.
    """
    if not WORKER_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **WORKER_SETTINGS})
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("--model", default=SMALL_MODEL)
    argument_parser.add_argument("--rounds", type=int, default=3)
    return argument_parser


def get_data_directory() -> Path | None:
    """Return `$TSPLAT_DATA_DIR`, or None to download the benchmarks' files."""
    data_directory = os.environ.get("TSPLAT_DATA_DIR")
    return Path(data_directory) if data_directory else None


def load_test_items(dataset: str, item_count: int | None = None) -> list[Item]:
    """Return the first `item_count` test items of a benchmark, in the order that `--limit` uses."""
    items = load_benchmark(dataset, get_data_directory()).splits["test"].items
    return sorted(items, key=lambda item: item.id)[:item_count]


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock duration of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_seconds(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return the median duration that each timer reports. Timers are interleaved, so that load affects all equally."""
    durations = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(round_durations[name] for round_durations in durations) for name in timers}
