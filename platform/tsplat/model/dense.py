"""Matrix products for linear layers, which dominate tsplat's running time.

On a CPU, PyTorch dispatches float32 products to MKL, which does not use AVX-512 on AMD processors. PyTorch also ships
oneDNN, which does, so this module calls oneDNN on processors with AVX-512.
"""

from typing import Any

import torch
from torch.nn import functional

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def apply_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `functional.linear`: [..., in] `inputs` and [out, in] `weight` give [..., out]."""
    if _can_use_onednn(inputs):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def sum_outer_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute `left.T @ right` without a gradient: [row, m] and [row, n] give [m, n]."""
    if not _can_use_onednn(left):
        return left.T @ right
    # Transposing the first operand copies it, so pass the narrower matrix first.
    if left.shape[1] > right.shape[1]:
        return sum_outer_products(right, left).T
    return torch.ops.mkldnn._linear_pointwise(left.T, right.T, None, "none", [], "")


def _can_use_onednn(inputs: torch.Tensor) -> bool:
    return _HAS_AVX512 and inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        # A 1x1 convolution is equivalent to a linear layer, and is faster in oneDNN.
        pixels = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
        outputs = torch.mkldnn_convolution(pixels, weight[:, :, None, None], bias, [0, 0], [1, 1], [1, 1], 1)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = context.needs_input_grad
        flat_gradient = gradient.reshape(-1, len(weight))
        return (
            apply_linear(gradient, weight.T.contiguous()) if needs_input_gradient else None,
            sum_outer_products(flat_gradient, inputs.reshape(len(flat_gradient), -1))
            if needs_weight_gradient
            else None,
            flat_gradient.sum(0) if needs_bias_gradient else None,
        )
