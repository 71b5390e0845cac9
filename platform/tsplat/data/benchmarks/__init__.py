"""The built-in benchmarks, read from a directory of their publishers' files or downloaded at a pinned commit."""

from tsplat.data.benchmarks.declaration import Benchmark
from tsplat.data.benchmarks.loading import BenchmarkUnavailableError, LoadedBenchmark, load_benchmark
from tsplat.data.benchmarks.registry import BENCHMARKS, DEFAULT_BENCHMARKS

__all__ = [
    "BENCHMARKS",
    "DEFAULT_BENCHMARKS",
    "Benchmark",
    "BenchmarkUnavailableError",
    "LoadedBenchmark",
    "load_benchmark",
]
