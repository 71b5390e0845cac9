"""The unit that tables compare: a method, in its standard form or with overridden settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tsplat.cache.settings import NO_QUESTION, RANDOM_WEIGHTS
from tsplat_readers.registry import METHODS, STANDARD_VARIANT, ScorerConfig


@dataclass(frozen=True)
class StudyVariant:
    """Identified by `method` and `variant`, which are the catalog's columns of those names."""

    method: str
    variant: str = STANDARD_VARIANT
    overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The settings that differ from the method's standard variant."""

    @property
    def scorer_config(self) -> ScorerConfig:
        """The scorer configuration, with `overrides` applied."""
        standard_config = METHODS[self.method][STANDARD_VARIANT]
        return ScorerConfig(standard_config.kind, {**standard_config.settings, **self.overrides})

    @property
    def has_control_cache(self) -> bool:
        """Whether the variant reads a control cache, which its study extracts, instead of the model's cache."""
        return self.variant in (NO_QUESTION, RANDOM_WEIGHTS)

    def __str__(self) -> str:
        return self.method if self.variant == STANDARD_VARIANT else f"{self.method} ({self.variant})"


PROBE = StudyVariant("probe")
MOTION = StudyVariant("motion")
THREE_STREAM = StudyVariant("three-stream")
THREE_STREAM_PLUS = StudyVariant("three-stream-plus")
