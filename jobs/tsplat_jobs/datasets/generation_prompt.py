"""Finds the prompt that generated a dataset, which is the default for reading it."""

import json
from collections.abc import Sequence

from tsplat.data.benchmarks import DEFAULT_BENCHMARKS
from tsplat.data.datasets import Datasets
from tsplat.errors import TsplatError


def find_generation_prompt(datasets: Datasets, names: Sequence[str]) -> str | None:
    """Return the prompt with which `generate` made the datasets `names`, or None if it made none of them.

    Raises:
        TsplatError: They have different prompts. That of a dataset that was not generated is "bare".
    """
    prompts: set[str | None] = set()
    for name in [*DEFAULT_BENCHMARKS, *datasets.records] if "all" in names else names:
        generations = [record.generation for record in datasets.records.get(name, {}).values()] or [None]
        prompts.update(json.loads(generation)["prompt"] if generation else None for generation in generations)
    if len({prompt or "bare" for prompt in prompts}) > 1:
        listing = " or ".join(sorted(map(repr, filter(None, prompts))))
        raise TsplatError(
            f"Only some of these datasets were generated with the prompt {listing}. "
            "Give --prompt, or name only the generated ones in --datasets."
        )
    return prompts.pop()
