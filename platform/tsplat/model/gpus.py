"""Checks that CUDA can use the GPUs that are visible to this process."""

import platform

import torch

from tsplat.errors import TsplatError


class GpuUnavailableError(TsplatError):
    """The NVIDIA driver lists GPUs, but CUDA cannot be initialized."""


def get_gpu_memory_sizes() -> list[int]:
    """Return the memory of each visible GPU in bytes, initializing CUDA if there is one.

    Raises:
        GpuUnavailableError: CUDA failed to initialize, usually because the driver is older than torch's CUDA build.
    """
    # device_count() queries NVML, which also lists GPUs whose driver is too old for the CUDA runtime.
    gpu_count = torch.cuda.device_count()
    try:
        return [torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count)]
    except RuntimeError as error:
        cause = str(error).split(". ")[0].strip()
        raise GpuUnavailableError(
            f"{platform.node()} has {gpu_count} GPU, but torch {torch.__version__} cannot initialize CUDA: {cause}. "
            f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}, or a torch build for the CUDA version "
            "that `nvidia-smi` shows. To use the CPU, set the environment variable CUDA_VISIBLE_DEVICES='' (empty), "
            "or pass --gpus 0 to `extract`."
        ) from error
