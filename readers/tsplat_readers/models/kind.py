"""The declaration that a module of scorers gives to the registry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tsplat_readers.scorer import Scorer

STANDARD_VARIANT = "standard"


@dataclass(frozen=True)
class EmptyConfig:
    """The configuration of a kind without settings."""


@dataclass(frozen=True, kw_only=True)
class ScorerKind:
    """A scorer class, and the methods that it implements."""

    name: str
    """Run ids and `detector.json` hold it, so it never changes."""
    scorer_type: type[Scorer]
    """Constructed as `scorer_type(config, n_layers, width)`. It keeps the configuration as `config`."""
    config_type: type
    """A dataclass whose fields have JSON values."""
    methods: Mapping[str, Mapping[str, Any]]
    """By each name for `--methods`, the settings that differ from the defaults of `config_type`."""
    variants: Mapping[str, Mapping[str, Any]] | None = None
    """By variant name, further settings with which each method also runs. Only `all_results` shows these runs."""
    algorithm_version: int = 1
    """Increment it when training or scoring gives different results for the same settings."""
    has_donor: bool = True
    """Whether it is trained or calibrated on a donor."""
    needs_pairs: bool = False
    """Whether its loss compares a question's answers, so that it needs a question with answers of both labels."""
    is_pooled: bool = False
    """Whether it reads an answer's tokens only through `pool_states`, so that a cache pooled by step suffices."""
    needs_samples: bool = False
    """Whether it applies only to labelled answers."""
    needs_steps: bool = False
    """Whether it applies only to step-labelled solutions."""
