"""Quantization of states to 8 bits a value.

Each layer is encoded as its difference from the decoded previous layer. The rounding error is then small relative to
the displacement between layers, not only to the state, and does not accumulate over the layers.

The kernels are imported on first use, so that only 8-bit caches load Numba.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tsplat.io.buffers import allocate_array
from tsplat.io.timings import measure_phase

_BLOCK_SIZE = 64
"""The values that share a scale. An outlier channel reduces the precision of its own block only."""


def count_blocks(width: int) -> int:
    """Return the number of scales in one row of `width` values."""
    return width // math.gcd(width, _BLOCK_SIZE)


def compute_encoded_width(width: int) -> int:
    """Return the size in bytes of one encoded row of `width` values."""
    return width + 4 * count_blocks(width)


def encode(layers: Iterable[np.ndarray], rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Encode consecutive layers, without holding the GIL.

    Args:
        layers: Each layer's finite [node, width] states, in float16 or float32.
        rows: The indices of the nodes to encode, in output order. None selects all.

    Yields:
        For each layer, a new int8 [row, encoded width] array: the quantized values, then their float32 scales' bytes.

    Raises:
        ValueError: If the layers differ in shape.
    """
    from tsplat.cache.quantization_kernels import encode_layer

    decoded_layer = None
    for layer in layers:
        if decoded_layer is None:
            node_count, width = layer.shape
            source_rows = np.arange(node_count) if rows is None else np.arange(node_count)[rows]
            decoded_layer = np.zeros((len(source_rows), width), np.float32)
            scales = np.empty((len(source_rows), count_blocks(width)), np.float32)
        if layer.shape != (node_count, width):
            raise ValueError(f"layers: expected each to have shape {(node_count, width)}, got {layer.shape}")
        # Numba has no float16 type, so the kernel takes those values' bits.
        values = layer.view(np.uint16) if layer.dtype == np.float16 else layer.astype(np.float32, copy=False)
        encoded_states = np.empty((len(source_rows), compute_encoded_width(width)), np.int8)
        with measure_phase("compute"):
            encode_layer(np.ascontiguousarray(values), source_rows, decoded_layer, encoded_states, scales)
        encoded_states[:, width:] = scales.view(np.int8)
        yield encoded_states


def decode(encoded_states: np.ndarray, width: int, positions: Sequence[int]) -> np.ndarray:
    """Decode some layers, without holding the GIL.

    Args:
        encoded_states: The int8 [layer, node, encoded width] output of `encode`, from its first layer.
        width: The model's width.
        positions: The indices into `encoded_states` of the layers to return.

    Returns:
        float32 [position, node, width]

    Raises:
        ValueError: If the last dimension of `encoded_states` does not match `width`.
    """
    from tsplat.cache.quantization_kernels import decode_layers

    if encoded_states.shape[2] != compute_encoded_width(width):
        raise ValueError(
            f"encoded_states: expected rows of {compute_encoded_width(width)} bytes, got {encoded_states.shape[2]}"
        )
    layer_indices = np.arange(len(encoded_states))[list(positions)]
    scales = encoded_states[..., width:].copy().view(np.float32)
    states = allocate_array((len(positions), encoded_states.shape[1], width), np.dtype(np.float32))
    with measure_phase("compute"):
        decode_layers(np.ascontiguousarray(encoded_states), scales, layer_indices, states)
    return states
