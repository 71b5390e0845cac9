"""The paper's experiment: what `--preset paper` selects for each of its models."""

from dataclasses import dataclass

from tsplat.data.benchmarks import BENCHMARKS

REASONING = tuple(name for name, benchmark in BENCHMARKS.items() if benchmark.family == "reasoning")
FACTUAL = tuple(name for name, benchmark in BENCHMARKS.items() if benchmark.family == "factual")


@dataclass(frozen=True)
class Experiment:
    donors: tuple[str, ...]
    targets: tuple[str, ...]
    seeds: tuple[int, ...]


_QWEN = Experiment(("arc-challenge", "arc-easy", "commonsenseqa"), (*REASONING, "factor-wiki", "vitaminc"), (0,))

EXPERIMENTS = {
    "llama-3.1-8b": Experiment(
        ("arc-challenge", "arc-easy", "openbookqa", "commonsenseqa", "socialiqa", "hellaswag"),
        (*REASONING, *FACTUAL),
        (0, 1, 2),
    ),
    "qwen2.5-14b": _QWEN,
    "qwen3-30b-a3b": _QWEN,
}
