"""The methods that a grid can run, and the configuration from which a scorer is built."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self, cast

import torch

from tsplat.cache.settings import CacheSettings
from tsplat.errors import TsplatError, require_known
from tsplat.tree import Selection
from tsplat_readers.learner import Learner
from tsplat_readers.models import attention_probe, baselines, discriminants, ensemble, plus, probe, three_stream
from tsplat_readers.models.custom.config import CUSTOM_KIND, CustomConfig
from tsplat_readers.models.kind import STANDARD_VARIANT, ScorerKind
from tsplat_readers.scorer import Scorer

_PLANNING_WIDTH = 64


@dataclass(frozen=True)
class ScorerConfig:
    """The name of a `ScorerKind`, and the settings that differ from that kind's defaults."""

    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_donor(self) -> bool:
        return KINDS[self.kind].has_donor

    @property
    def has_seed(self) -> bool:
        return issubclass(KINDS[self.kind].scorer_type, Learner)

    @property
    def needs_pairs(self) -> bool:
        return KINDS[self.kind].needs_pairs

    @property
    def needs_samples(self) -> bool:
        return KINDS[self.kind].needs_samples

    @property
    def needs_steps(self) -> bool:
        return KINDS[self.kind].needs_steps

    def can_read_pooled(self, n_layers: int) -> bool:
        """Return whether the scorer reads no token states other than last tokens and means."""
        return KINDS[self.kind].is_pooled or self.get_required_selection(n_layers).tokens in ("last", "none")

    def can_read_cache(self, settings: CacheSettings, selection: Selection) -> bool:
        """Return whether a cache with `settings` stores `selection` in a form that the scorer can read."""
        if settings.is_pooled and not self.can_read_pooled(settings.n_layers):
            return False
        return settings.selection.covers(selection)

    @property
    def algorithm_version(self) -> int:
        """The version of this kind's algorithm in the running code."""
        return KINDS[self.kind].algorithm_version

    @property
    def is_custom(self) -> bool:
        """Whether the settings hold the source code of a user's reader."""
        return self.kind == CUSTOM_KIND.name

    @property
    def code_digest(self) -> str | None:
        """A hash of a custom reader's file and its local modules; None for a built-in kind."""
        return CustomConfig(**self.settings).code_digest if self.is_custom else None

    def fill_defaults(self) -> Self:
        """Return a copy with every setting explicit, so that a later change to a default cannot alter a stored run."""
        settings = asdict(KINDS[self.kind].config_type(**self.settings))
        if self.is_custom and not settings["modules"]:
            # Run ids hash the settings, and format 1 has no `modules` key.
            del settings["modules"]
        return type(self)(self.kind, settings)

    def build_for_planning(self, n_layers: int) -> Scorer:
        """Return a narrow, untrained scorer. It reads the same tokens and layers as one of the model's width."""
        return self.build(n_layers, _PLANNING_WIDTH)

    def get_required_selection(self, n_layers: int) -> Selection:
        """Return the tokens and layers that training reads."""
        return self.build_for_planning(n_layers).needs

    def build(self, n_layers: int, width: int, seed: int | None = None) -> Scorer:
        """Return an untrained scorer, initialized from `seed`. Torch's global random state does not change."""
        kind = KINDS[self.kind]
        config = kind.config_type(**self.settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            if self.is_custom:
                return config.build_reader(n_layers, width)
            return kind.scorer_type(config, n_layers, width)


KINDS: dict[str, ScorerKind] = {}
METHODS: dict[str, dict[str, ScorerConfig]] = {}
"""Each method's variants. Only the standard one appears in `results`."""


def register_kind(kind: ScorerKind) -> None:
    """Add `kind` and its methods. Raises `TsplatError` if one of their names is already registered."""
    if kind.name in KINDS or METHODS.keys() & kind.methods.keys():
        raise TsplatError(f"Kind {kind.name!r} or one of its methods {list(kind.methods)} is already registered.")
    KINDS[kind.name] = kind
    variants = {STANDARD_VARIANT: {}, **(kind.variants or {})}
    for method, settings in kind.methods.items():
        METHODS[method] = {
            variant: ScorerConfig(kind.name, {**settings, **overrides}) for variant, overrides in variants.items()
        }


# Tables list the methods in this order.
for baseline_kind in (*baselines.UNTRAINED_KINDS, *baselines.STEP_BASELINE_KINDS):
    register_kind(baseline_kind)
register_kind(probe.KIND)
register_kind(discriminants.MASS_MEAN_KIND)
register_kind(discriminants.LDA_KIND)
register_kind(attention_probe.KIND)
register_kind(three_stream.KIND)
register_kind(plus.KIND)
register_kind(ensemble.KIND)
register_kind(baselines.CALIBRATED_LIKELIHOOD_KIND)
register_kind(CUSTOM_KIND)


def get_builtin_config(scorer: Scorer) -> ScorerConfig | None:
    """Return the configuration of a built-in scorer, or None for an instance of a user's class."""
    for kind in KINDS.values():
        if type(scorer) is kind.scorer_type and kind is not CUSTOM_KIND:
            return ScorerConfig(kind.name, asdict(cast(Any, scorer).config))
    return None


def require_new_name(method: str) -> None:
    """Raise `TsplatError` if `method` is blank or is the name of a built-in method."""
    if method in METHODS or not method.strip():
        raise TsplatError(f"{method!r} cannot name a custom method. Built-in methods: {', '.join(METHODS)}.")


def list_variants(method: str) -> list[tuple[str, str, ScorerConfig]]:
    """Return the method name, variant name and configuration of each variant of `method`.

    Args:
        method: A key of `METHODS`, or a user's `file.py:Class`.

    Raises:
        TsplatError: The method is unknown, or the user's file cannot be read.
    """
    if ".py:" in method:
        config = CustomConfig.from_reference(method)
        require_new_name(config.name)
        return [(config.name, STANDARD_VARIANT, ScorerConfig(CUSTOM_KIND.name, asdict(config)).fill_defaults())]
    if method.endswith(".py"):
        raise TsplatError(f"Expected the reader's class, as in {method}:MyReader, got {method!r}.")
    require_known("method", method, METHODS)
    return [(method, variant, config) for variant, config in METHODS[method].items()]
