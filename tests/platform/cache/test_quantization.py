"""The 8-bit kernels against a NumPy implementation of format 1."""

import math

import numpy as np
import pytest

from tsplat.cache import quantization


def encode_with_numpy(by_layer):
    """Return the [layer, node, encoded width] bytes and the [layer, node, width] decoded states."""
    _, node_count, width = by_layer.shape
    encoded_layers = []
    decoded_layers = [np.zeros((node_count, width), np.float32)]
    for layer in by_layer:
        difference = (layer - decoded_layers[-1]).reshape(node_count, -1, math.gcd(width, 64))
        scales = np.maximum(np.abs(difference).max(-1) / 127, np.finfo(np.float32).tiny)
        levels = np.rint(difference / scales[..., None]).astype(np.int8)
        encoded_layers.append(np.hstack([levels.reshape(node_count, width), scales.view(np.int8)]))
        decoded_layers.append(decoded_layers[-1] + (levels * scales[..., None]).reshape(node_count, width))
    return np.stack(encoded_layers), np.stack(decoded_layers[1:])


def assert_matches_numpy(by_layer):
    expected_bytes, expected_states = encode_with_numpy(by_layer)
    encoded_layers = np.stack(list(quantization.encode(by_layer)))
    np.testing.assert_array_equal(encoded_layers, expected_bytes, strict=True)
    positions = [len(by_layer) - 1, 0, 1, 0]
    states = quantization.decode(encoded_layers, by_layer.shape[2], positions)
    assert states.tobytes() == expected_states[positions].tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [7, 30, 96, 576, 4096])
def test_random_states_match_numpy(dtype, width):
    generator = np.random.default_rng(0)
    magnitudes = 10 ** generator.uniform(-7, 3, (1, 20, 1))
    by_layer = (generator.normal(size=(6, 20, width)).cumsum(0) * magnitudes).astype(dtype)
    by_layer[:, 0] = 0
    by_layer[:, 1, 3] = 60_000
    assert_matches_numpy(by_layer)


def test_every_finite_float16_matches_numpy():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    layer = values[np.isfinite(values)].reshape(-1, 64)
    assert_matches_numpy(np.stack([layer, layer, layer[::-1]]))


def test_ties_round_to_even():
    by_layer = np.tile(np.float32([127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5]), (2, 1, 8))
    assert next(quantization.encode(by_layer))[0, :8].tolist() == [127, 0, 2, 2, 0, -2, -2, 126]
    assert_matches_numpy(by_layer)


def test_inconsistent_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"shape \(3, 8\), got \(2, 8\)"):
        list(quantization.encode([np.ones((3, 8), np.float16), np.ones((2, 8), np.float16)]))
    with pytest.raises(ValueError, match="rows of 68 bytes, got 12"):
        quantization.decode(np.zeros((1, 3, 12), np.int8), 64, [0])
