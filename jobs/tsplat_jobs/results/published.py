"""The values that the paper reports, to show beside measured ones."""

import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from tsplat_jobs.paper import FACTUAL, REASONING

SUMMARY_DONORS = ("arc-challenge", "arc-easy", "commonsenseqa")
"""The donors that Table 16 averages over."""
SUMMARY_FACTUAL_TARGETS = ("factor-wiki", "vitaminc")
"""The targets of Table 16's factual mean."""
REBUILT_DATASETS = ("vitaminc", "triviaqa")
"""The paper does not specify how it built these datasets' items, so tsplat's items differ."""

_REDUCED_TARGETS = {"reasoning": ("arc-challenge", "arc-easy", "openbookqa", "commonsenseqa"), "factual": FACTUAL}
MEAN_TARGETS = {
    "width": _REDUCED_TARGETS,
    "normalization": _REDUCED_TARGETS,
    "depth": {"reasoning": REASONING, "factual": FACTUAL},
}
"""For the paper's tables that report only means: the targets of each mean, by study and family."""


@cache
def load_published_values(model: str) -> dict[str, Any]:
    """Return the model's section of `published.toml`, which is empty for a model that the paper does not use."""
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8")).get(model, {})


def get_published_mean(model: str, study: str, donors: Sequence[str], reader: str, keys: Sequence[str]) -> float | None:
    """Return the paper's mean over exactly `donors` and `keys`, or None if it lacks any of those values.

    Args:
        model: The model's preset name.
        study: A study's name, or `grid`.
        donors: Donor names. An empty string means no donor.
        reader: The row of the paper's table, such as a method.
        keys: Target names, or the name of a statistic such as `layer`.
    """
    table = load_published_values(model).get(study, {})
    mean_keys = [family for family, targets in MEAN_TARGETS.get(study, {}).items() if set(targets) == set(keys)]
    values = []
    for donor in donors:
        row = table.get(f"{donor}/{reader}") or table.get(f"/{reader}", {})
        values += [row.get(key) for key in mean_keys or keys]
    return None if not values or None in values else fmean(values)
