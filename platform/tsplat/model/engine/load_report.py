"""Checks that a checkpoint's tensors and the text model's parameters match one to one."""

import re
from collections.abc import Mapping
from typing import Any

from tsplat.errors import TsplatError
from tsplat.model.checkpoints import describe_unused_tensors

_IGNORABLE_TENSOR = re.compile(
    r"""(^|\.)(
        # Constant buffers that older versions of transformers saved, and that it now computes.
        (attn|attention)\.bias | masked_bias | causal_mask | inv_freq | (cos|sin)_cached | position_ids
        | embed_positions\.(weights|_float_tensor) | _extra_state
        # Scales for quantizing activations or a key-value cache, which are not quantized here.
        | (input|activation|k|v|kv)_scale
    )$""",
    re.VERBOSE,
)
_AUXILIARY_MODULE = re.compile("vision|visual|image|video|audio|projector|resampler|mtp|nextn|pooler")
"""Modules that are not used in next-token prediction from text. Some checkpoints nest them in the decoder."""
_MTP_CONFIG_FIELD = re.compile("nextn|mtp")
"""Fields that declare multi-token prediction (MTP) layers, which checkpoints number after the decoder's blocks."""


def require_matching_tensors(name: str, model: Any, report: Mapping[str, Any]) -> None:
    """Raise `TsplatError` if the text model of `model` ignored a tensor of the checkpoint `name`, or lacks one.

    `report` is the loading information that `from_pretrained` returns.
    """
    layout = _TextModelLayout(model)
    unused_keys = sorted(
        key for key in report["unexpected_keys"] if layout.contains(key) and not _IGNORABLE_TENSOR.search(key)
    )
    if unused_keys:
        raise TsplatError(describe_unused_tensors(name, unused_keys))
    if report["mismatched_keys"]:
        key, actual, expected = min(report["mismatched_keys"])
        raise TsplatError(f"{name}: {key} has the shape {list(actual)}, but config.json implies {list(expected)}.")
    missing_keys = sorted(
        key for key in report["missing_keys"] if layout.contains(key) or not _AUXILIARY_MODULE.search(key)
    )
    if missing_keys:
        raise TsplatError(
            f"{name} lacks {len(missing_keys)} weights, such as {missing_keys[0]}, which would be randomly initialized."
        )


class _TextModelLayout:
    """The tensor names that belong to a model's text decoder or output head."""

    def __init__(self, model: Any) -> None:
        module_names = {module: name for name, module in model.named_modules()}
        decoder, config = model.get_decoder(), model.config.get_text_config()
        self._decoder_prefix = f"{module_names[decoder]}."
        self._wrapper_names = {"model", "language_model", model.base_model_prefix, *module_names[decoder].split(".")}
        head_name = module_names.get(model.get_output_embeddings(), "lm_head")
        self._root_names = {head_name.split(".")[0], *dict(decoder.named_children())} - self._wrapper_names
        self._block_count = config.num_hidden_layers
        self._has_mtp_layers = any(_MTP_CONFIG_FIELD.search(field) and value for field, value in vars(config).items())

    def contains(self, key: str) -> bool:
        # Checkpoints differ in the wrappers that prefix a name: "h.0.attn" and "transformer.h.0.attn" are one module.
        root, *path = key.split(".")
        while path and root in self._wrapper_names:
            root, *path = path
        if root not in self._root_names:
            return key.startswith(self._decoder_prefix) and not _AUXILIARY_MODULE.search(root)
        is_extra_block = bool(path) and path[0].isdecimal() and int(path[0]) >= self._block_count
        return not (is_extra_block and self._has_mtp_layers)
