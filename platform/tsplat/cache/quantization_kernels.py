"""The Numba kernels of `tsplat.cache.quantization`, which validates their arguments.

The stored bytes depend on the rounding of every float32 operation, so fastmath must be disabled. Loops use unsigned
indices, which need no check for negative values and so can be vectorized.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import overload

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True}
_MAX_LEVEL = np.float32(127)
_MIN_SCALE = np.finfo(np.float32).tiny
_FLOAT16_SUBNORMAL_UNIT = np.float32(2**-24)


def _convert_float16_bits(value: Any) -> Any:
    """Return the float32 equal to the finite float16 with the bits `value`."""
    magnitude = np.uint32(value & 0x7FFF)
    # The mantissa gains 13 bits, and the exponent's bias rises from 15 to 127.
    normal_value = np.uint32((magnitude << 13) + ((127 - 15) << 23)).view(np.float32)
    subnormal_value = np.float32(np.int32(magnitude)) * _FLOAT16_SUBNORMAL_UNIT
    result = subnormal_value if magnitude < 0x400 else normal_value
    return -result if value & 0x8000 else result


def _convert_to_float32(value: Any) -> Any:
    """Return `value` as float32. A uint16 holds the bits of a float16."""
    return value.view(np.float16).astype(np.float32) if value.dtype == np.uint16 else value


@overload(_convert_to_float32)
def _select_conversion(value: Any) -> Any:
    def return_value(value: Any) -> Any:
        return value

    return _convert_float16_bits if value == numba.uint16 else return_value


@numba.njit(cache=True, **_OPTIONS)
def encode_layer(
    values: np.ndarray,
    source_rows: np.ndarray,
    decoded_layer: np.ndarray,
    encoded_states: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Quantize `values[source_rows] - decoded_layer`, and add the dequantized difference to `decoded_layer`.

    Args:
        values: [node, width], float32 or the uint16 bits of float16.
        source_rows: [row] indices into `values`.
        decoded_layer: float32 [row, width], the decoded previous layer.
        encoded_states: int8 [row, at least width], which receives the quantized values.
        scales: float32 [row, block], which receives the scales.
    """
    width = values.shape[1]
    block_size = np.uint64(width // scales.shape[1])
    differences = np.empty(width, np.float32)
    difference_bits = differences.view(np.int32)
    for row, source_row in enumerate(source_rows):
        for column in range(width):
            differences[column] = _convert_to_float32(values[source_row, column]) - decoded_layer[row, column]
        for block in range(scales.shape[1]):
            start = np.uint64(block) * block_size
            # Magnitudes are ordered like their bits, and an integer maximum is vectorized without fastmath.
            max_bits = np.int32(0)
            for offset in range(block_size):
                max_bits = max(max_bits, np.int32(difference_bits[start + offset] & 0x7FFFFFFF))
            scales[row, block] = max(np.int32(max_bits).view(np.float32) / _MAX_LEVEL, _MIN_SCALE)
        for block, scale in enumerate(scales[row]):
            start = np.uint64(block) * block_size
            for offset in range(block_size):
                level = np.rint(differences[start + offset] / scale)
                encoded_states[row, start + offset] = np.int32(level)
                decoded_layer[row, start + offset] += level * scale


@numba.njit(cache=True, **_OPTIONS)
def decode_layers(
    encoded_states: np.ndarray, scales: np.ndarray, layer_indices: np.ndarray, states: np.ndarray
) -> None:
    """Accumulate the dequantized differences over the layers.

    Args:
        encoded_states: int8 [layer, node, at least width].
        scales: float32 [layer, node, block].
        layer_indices: [position] indices into `encoded_states`.
        states: float32 [position, node, width], which receives the states at `layer_indices`.
    """
    layer_count, node_count, block_count = scales.shape
    width = states.shape[2]
    block_size = np.uint64(width // block_count)
    decoded_layer = np.empty(width, np.float32)
    for node in range(node_count):
        decoded_layer[:] = 0
        for layer in range(layer_count):
            for block in range(block_count):
                start = np.uint64(block) * block_size
                scale = scales[layer, node, block]
                for offset in range(block_size):
                    decoded_layer[start + offset] += np.float32(encoded_states[layer, node, start + offset]) * scale
            for position, layer_index in enumerate(layer_indices):
                if layer_index == layer:
                    for column in range(width):
                        states[position, node, column] = decoded_layer[column]
