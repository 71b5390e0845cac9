"""Resolves a model's name to its files, and computes its ids and size without loading its weights."""

import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.io.hub import HubSnapshot, RepositoryUnavailable, get_first_line
from tsplat.model.checkpoints import (
    WeightFile,
    compute_sha256,
    describe_unused_tensors,
    enumerate_legacy_hashes,
    find_weight_files,
)
from tsplat.model.silence import silence_transformers


@dataclass(frozen=True)
class Preset:
    """One of the paper's models."""

    source: str
    target_cap: int | None = None
    """The maximum item count of a built-in benchmark's test split that the paper scores with this model."""


PRESETS = {
    "llama-3.1-8b": Preset("meta-llama/Llama-3.1-8B"),
    "qwen2.5-14b": Preset("Qwen/Qwen2.5-14B", target_cap=2000),
    "qwen3-30b-a3b": Preset("Qwen/Qwen3-30B-A3B-Base", target_cap=2000),
}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
"""An ungated model that runs fast on a CPU."""

_TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FP8_METHODS = ("fp8", "mxfp8")
_PROCESSOR_TEMPLATE = "chat_template.json"


def canonicalize_name(name: str, aliases: Mapping[str, str]) -> str:
    """Return the name that the catalog stores: a directory's absolute path, or else `name` unchanged."""
    directory = Path(name).expanduser()
    if name in aliases or name in PRESETS or not directory.is_dir():
        return name
    return str(directory.absolute())


@dataclass(frozen=True)
class Model:
    """A resolved model or LoRA adapter. `Model.find` returns one."""

    name: str
    source: str
    """A hub id or a directory."""
    revision: str | None
    """The hub commit, or None for a local directory."""
    directory: Path
    """Holds the configuration and the tokenizer on this machine."""

    @cached_property
    def base(self) -> "Model | None":
        """An adapter's base model, or None if this is not an adapter."""
        if not (self.directory / _ADAPTER_CONFIG).exists():
            return None
        adapter_config = json.loads((self.directory / _ADAPTER_CONFIG).read_bytes())
        source = adapter_config.get("base_model_name_or_path")
        revision = adapter_config.get("revision")
        if not source or adapter_config.get("peft_type") != "LORA" or (self.directory / "config.json").exists():
            raise TsplatError(
                f"{self.name}: expected {_ADAPTER_CONFIG} to have peft_type 'LORA' and a base_model_name_or_path, "
                "in a directory without a config.json."
            )
        return Model.find(f"{source}@{revision}" if revision else source)

    @classmethod
    def find(cls, name: str, aliases: Mapping[str, str] | None = None) -> "Model":
        """Resolve `name`, and download the configuration and tokenizer of a hub model.

        `name` is a preset, a key of `aliases`, a directory, or a hub id with an optional `@revision`.
        Raises `TsplatError` if neither the hub nor its local cache has the model.
        """
        aliases = aliases or {}
        name = canonicalize_name(name, aliases)
        source = aliases.get(name) or (PRESETS[name].source if name in PRESETS else name)
        if Path(source).is_dir():
            return cls(name, source, None, Path(source))
        if source.startswith((".", "/", "~")):
            raise TsplatError(f"There is no model directory {source}.")
        source, _, revision = source.partition("@")
        patterns = ["config.json", _ADAPTER_CONFIG, "chat_template.jinja", "*.index.json", *_TOKENIZER_FILES]
        try:
            snapshot = HubSnapshot.fetch(source, revision or None, patterns)
        except RepositoryUnavailable as error:
            raise TsplatError(f"{error} Check the name (the presets are {', '.join(PRESETS)}).") from error
        snapshot.download_optional_file(_PROCESSOR_TEMPLATE)
        return cls(name, source, snapshot.revision, snapshot.directory)

    @cached_property
    def _snapshot(self) -> HubSnapshot | None:
        return HubSnapshot(self.source, self.directory) if self.revision else None

    def _load_component(self, component_name: str) -> Any:
        import transformers

        try:
            with silence_transformers():
                return getattr(transformers, f"Auto{component_name}").from_pretrained(
                    self.directory, trust_remote_code=False
                )
        except (OSError, ValueError, KeyError) as error:
            raise TsplatError(
                f"Cannot load the {component_name.lower()} of {self.name}: {get_first_line(error)}"
            ) from error

    @cached_property
    def config(self) -> Any:
        """The transformers configuration. An adapter has its base model's."""
        return self.base.config if self.base else self._load_component("Config")

    @cached_property
    def tokenizer(self) -> Any:
        """The fast tokenizer. Raises `TsplatError` if the model has none."""
        # Given no files, transformers builds an empty tokenizer instead of failing.
        if not self._list_tokenizer_files():
            if self.base:
                return self.base.tokenizer
            raise TsplatError(f"{self.name} has no tokenizer files in {self.directory}.")
        tokenizer = self._load_component("Tokenizer")
        if not tokenizer.is_fast:
            raise TsplatError(f"The tokenizer of {self.name} gives no character offsets, so answers cannot be located.")
        if not tokenizer.chat_template and (template_path := self.directory / _PROCESSOR_TEMPLATE).exists():
            try:
                tokenizer.chat_template = json.loads(template_path.read_bytes())["chat_template"]
            except (ValueError, KeyError, TypeError) as error:
                raise TsplatError(f"{template_path}: expected a JSON object with the key 'chat_template'.") from error
        return tokenizer

    @property
    def n_layers(self) -> int:
        return int(self.config.get_text_config().num_hidden_layers)

    @property
    def width(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    @property
    def max_sequence_length(self) -> int | None:
        """The maximum token count. Beyond LongRoPE's original length, states would depend on the rest of the batch."""
        config = self.config.get_text_config()
        rope_parameters = getattr(config, "rope_parameters", None) or {}
        if rope_parameters.get("rope_type") == "longrope":
            return int(rope_parameters["original_max_position_embeddings"])
        return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)

    def _list_tokenizer_files(self) -> list[Path]:
        return sorted({path for pattern in _TOKENIZER_FILES for path in self.directory.glob(pattern)})

    @cached_property
    def tokenizer_id(self) -> str:
        """A hash of the tokenizer files' names and contents."""
        if self.base and not self._list_tokenizer_files():
            return self.base.tokenizer_id
        return compute_digest([(path.name, compute_sha256(path)) for path in self._list_tokenizer_files()])

    @cached_property
    def weight_files(self) -> list[WeightFile]:
        """The checkpoint's files, downloaded or not. Raises `TsplatError` if any is missing."""
        filenames = (_ADAPTER_WEIGHTS,) if self.base else _WEIGHT_FILES
        for filename in filenames:
            if files := find_weight_files(self.directory, filename, self._snapshot):
                return files
        raise TsplatError(f"{self.name} has no complete {' or '.join(filenames)}.")

    @cached_property
    def _tensor_shapes(self) -> dict[str, list[int]]:
        """Each tensor's shape, from the safetensors headers. Empty for a `.bin` checkpoint."""
        files = [file for file in self.weight_files if file.path.suffix == ".safetensors"]
        with ThreadPoolExecutor() as pool:
            headers = pool.map(WeightFile.read_tensor_shapes, files)
            return {name: shape for header in headers for name, shape in header.items()}

    @property
    def n_parameters(self) -> int:
        """The number of tensor elements in the safetensors headers, read without downloading the weights.

        A `.bin` file has no such header, and a quantization other than FP8 packs several weights into one element.
        For those, this is the number of unquantized parameters that would occupy the same bytes.
        """
        from tsplat.model.architectures import get_quantization_config

        if self.base:
            return self.base.n_parameters
        quantization = get_quantization_config(self.config)
        is_packed = bool(quantization) and quantization.get("quant_method") not in _FP8_METHODS
        if not is_packed and self._tensor_shapes:
            return sum(map(math.prod, self._tensor_shapes.values()))
        element_size = getattr(getattr(self.config, "dtype", None), "itemsize", 2 if is_packed else 4)
        return sum(file.byte_count for file in self.weight_files) // element_size

    def require_loadable(self) -> None:
        """Raise `TsplatError` if the engine cannot run this model, as far as is known without downloading weights.

        The causes are an unsupported architecture or quantization, and a missing package.
        """
        from tsplat.model.architectures import get_quantization_config, require_supported_config

        if self.base:
            if find_spec("peft") is None:
                raise TsplatError(f"The adapter {self.name} needs tsplat's `lora` extra: pip install '.[lora]'.")
            self.base.require_loadable()
            return
        require_supported_config(self.name, self.config)
        # transformers' FP8 loader reads only the scales named `weight_scale_inv`.
        is_fp8 = get_quantization_config(self.config).get("quant_method") in _FP8_METHODS
        if is_fp8 and (scale_names := sorted(name for name in self._tensor_shapes if name.endswith(".weight_scale"))):
            raise TsplatError(describe_unused_tensors(self.name, scale_names))

    def download(self) -> None:
        """Download the weights of a hub model, and of an adapter's base. Raises `TsplatError` on failure."""
        if self.base:
            self.base.download()
        if self._snapshot:
            for file in self.weight_files:
                self._snapshot.download_file(file.path.relative_to(self.directory).as_posix())
            self._snapshot.download_optional_file("generation_config.json")

    @cached_property
    def weights_id(self) -> str:
        """A hash of the configuration and weight files, independent of their location and download state."""
        hashes = [file.sha256 for file in self.weight_files]
        if self.base:
            return compute_digest(self._config_sha256, hashes, self.base.weights_id)
        return compute_digest(self._config_sha256, hashes)

    def has_weights_id(self, stored_id: str) -> bool:
        """Return whether `stored_id` is `weights_id`, or an id that tsplat 0.1.0 computed for the same files."""
        return stored_id == self.weights_id or stored_id in self._legacy_weights_ids

    @cached_property
    def _legacy_weights_ids(self) -> set[str]:
        hash_sequences = set(enumerate_legacy_hashes(self.weight_files))
        if self.base:
            base_ids = self.base._legacy_weights_ids
            return {
                compute_digest(self._config_sha256, hashes, base_id)
                for hashes in hash_sequences
                for base_id in base_ids
            }
        return {compute_digest(self._config_sha256, hashes) for hashes in hash_sequences}

    @cached_property
    def _config_sha256(self) -> str:
        path = self.directory / (_ADAPTER_CONFIG if self.base else "config.json")
        if not path.exists():
            raise TsplatError(f"{self.name} has no config.json in {self.directory}.")
        return compute_sha256(path)
