"""Models of the presets' real shapes, with random weights. As a script, it saves one for the other benchmarks.

python benchmarks/random_model.py llama OUTPUT_DIRECTORY [TOKENIZER]
"""

import sys
from typing import Any

import torch
import transformers

from tsplat_readers.scorer import get_default_device

_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
SHAPES = {
    "llama": ((32, 4096, 32, 8, 14336), {"vocab_size": 128256}),
    "qwen2": ((48, 5120, 40, 8, 13824), {"vocab_size": 152064}),
    "qwen3_moe": ((48, 2048, 32, 4, 6144), {"vocab_size": 151936, **_EXPERTS}),
}
_TINY_SHAPE = (4, 64, 4, 2, 96)
_TINY_FIELDS = {"vocab_size": 1000, "num_experts": 8, "moe_intermediate_size": 16}


def create_config(model_type: str, tiny: bool = False) -> Any:
    """Return the transformers configuration for a key of `SHAPES`, reduced to a small shape if `tiny`."""
    shape, other_fields = SHAPES[model_type]
    if tiny:
        shape = _TINY_SHAPE
        other_fields = other_fields | _TINY_FIELDS
    return transformers.AutoConfig.for_model(model_type, **dict(zip(_FIELDS, shape, strict=True)), **other_fields)


def build_model(config: Any) -> Any:
    """Return a model with random weights: bfloat16 on a GPU, and float32 on a CPU."""
    with get_default_device() as device:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


if __name__ == "__main__":
    from tsplat.model.resolution import SMALL_MODEL

    model_type, output_directory, tokenizer, *_ = *sys.argv[1:], SMALL_MODEL
    build_model(create_config(model_type)).save_pretrained(output_directory)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(output_directory)
