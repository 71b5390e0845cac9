"""The settings that determine a cache's values, and therefore its id."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self

from tsplat.cache import quantization
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.resolution import PRESETS, Model
from tsplat.model.templates import Template, describe_prompt, matches_prompt, parse_prompt_description
from tsplat.tree import Selection, Tokens

SHARD_FORMAT = 1
NO_QUESTION, RANDOM_WEIGHTS = "no-question", "random-weights"
PMI, ENTROPY, P_TRUE = AUXILIARY_BASELINES = ("pmi", "entropy", "p-true")
"""The methods that read `tsplat.cache.statistics`."""


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """The model, prompt and storage options of one cache."""

    model: str
    model_source: str
    model_revision: str | None
    weights_id: str
    tokenizer_id: str
    template: str
    """In the stored form that `tsplat.model.templates` defines."""
    max_tokens: int | None
    dtype: str
    """The model's compute type."""
    tokens: Tokens | Literal["steps"]
    """With "steps", it stores the answers pooled by step, as `tsplat.cache.step_pooling` describes."""
    layers: tuple[int, ...]
    bits: int
    n_layers: int
    width: int
    control: str | None = None
    """`NO_QUESTION` or `RANDOM_WEIGHTS` for a study's control cache, or one of `AUXILIARY_BASELINES`.

    `find_cache` never returns such a cache.
    """

    @cached_property
    def id(self) -> str:
        """A hash of the settings. It excludes the model's name and source, which do not affect the states."""
        model = (self.weights_id, self.tokenizer_id, self.template, self.max_tokens, self.dtype)
        return compute_digest(SHARD_FORMAT, model, self.tokens, self.layers, self.bits, self.control)

    @property
    def selection(self) -> Selection:
        """The states that the cache stores or, if `is_pooled`, that it stores pooled."""
        return Selection("answer" if self.tokens == "steps" else self.tokens, self.layers)

    @property
    def is_pooled(self) -> bool:
        """Whether it stores two rows for each step instead of the answers' tokens."""
        return self.tokens == "steps"

    def describe_states(self) -> str:
        """Return what the cache stores, for a message."""
        return (
            str(self.selection).replace("answer tokens", "states pooled by step")
            if self.is_pooled
            else str(self.selection)
        )

    @cached_property
    def parsed_template(self) -> Template:
        return Template.parse(self.template)

    @property
    def directory(self) -> str:
        return f"activations/{self.id}"

    @property
    def node_bytes(self) -> int:
        """The stored size of one token's states at all stored layers."""
        layer_bytes = 2 * self.width if self.bits == 16 else quantization.compute_encoded_width(self.width)
        return len(self.layers) * layer_bytes

    def get_stored_positions(self, layers: Sequence[int]) -> tuple[list[int], int]:
        """Return the positions among the stored layers that a read of `layers` needs, and the stored width.

        With 8 bits, each layer is stored as a difference from the previous one, so all earlier layers are needed.
        """
        positions = [self.layers.index(layer) for layer in layers]
        if self.bits == 8:
            return list(range(max(positions) + 1)), quantization.compute_encoded_width(self.width)
        return positions, self.width

    def find_model(self, source: str | None = None, any_weights: bool = False) -> Model:
        """Resolve the model that produced this cache.

        Args:
            source: A preset, hub id or directory. None means the source that the cache recorded.
            any_weights: Accept any model with the same layer count and width.

        Raises:
            TsplatError: The model is unavailable, or differs from the cache's.
        """
        if not source:
            source = f"{self.model_source}@{self.model_revision}" if self.model_revision else self.model_source
        model = Model.find(self.model, {self.model: PRESETS[source].source if source in PRESETS else source})
        if any_weights:
            self.require_shape(source, model.n_layers, model.width)
        elif not model.has_weights_id(self.weights_id) or model.tokenizer_id != self.tokenizer_id:
            raise TsplatError(f"{source} is not the model of cache {self.id}: its weights or its tokenizer differ.")
        return model

    def require_shape(self, name: str, n_layers: int, width: int) -> None:
        """Raise `TsplatError` unless the model `name` has the layer count and width of this cache."""
        if (n_layers, width) != (self.n_layers, self.width):
            raise TsplatError(
                f"{name} has {n_layers} layers of width {width}, "
                f"but {self.model} has {self.n_layers} layers of width {self.width}."
            )

    def has_prompt(self, prompt: str) -> bool:
        """Return whether this `--prompt` value, with any examples, selects the cache.

        Only "chat" loads the tokenizer.
        """
        return matches_prompt(self.template, prompt, lambda: self.find_model().tokenizer)

    def to_row(self) -> dict[str, Any]:
        """Return the fields, `cache_id` and `prompt`, as the catalog and `detector.json` store them."""
        return asdict(self) | {"cache_id": self.id, "prompt": describe_prompt(self.template)}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Invert `to_row`, ignoring any other keys."""
        values = {field.name: row[field.name] for field in fields(cls)}
        values["layers"] = tuple(values["layers"])
        return cls(**values)

    def to_extract_arguments(self) -> dict[str, object]:
        """Return the keyword arguments of `tsplat.extract` that give these settings, without the defaults."""
        arguments: dict[str, object] = {"dtype": self.dtype}
        if (prompt := describe_prompt(self.template)) != "bare":
            arguments |= parse_prompt_description(prompt)
        if self.max_tokens:
            arguments["max_tokens"] = self.max_tokens
        if self.tokens != "all":
            arguments["keep_tokens"] = self.tokens
        if 0 < len(self.layers) < self.n_layers:
            arguments["keep_layers"] = list(self.layers)
        if self.bits != 16:
            arguments["bits"] = self.bits
        return arguments

    def describe_options(self) -> str:
        """Format `to_extract_arguments` for a message."""
        return ", ".join(f"{name} {value}" for name, value in self.to_extract_arguments().items())

    def __str__(self) -> str:
        description_parts = [self.model, f"weights {self.weights_id[:8]}", self.describe_options()]
        if self.control in AUXILIARY_BASELINES:
            description_parts.append(f"for the {self.control} baseline")
        elif self.control:
            description_parts.append(f"{self.control} control")
        return f"{self.id}: {', '.join(description_parts)}"
