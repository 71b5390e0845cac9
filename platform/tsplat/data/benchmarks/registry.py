"""The built-in benchmarks by name. `docs/benchmarks.md` shows how to add one."""

from importlib import import_module

from tsplat.data.benchmarks.declaration import Benchmark

# Modules of the `definitions` package, in the order of the result tables' columns.
_MODULE_NAMES = (
    "arc",
    "openbookqa",
    "commonsenseqa",
    "socialiqa",
    "hellaswag",
    "mmlu",
    "storycloze",
    "factor",
    "vitaminc",
    "triviaqa",
    "halueval",
    "gsm8k",
    "processbench",
)


def _collect_benchmarks() -> dict[str, Benchmark]:
    benchmarks: dict[str, Benchmark] = {}
    for module_name in _MODULE_NAMES:
        module = import_module(f"tsplat.data.benchmarks.definitions.{module_name}")
        for benchmark in module.BENCHMARKS:
            if benchmark.name in benchmarks:
                raise ValueError(f"{module.__name__} defines {benchmark.name!r}, which is already registered.")
            benchmarks[benchmark.name] = benchmark
    return benchmarks


BENCHMARKS = _collect_benchmarks()
DEFAULT_BENCHMARKS = [name for name, benchmark in BENCHMARKS.items() if benchmark.family != "answers"]
"""Those that "all" selects. Labelled solutions are long, so they are loaded only by name."""
