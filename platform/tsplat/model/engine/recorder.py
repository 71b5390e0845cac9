"""Copies each layer's states from the model's device into one host array."""

import math
import mmap
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from tsplat.io.timings import measure_phase

LayerEncoder = Callable[[torch.Tensor], torch.Tensor]
"""Takes one micro-batch's [row, width] states, layer after layer, and returns each one's [row, stored width] form."""


class StateRecorder:
    """Selects, converts and encodes states on their device, so that only the stored bytes are transferred.

    Args:
        shape: The [layer, row, width] of the states before encoding.
        dtype: The type to which states are rounded.
        create_encoder: Returns the encoder for a micro-batch. None stores the rounded states.
    """

    def __init__(
        self, shape: tuple[int, int, int], dtype: torch.dtype, create_encoder: Callable[[], LayerEncoder] | None
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._create_encoder = create_encoder
        self._host_states: torch.Tensor | None = None
        self._gpus: set[torch.device] = set()
        self._extrema: dict[tuple[int, int], torch.Tensor] = {}

    def start_micro_batch(self, first_row: int) -> Callable[[int, torch.Tensor], None]:
        """Return a function that records a layer's position and its [row, width] states, from `first_row` on."""
        encode_layer = self._create_encoder() if self._create_encoder else None

        def record_layer(position: int, states: torch.Tensor) -> None:
            self._extrema[first_row, position] = torch.stack(torch.aminmax(states))
            if encode_layer:
                states = encode_layer(states.to(self._dtype))
            elif states.is_cuda:
                # The model may modify its own tensor while the transfer runs.
                states = states.to(self._dtype, copy=True)
            self._copy_to_host(states, position, first_row)

        return record_layer

    def _copy_to_host(self, states: torch.Tensor, position: int, first_row: int) -> None:
        if self._host_states is None:
            dtype = states.dtype if self._create_encoder else self._dtype
            self._host_states = _allocate_host_tensor((*self._shape[:2], states.shape[1]), dtype, states.is_cuda)
        buffer = self._host_states[position, first_row : first_row + len(states)]
        if not states.is_cuda:
            with measure_phase("transfer"):
                buffer.copy_(states)
            return
        # A separate CUDA stream lets the transfer overlap with the next block.
        self._gpus.add(states.device)
        stream = _get_copy_stream(states.device)
        stream.wait_stream(torch.cuda.current_stream(states.device))
        with torch.cuda.stream(stream):
            buffer.copy_(states, non_blocking=True)
        states.record_stream(stream)

    def collect_states(self) -> tuple[np.ndarray, float]:
        """Wait for the transfers. Return the [layer, row, stored width] states, and their largest magnitude."""
        if self._host_states is None:
            return torch.empty(self._shape, dtype=self._dtype).numpy(), 0.0
        all_extrema = list(self._extrema.values())
        max_magnitude = torch.cat([extrema.to(all_extrema[0].device) for extrema in all_extrema]).abs().max().item()
        with measure_phase("transfer"):
            for device in self._gpus:
                _get_copy_stream(device).synchronize()
        return self._host_states.numpy(), max_magnitude


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _allocate_host_tensor(shape: tuple[int, ...], dtype: torch.dtype, is_pinned: bool) -> torch.Tensor:
    if is_pinned:
        # Torch reuses freed pinned blocks, so a worker holds about one for each shard in progress.
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    # mmap bypasses the heap, whose fragmentation would make a long job's memory grow without bound.
    buffer = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)
