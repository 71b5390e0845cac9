"""Float32 matrix products on a GPU's tensor cores, which round the operands to TF32's 10 mantissa bits."""

from typing import Any

import torch


def multiply_in_tf32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right`, without a gradient. Torch's precision setting is the same afterwards."""
    backend = torch.backends.cuda.matmul
    precision, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        return left @ right
    finally:
        backend.fp32_precision = precision


class Tf32Linear(torch.autograd.Function):
    """`functional.linear` for [row, in] inputs, with TF32 products in the forward and the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return multiply_in_tf32(inputs, weight.T).add_(bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        input_gradient = multiply_in_tf32(gradient, weight) if context.needs_input_grad[0] else None
        return input_gradient, multiply_in_tf32(gradient.T, inputs), gradient.sum(0)
