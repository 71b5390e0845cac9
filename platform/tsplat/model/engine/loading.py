"""Loads a model's weights onto the devices that this process can see."""

from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.pytorch_utils import Conv1D

from tsplat.errors import TsplatError
from tsplat.io.hub import get_first_line
from tsplat.model.architectures import select_model_class
from tsplat.model.dense import apply_linear
from tsplat.model.engine.forward import Engine
from tsplat.model.engine.load_report import require_matching_tensors
from tsplat.model.gpus import get_gpu_memory_sizes
from tsplat.model.resolution import Model
from tsplat.model.silence import silence_transformers


def load_engine(
    source: str,
    revision: str | None = None,
    dtype: str = "float32",
    random_weights: bool = False,
    max_gpu_count: int | None = None,
) -> Engine:
    """Load a model onto the visible GPUs or, if there are none, onto the CPU.

    Args:
        source: The hub id or directory of a model or a LoRA adapter. Missing weights are downloaded.
        revision: The commit, for a hub id.
        dtype: The name of the torch type to compute in.
        random_weights: Reinitialize the weights from a fixed seed, as a control.
        max_gpu_count: The maximum GPU count. None means all, and 0 selects the CPU without querying CUDA.

    Raises:
        GpuUnavailableError: A GPU is visible, but CUDA cannot be initialized.
        TsplatError: The model is unavailable or unsupported, or its tensors do not match its architecture.
    """
    gpu_count = 0 if max_gpu_count == 0 else len(get_gpu_memory_sizes()[:max_gpu_count])
    requested_model = Model.find(f"{source}@{revision}" if revision else source)
    requested_model.require_loadable()
    requested_model.download()
    with silence_transformers():
        model = _load_checkpoint(requested_model.base or requested_model, getattr(torch, dtype), gpu_count)
        if requested_model.base:
            model = _merge_adapter(model, requested_model)
        if random_weights:
            _reinitialize_weights(model)
        if gpu_count == 0:
            _patch_linear_layers(model)
        return Engine(model)


def _reinitialize_weights(model: Any) -> None:
    torch.manual_seed(0)
    for member in (*model.modules(), *model.parameters(), *model.buffers()):
        # transformers sets this flag on loaded modules and tensors, which `initialize_weights` then skips.
        member._is_hf_initialized = False
    model.initialize_weights()


def _patch_linear_layers(model: Any) -> None:
    """Route the model's linear layers through `apply_linear`, which selects the faster CPU kernel."""
    for module in model.modules():
        if type(module) is Conv1D:
            module.weight.data = module.weight.T.contiguous()
        if type(module) in (Conv1D, torch.nn.Linear):
            module.forward = partial(apply_linear, weight=module.weight, bias=module.bias)


def _load_checkpoint(checkpoint: Model, dtype: torch.dtype, gpu_count: int) -> Any:
    try:
        # Given a hub id, transformers would request optional files even if all the weights are cached.
        model, report = select_model_class(checkpoint.name, checkpoint.config).from_pretrained(
            checkpoint.directory,
            dtype=dtype,
            device_map={0: None, 1: "cuda"}.get(gpu_count, "auto"),
            trust_remote_code=False,
            output_loading_info=True,
            # Without this, the error refers to a log record instead of naming the tensor.
            ignore_mismatched_sizes=True,
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise TsplatError(f"Cannot load the weights of {checkpoint.name}: {get_first_line(error)}") from error
    require_matching_tensors(checkpoint.name, model, report)
    return model


def _merge_adapter(model: Any, adapter: Model) -> Any:
    """Merge `adapter` into the weights of `model`, so that it adds no cost to a forward pass."""
    from peft import PeftModel

    try:
        # By default, peft only warns if it leaves a weight at its initial value or ignores a tensor.
        return PeftModel.from_pretrained(model, str(adapter.directory), strict_adapter_check="error").merge_and_unload()
    except (ValueError, RuntimeError) as error:
        raise TsplatError(f"The adapter {adapter.source} does not match its base model: {str(error)[:600]}") from error
