"""An LSTM's recurrence on a GPU, in Triton.

cuDNN launches kernels for every step, and sequences here have thousands. In these kernels, one thread block
processes a whole sequence in one direction, and keeps the recurrent weight in registers, in float32. One launch runs
both directions.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

SIZES = (32, 64, 128)
"""The hidden sizes whose weight fits a block's registers."""
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _load_gates(pointer: tl.tensor, gate_stride: tl.constexpr) -> tuple:
    return (
        tl.load(pointer),
        tl.load(pointer + gate_stride),
        tl.load(pointer + 2 * gate_stride),
        tl.load(pointer + 3 * gate_stride),
    )


@triton.jit
def _store_gates(
    pointer: tl.tensor,
    gate_stride: tl.constexpr,
    input_gate: tl.tensor,
    forget_gate: tl.tensor,
    cell_gate: tl.tensor,
    output_gate: tl.tensor,
) -> None:
    tl.store(pointer, input_gate)
    tl.store(pointer + gate_stride, forget_gate)
    tl.store(pointer + 2 * gate_stride, cell_gate)
    tl.store(pointer + 3 * gate_stride, output_gate)


@triton.jit
def _locate_sequence(starts: tl.tensor, order: tl.tensor, stride: tl.tensor) -> tuple:
    """Return this block's first step and number of steps, in forward (`stride` 1) or reverse (-1) order."""
    sequence = tl.load(order + tl.program_id(0) // 2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    return tl.where(stride > 0, start, end - 1), end - start


@triton.jit
def _get_direction() -> tuple:
    """Return this block's direction index (0 or 1), and its stride over the steps (1 or -1)."""
    direction = (tl.program_id(0) % 2).to(tl.int64)
    return direction, 1 - 2 * direction


@triton.jit(do_not_specialize=["row_count", "step_count"])
def _run_forward(
    projections: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    row_count: int,
    step_count: int,
    gates: tl.tensor,
    cells: tl.tensor,
    hidden_states: tl.tensor,
    size: tl.constexpr,
) -> None:
    direction, stride = _get_direction()
    projections += direction * row_count * 4 * size
    weight += direction * 4 * size * size
    gates += direction * step_count * 4 * size
    cells += direction * step_count * size
    hidden_states += direction * step_count * size
    j = tl.arange(0, size)
    input_weight, forget_weight, cell_weight, output_weight = _load_gates(weight + j[:, None] * 4 * size + j, size)
    step, length = _locate_sequence(starts, order, stride)
    state, cell_state = tl.zeros([size], tl.float32), tl.zeros([size], tl.float32)
    row = tl.load(rows + step)
    for time in range(length):
        input_gate, forget_gate, cell_gate, output_gate = _load_gates(projections + row * 4 * size + j, size)
        # Prefetch the next row index, so that two dependent loads do not add their latencies.
        row = tl.load(rows + step + stride, time + 1 < length)
        input_gate = tl.sigmoid(input_gate + tl.sum(state[:, None] * input_weight, 0))
        forget_gate = tl.sigmoid(forget_gate + tl.sum(state[:, None] * forget_weight, 0))
        cell_gate = _tanh(cell_gate + tl.sum(state[:, None] * cell_weight, 0))
        output_gate = tl.sigmoid(output_gate + tl.sum(state[:, None] * output_weight, 0))
        cell_state = forget_gate * cell_state + input_gate * cell_gate
        state = output_gate * _tanh(cell_state)
        _store_gates(gates + step * 4 * size + j, size, input_gate, forget_gate, cell_gate, output_gate)
        tl.store(cells + step * size + j, cell_state)
        tl.store(hidden_states + step * size + j, state)
        step += stride


@triton.jit(do_not_specialize=["step_count"])
def _run_backward(
    d_hidden: tl.tensor,
    weight: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    step_count: int,
    gates: tl.tensor,
    cells: tl.tensor,
    d_gates: tl.tensor,
    previous_states: tl.tensor,
    size: tl.constexpr,
) -> None:
    direction, stride = _get_direction()
    weight += direction * 4 * size * size
    gates += direction * step_count * 4 * size
    d_gates += direction * step_count * 4 * size
    cells += direction * step_count * size
    d_hidden += direction * step_count * size
    previous_states += direction * step_count * size
    j = tl.arange(0, size)
    input_weight, forget_weight, cell_weight, output_weight = _load_gates(weight + j[:, None] * size + j, size * size)
    step, length = _locate_sequence(starts, order, -stride)
    d_state, d_cell_state = tl.zeros([size], tl.float32), tl.zeros([size], tl.float32)
    for time in range(length):
        input_gate, forget_gate, cell_gate, output_gate = _load_gates(gates + step * 4 * size + j, size)
        cell_tanh = _tanh(tl.load(cells + step * size + j))
        previous_step = step - stride
        has_previous = tl.full([size], 1, tl.int32) + time < length
        previous_cell = tl.load(cells + previous_step * size + j, has_previous, 0)
        previous_output_gate = tl.load(gates + (4 * previous_step + 3) * size + j, has_previous, 0)
        d_state += tl.load(d_hidden + step * size + j)
        d_cell_state += d_state * output_gate * (1 - cell_tanh * cell_tanh)
        d_input_gate = d_cell_state * cell_gate * input_gate * (1 - input_gate)
        d_forget_gate = d_cell_state * previous_cell * forget_gate * (1 - forget_gate)
        d_cell_gate = d_cell_state * input_gate * (1 - cell_gate * cell_gate)
        d_output_gate = d_state * cell_tanh * output_gate * (1 - output_gate)
        d_cell_state *= forget_gate
        _store_gates(d_gates + step * 4 * size + j, size, d_input_gate, d_forget_gate, d_cell_gate, d_output_gate)
        tl.store(previous_states + step * size + j, previous_output_gate * _tanh(previous_cell))
        d_state = tl.sum(
            d_input_gate[:, None] * input_weight
            + d_forget_gate[:, None] * forget_weight
            + d_cell_gate[:, None] * cell_weight
            + d_output_gate[:, None] * output_weight,
            0,
        )
        step = previous_step


class _Recurrence(torch.autograd.Function):
    """As `lstm_cpu.Recurrence`, with a leading direction axis on the projections, the weights and the result."""

    @staticmethod
    def forward(
        context: Any,
        projections: torch.Tensor,
        weights: torch.Tensor,
        rows: torch.Tensor,
        starts: torch.Tensor,
        order: torch.Tensor,
    ) -> torch.Tensor:
        size = weights.shape[2]
        gates, cells, hidden_states = (
            projections.new_empty(2, len(rows), columns) for columns in (4 * size, size, size)
        )
        inputs = (
            projections.contiguous(),
            weights.mT.contiguous(),
            rows,
            starts,
            order,
            projections.shape[1],
            len(rows),
        )
        _run_forward[(2 * len(order),)](*inputs, gates, cells, hidden_states, size, **OPTIONS)
        context.save_for_backward(weights, gates, cells, rows, starts, order)
        context.shape = projections.shape
        return hidden_states

    @staticmethod
    def backward(context: Any, d_hidden: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weights, gates, cells, rows, starts, order = context.saved_tensors
        d_gates, previous_states = torch.empty_like(gates), torch.empty_like(cells)
        inputs = (d_hidden.contiguous(), weights.contiguous(), starts, order, len(rows), gates, cells)
        _run_backward[(2 * len(order),)](*inputs, d_gates, previous_states, weights.shape[2], **OPTIONS)
        d_projections = gates.new_zeros(context.shape)
        for direction in range(2):
            # Unlike `index_add_`, this sums in the same order every time.
            d_projections[direction].index_put_((rows,), d_gates[direction], accumulate=True)
        d_weights = [d_gates[direction].T @ previous_states[direction] for direction in range(2)]
        return d_projections, torch.stack(d_weights), None, None, None


def run_directions(
    projections: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], *layout: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Return each direction's [step, size] hidden states, from one launch. `layout` is `rows`, `starts` and `order`."""
    return _Recurrence.apply(torch.stack(list(projections)), torch.stack(list(weights)), *layout).unbind()
