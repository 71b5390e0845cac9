"""Selects the backends that `scaled_dot_product_attention` may use while an engine runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_active_count = 0
_was_enabled = False


@contextmanager
def exclude_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN attention until the last thread has left this context, then restore the previous setting.

    torch prefers cuDNN on Hopper and later GPUs. It builds an execution plan for each new input shape, and almost
    every micro-batch has a new shape. The flag is process-wide, so with `sdpa_kernel` the first thread to exit would
    enable cuDNN for the others, and the last would leave it disabled.
    """
    global _active_count, _was_enabled
    with _lock:
        if _active_count == 0:
            _was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                torch.backends.cuda.enable_cudnn_sdp(_was_enabled)
