"""Runs a two-layer bidirectional `nn.LSTM` over sequences that share rows, on the fastest kernel for the device."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from tsplat.model.dense import apply_linear
from tsplat.model.uploads import copy_to_device
from tsplat_readers.kernels.tensor_cores import Tf32Linear

_DIRECTIONS = ("", "_reverse")
_CUDNN_MAX_STEPS = 65_535

Recurrence = Callable[..., Sequence[torch.Tensor]]
"""Runs both directions of one layer, as `lstm_gpu.run_directions` does."""


def _run_cpu_directions(
    projections: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], *layout: torch.Tensor
) -> list[torch.Tensor]:
    from tsplat_readers.kernels import lstm_cpu

    return [lstm_cpu.Recurrence.apply(projections[index], weights[index], *layout, bool(index)) for index in range(2)]


@cache
def _load_recurrence(device: torch.device, hidden: int) -> Recurrence | None:
    """Return tsplat's kernel for `device` and the `hidden` size, or None if cuDNN must be used."""
    # The imports are local, since each device type needs only one of Numba and Triton.
    if device.type == "cpu":
        return _run_cpu_directions
    try:
        from tsplat_readers.kernels import lstm_gpu

        if hidden not in lstm_gpu.SIZES:
            return None
        check_recurrence(lstm_gpu.run_directions, device, hidden)
        return lstm_gpu.run_directions
    except Exception as error:
        # Triton needs a C compiler and Python's headers, which many compute nodes lack.
        warnings.warn(f"The motion reader will use cuDNN, which is slower: Triton failed ({error}).", stacklevel=1)
        return None


@torch.inference_mode(False)
@torch.enable_grad()
def check_recurrence(recurrence: Recurrence, device: torch.device, hidden: int) -> None:
    """Raise `AssertionError` unless a kernel, as compiled for `device`, gives `nn.LSTM`'s states and gradients."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        reference_lstm, inputs = nn.LSTM(8, hidden, num_layers=2, bidirectional=True), torch.randn(16, 8)
    kernel_lstm = copy.deepcopy(reference_lstm).to(device)
    sequences = [np.arange(length) % 16 for length in (1, 40, 7)]
    expected = torch.stack([reference_lstm(inputs[rows])[1][0][2:].flatten() for rows in sequences])
    projections = project_inputs(kernel_lstm, inputs.to(device), 0, allow_tf32=False)
    actual = _run_kernels(kernel_lstm, recurrence, projections, sequences, allow_tf32=False)
    results = (
        [states, *torch.autograd.grad(states.square().sum(), list(lstm.parameters()))]
        for lstm, states in ((kernel_lstm, actual), (reference_lstm, expected))
    )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, check_device=False)


def run_lstm(lstm: nn.LSTM, projections: list[torch.Tensor], sequences: list[np.ndarray]) -> torch.Tensor:
    """Return the top layer's two final states, [sequence, 2 hidden]. Each sequence lists rows of `projections`."""
    if recurrence := _load_recurrence(projections[0].device, lstm.hidden_size):
        return _run_kernels(lstm, recurrence, projections, sequences)
    return _run_library_lstm(lstm, projections, sequences)


def project_inputs(lstm: nn.LSTM, inputs: torch.Tensor, layer: int, allow_tf32: bool = True) -> list[torch.Tensor]:
    """Return each direction's [row, 4 hidden] gate inputs for [row, in] `inputs` to an LSTM `layer`.

    Training on a GPU uses TF32, as cuDNN's LSTM does. Scoring uses float32, so that every device gives the same scores.
    """
    linear = Tf32Linear.apply if allow_tf32 and inputs.is_cuda and torch.is_grad_enabled() else apply_linear
    weights = (
        [getattr(lstm, f"{name}_l{layer}{direction}") for name in ("weight_ih", "bias_ih", "bias_hh")]
        for direction in _DIRECTIONS
    )
    return [linear(inputs, weight, input_bias + hidden_bias) for weight, input_bias, hidden_bias in weights]


def _run_kernels(
    lstm: nn.LSTM,
    recurrence: Recurrence,
    projections: list[torch.Tensor],
    sequences: list[np.ndarray],
    allow_tf32: bool = True,
) -> torch.Tensor:
    """Return [sequence, 2 hidden] final states. Each sequence lists rows of `projections`."""
    lengths = np.array(list(map(len, sequences)))
    layout = (np.concatenate(sequences), np.append(0, lengths.cumsum()), np.argsort(-lengths, kind="stable"))
    rows, starts, order = (copy_to_device(array, projections[0].device) for array in layout)
    for layer in range(2):
        weights = [getattr(lstm, f"weight_hh_l{layer}{direction}") for direction in _DIRECTIONS]
        forward_states, backward_states = recurrence(projections, weights, rows, starts, order)
        if layer == 0:
            projections = project_inputs(lstm, torch.cat([forward_states, backward_states], 1), 1, allow_tf32)
            rows = torch.arange(len(rows), device=rows.device)
    return torch.cat([forward_states[starts[1:] - 1], backward_states[starts[:-1]]], 1)


def _run_library_lstm(lstm: nn.LSTM, projections: list[torch.Tensor], sequences: list[np.ndarray]) -> torch.Tensor:
    """Return [sequence, 2 hidden] final states from torch's fused LSTM.

    The input weights are identity matrices, since `projections` are already gate inputs.
    """
    joint_projections = torch.cat(projections, 1)
    packed_rows = pack_sequence([torch.from_numpy(rows) for rows in sequences], enforce_sorted=False)
    packed_rows = packed_rows.to(joint_projections.device)  # type: ignore[arg-type]
    weights = []
    for direction, identity in zip(
        _DIRECTIONS, torch.eye(joint_projections.shape[1]).to(joint_projections).chunk(2), strict=True
    ):
        zero_bias = joint_projections.new_zeros(len(identity))
        weights += [identity, getattr(lstm, f"weight_hh_l0{direction}"), zero_bias, zero_bias]
    weights += [weight for name, weight in lstm.named_parameters() if "_l1" in name]
    initial_states = [joint_projections.new_zeros(4, len(sequences), lstm.hidden_size)] * 2
    step_inputs = joint_projections.index_select(0, packed_rows.data)
    fits_cudnn = len(packed_rows.batch_sizes) <= _CUDNN_MAX_STEPS
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=fits_cudnn, allow_tf32=False):
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        # The last arguments are has_biases, num_layers, dropout, train and bidirectional.
        _, final_states, _ = torch.lstm(
            step_inputs,
            packed_rows.batch_sizes,
            initial_states,
            weights,
            True,
            2,
            0.0,
            step_inputs.requires_grad,
            True,
        )
    return torch.cat([final_states[2], final_states[3]], 1)[packed_rows.unsorted_indices]
