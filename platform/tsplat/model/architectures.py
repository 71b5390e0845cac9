"""Which model configurations the engine can run, decided before any weights are downloaded."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from tsplat.errors import TsplatError
from tsplat.io.hub import get_first_line

_STREAM_COUNT_FIELDS = ("hc_mult", "hc_count", "altup_num_inputs")
"""Configuration fields that give the number of parallel residual streams (hyper-connections and AltUp)."""

_GPU_QUANTIZATION_PACKAGES = {
    "fp8": "accelerate",
    "mxfp8": "accelerate",
    "mxfp4": "accelerate",
    "fbgemm_fp8": "fbgemm_gpu",
    "fp_quant": "fp_quant",
    "higgs": "flute",
    "spqr": "spqr_quant",
}
"""The package for each `quant_method` whose check in transformers queries the GPU, which a head node may lack."""


def select_model_class(name: str, config: Any) -> Any:
    """Return the transformers auto class that loads `config`, the configuration of the model `name`.

    Raises `TsplatError` unless it is a decoder-only language model, alone or inside a vision-language model.
    """
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if getattr(config, "is_encoder_decoder", False):
        model_description = "an encoder-decoder model"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        model_description = "a bidirectional encoder"
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    else:
        model_description = f"not a causal language model in transformers {transformers.__version__}"
    raise TsplatError(
        f"{name} has the unsupported model_type {config.model_type!r}, which is {model_description}. "
        "tsplat runs decoder-only language models."
    )


def require_supported_config(name: str, config: Any) -> None:
    """Raise `TsplatError` if the engine cannot run the model `name`, whose transformers configuration is `config`."""
    try:
        text_config = config.get_text_config()
    except ValueError as error:
        raise TsplatError(f"{name} ({config.model_type}) has no single text model: {get_first_line(error)}") from error
    for field in _STREAM_COUNT_FIELDS:
        if (stream_count := getattr(text_config, field, None) or 1) > 1:
            raise TsplatError(
                f"{name} ({config.model_type}) has {stream_count} parallel residual streams ({field}={stream_count}). "
                "tsplat stores one residual state for each token and layer, so it does not support this architecture."
            )
    model_class = select_model_class(name, config)
    if quantization := get_quantization_config(config):
        _require_quantization_support(name, quantization)
    if text_config is not config:
        # A vision or audio tower may import a package of its own, such as timm.
        try:
            with torch.device("meta"):
                model_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        except ImportError as error:
            raise TsplatError(f"{name} needs a package that is not installed: {get_first_line(error)}") from error


def get_quantization_config(config: Any) -> dict[str, Any]:
    """Return the `quantization_config` of `config` or of its text model. Empty if the checkpoint is not quantized."""
    text_config = config.get_text_config()
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None) or {}


def _require_quantization_support(name: str, quantization: dict[str, Any]) -> None:
    from transformers.quantizers import AutoHfQuantizer

    method = quantization.get("quant_method")
    description = f"{name} is quantized with quant_method={method!r}"
    if package := _GPU_QUANTIZATION_PACKAGES.get(str(method)):
        if find_spec(package) is None:
            raise TsplatError(f"{description}, which needs the package {package}. Install it on every node.")
        return
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(quantization), pre_quantized=True)
        quantizer.validate_environment(device_map={"": "cuda:0"}, weights_only=True)
    except ImportError as error:
        raise TsplatError(f"{description}, which needs a missing package: {get_first_line(error)}") from error
    except (ValueError, TypeError) as error:
        raise TsplatError(f"{description}, which transformers cannot load: {get_first_line(error)}") from error
    except RuntimeError:
        # Quantizers raise this for missing hardware. The worker that loads the model repeats the check on its own.
        return
