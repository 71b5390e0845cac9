"""Uploads small arrays without synchronizing the host with the device."""

from collections.abc import Sequence

import numpy as np
import torch


def copy_to_device(values: Sequence[float] | np.ndarray, device: torch.device | str) -> torch.Tensor:
    """Return `values` as a tensor on `device`. On a CPU it shares an array's memory."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        # An upload from pageable memory may wait for all queued kernels.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
