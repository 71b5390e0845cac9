"""An LSTM's recurrence on the CPU, over input projections that were computed once per tree node.

PyTorch's fused LSTM always projects its own input, for every candidate, and computes that input's gradient. Gates
are in PyTorch's order: input, forget, cell, output.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import Polynomial

from tsplat.model.dense import sum_outer_products

_LANES = 4
"""Sequences that advance together, so that each weight is loaded once for all of them."""
_PANEL = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""Outputs that are summed together: two of the processor's vectors for each lane."""
_FLUSH_THRESHOLD = np.float32(1e-20)
"""Gradients below this are flushed to zero, since they decay over thousands of steps into slow denormals."""
_ONE, _HALF, _ZERO, _SATURATION_LIMIT = np.float32(1), np.float32(0.5), np.float32(0), np.float32(9)

# These flags preserve NaN and infinity, so that divergence is detected.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}


def _expand_tanh_fraction(depth: int) -> list[tuple[np.float32, ...]]:
    """Return Lambert's continued fraction as two polynomials in x², highest power first."""
    numerator, denominator = Polynomial([1]), Polynomial([2 * depth - 1])
    for odd_term in range(2 * depth - 3, 0, -2):
        numerator, denominator = denominator, odd_term * denominator + Polynomial([0, 1]) * numerator
    return [
        tuple((polynomial.coef[::-1] / denominator.coef[0]).astype(np.float32))
        for polynomial in (numerator, denominator)
    ]


_NUMERATOR, _DENOMINATOR = _expand_tanh_fraction(14)


@numba.njit(inline="always", **_OPTIONS)
def _tanh(x: Any) -> Any:
    """Return tanh(x) to float32 precision. Unlike the C library's, it can be vectorized."""
    x = _SATURATION_LIMIT if x > _SATURATION_LIMIT else (-_SATURATION_LIMIT if x < -_SATURATION_LIMIT else x)
    numerator = denominator = _ZERO
    for coefficient in _NUMERATOR:
        numerator = numerator * (x * x) + coefficient
    for coefficient in _DENOMINATOR:
        denominator = denominator * (x * x) + coefficient
    return x * numerator / denominator


@numba.njit(inline="always", **_OPTIONS)
def _flush_to_zero(x: Any) -> Any:
    return _ZERO if abs(x) < _FLUSH_THRESHOLD else x


def _pack_weight(weight: np.ndarray) -> np.ndarray:
    """Reorder [out, in] to [panel, in, column], the order in which `_multiply_packed` reads it."""
    return np.ascontiguousarray(weight.reshape(-1, _PANEL, weight.shape[1]).swapaxes(1, 2))


@intrinsic
def _multiply_panel(typing: Any, vectors: Any, panel: Any, products: Any, offset: Any) -> Any:
    """Multiply [lane, in] by [in, _PANEL] into `products[:, offset:]`. LLVM IR keeps the sums in registers."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_array, panel_array, product_array = (
            context.make_array(signature.args[n])(context, builder, arguments[n]) for n in range(3)
        )
        row_type, make_index = ir.VectorType(ir.FloatType(), _PANEL), partial(context.get_constant, numba.intp)
        zero_index = ir.IntType(32)(0)
        broadcast_mask = ir.VectorType(ir.IntType(32), _PANEL)(None)

        def get_pointer(array: Any, row_index: Any, column: Any) -> Any:
            return builder.gep(
                array.data, [builder.add(builder.mul(row_index, builder.extract_value(array.shape, 1)), column)]
            )

        accumulators = [cgutils.alloca_once_value(builder, row_type(None)) for _ in range(_LANES)]
        with cgutils.for_range(builder, builder.extract_value(panel_array.shape, 0)) as loop:
            weights = builder.load(
                builder.bitcast(get_pointer(panel_array, loop.index, make_index(0)), row_type.as_pointer()), align=4
            )
            for lane, accumulator in enumerate(accumulators):
                value = builder.insert_element(
                    row_type(None), builder.load(get_pointer(vector_array, make_index(lane), loop.index)), zero_index
                )
                product = builder.fmul(
                    builder.shuffle_vector(value, value, broadcast_mask), weights, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)
        for lane, accumulator in enumerate(accumulators):
            destination = builder.bitcast(
                get_pointer(product_array, make_index(lane), arguments[3]), row_type.as_pointer()
            )
            builder.store(builder.load(accumulator), destination, align=4)

    return numba.void(vectors, panel, products, offset), generate_ir


@numba.njit(inline="always", **_OPTIONS)
def _multiply_packed(vectors: np.ndarray, packed_weight: np.ndarray, products: np.ndarray) -> None:
    """Multiply [lane, in] by a packed weight into [lane, out]."""
    for panel in range(len(packed_weight)):
        _multiply_panel(vectors, packed_weight[panel], products, panel * _PANEL)


@numba.njit(inline="always", **_OPTIONS)
def _get_step_index(starts: np.ndarray, group: np.ndarray, lane: int, time: int, reverse: bool) -> int:
    """Return the step index of a lane's sequence at `time`, or -1 if it has ended or the lane is empty."""
    if lane >= len(group) or time >= starts[group[lane] + 1] - starts[group[lane]]:
        return -1
    return starts[group[lane] + 1] - 1 - time if reverse else starts[group[lane]] + time


@numba.njit(cache=True, **_OPTIONS)
def _run_forward(
    projections: np.ndarray,
    weight: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    reverse: bool,
    gates: np.ndarray,
    cells: np.ndarray,
    hidden_states: np.ndarray,
) -> None:
    """Fill `gates` [step, 4 size], `cells` and `hidden_states` [step, size]. `weight` is packed."""
    size = weight.shape[1]
    recurrent_products = np.empty((_LANES, 4 * size), np.float32)
    for group_start in range(0, len(order), _LANES):
        group = order[group_start : group_start + _LANES]
        states, cell_states = np.zeros((_LANES, size), np.float32), np.zeros((_LANES, size), np.float32)
        for time in range(starts[group[0] + 1] - starts[group[0]]):
            _multiply_packed(states, weight, recurrent_products)
            for lane in range(_LANES):
                step = _get_step_index(starts, group, lane, time, reverse)
                if step < 0:
                    break
                row = rows[step]
                for j in range(4 * size):
                    x = recurrent_products[lane, j] + projections[row, j]
                    is_cell = 2 * size <= j < 3 * size
                    activation = _tanh(x if is_cell else _HALF * x)
                    gates[step, j] = activation if is_cell else _HALF + _HALF * activation
                input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates[step], size)
                cell_state, state = cell_states[lane], states[lane]
                for j in range(size):
                    cell_state[j] = forget_gate[j] * cell_state[j] + input_gate[j] * cell_gate[j]
                    state[j] = output_gate[j] * _tanh(cell_state[j])
                for j in range(size):
                    cells[step, j], hidden_states[step, j] = cell_state[j], state[j]


@numba.njit(cache=True, **_OPTIONS)
def _run_backward(
    d_hidden: np.ndarray,
    transposed_weight: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    reverse: bool,
    gates: np.ndarray,
    cells: np.ndarray,
    d_projections: np.ndarray,
) -> None:
    """Add to `d_projections`, and overwrite `gates` and `cells` with the factors of the recurrent weight's gradient.

    `gates` becomes the gradient of the gates' pre-activations, and `cells` the hidden state preceding each step.
    """
    size = cells.shape[1]
    zeros = np.zeros(4 * size, np.float32)
    cell_tanh = np.empty(size, np.float32)
    for group_start in range(0, len(order), _LANES):
        group = order[group_start : group_start + _LANES]
        d_states, d_cell_states = np.zeros((_LANES, size), np.float32), np.zeros((_LANES, size), np.float32)
        d_gates = np.zeros((_LANES, 4 * size), np.float32)
        for time in range(starts[group[0] + 1] - starts[group[0]] - 1, -1, -1):
            for lane in range(_LANES):
                step = _get_step_index(starts, group, lane, time, reverse)
                if step < 0:
                    break
                previous_step = step + 1 if reverse else step - 1
                cell, previous_cell = cells[step], cells[previous_step] if time else zeros
                previous_output_gate = (gates[previous_step] if time else zeros)[3 * size :]
                input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates[step], size)
                d_input_gate, d_forget_gate, d_cell_gate, d_output_gate = _split_gates(d_gates[lane], size)
                d_output, d_state, d_cell_state = d_hidden[step], d_states[lane], d_cell_states[lane]
                for j in range(size):
                    cell_tanh[j] = _tanh(cell[j])
                    d_state[j] += d_output[j]
                for j in range(size):
                    d_output_gate[j] = _flush_to_zero(
                        d_state[j] * cell_tanh[j] * output_gate[j] * (_ONE - output_gate[j])
                    )
                    d_cell_state[j] += d_state[j] * output_gate[j] * (_ONE - cell_tanh[j] * cell_tanh[j])
                for j in range(size):
                    d_input_gate[j] = _flush_to_zero(
                        d_cell_state[j] * cell_gate[j] * input_gate[j] * (_ONE - input_gate[j])
                    )
                    d_cell_gate[j] = _flush_to_zero(
                        d_cell_state[j] * input_gate[j] * (_ONE - cell_gate[j] * cell_gate[j])
                    )
                for j in range(size):
                    d_forget_gate[j] = _flush_to_zero(
                        d_cell_state[j] * previous_cell[j] * forget_gate[j] * (_ONE - forget_gate[j])
                    )
                    d_cell_state[j] = _flush_to_zero(d_cell_state[j] * forget_gate[j])
                for j in range(size):
                    cell[j] = previous_output_gate[j] * _tanh(previous_cell[j])
                row = rows[step]
                for j in range(4 * size):
                    gates[step, j] = d_gates[lane, j]
                    d_projections[row, j] += d_gates[lane, j]
            _multiply_packed(d_gates, transposed_weight, d_states)


@numba.njit(inline="always", **_OPTIONS)
def _split_gates(gates: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return gates[:size], gates[size : 2 * size], gates[2 * size : 3 * size], gates[3 * size :]


class Recurrence(torch.autograd.Function):
    """One direction of one layer: [row, 4 size] projections to [step, size] hidden states.

    `weight` is [4 size, size], step s reads `projections[rows[s]]`, sequence n has steps `starts[n]` to
    `starts[n + 1]`, and `order` lists the sequences from the longest.
    """

    @staticmethod
    def forward(
        context: Any,
        projections: torch.Tensor,
        weight: torch.Tensor,
        rows: torch.Tensor,
        starts: torch.Tensor,
        order: torch.Tensor,
        reverse: bool,
    ) -> torch.Tensor:
        size = weight.shape[1]
        gates, cells, hidden_states = (torch.empty(len(rows), columns) for columns in (4 * size, size, size))
        context.layout, context.shape = (*_convert_to_arrays(rows, starts, order), reverse), projections.shape
        context.save_for_backward(weight, gates, cells)
        _run_forward(
            *_convert_to_arrays(projections),
            _pack_weight(weight.detach().numpy()),
            *context.layout,
            *_convert_to_arrays(gates, cells, hidden_states),
        )
        return hidden_states

    @staticmethod
    def backward(context: Any, d_hidden: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, gates, cells = context.saved_tensors
        d_projections, packed_weight = torch.zeros(context.shape), _pack_weight(weight.detach().numpy().T)
        _run_backward(
            *_convert_to_arrays(d_hidden),
            packed_weight,
            *context.layout,
            *_convert_to_arrays(gates, cells, d_projections),
        )
        # The kernel overwrote `gates` and `cells`, so a second backward pass must raise an error.
        torch.autograd.graph.increment_version([gates, cells])
        return d_projections, sum_outer_products(gates, cells), None, None, None, None


def _convert_to_arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
