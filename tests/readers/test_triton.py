"""The GPU's kernels, as far as a machine without one can check them."""

import os
import subprocess
import sys

import pytest
import torch

from tsplat_readers.kernels.tensor_cores import Tf32Linear

triton = pytest.importorskip("triton")


def test_the_kernels_equal_nn_lstm_in_tritons_interpreter():
    # Triton chooses the interpreter on import.
    code = (
        "import torch; from tsplat_readers.kernels import lstm, lstm_gpu; "
        "lstm.check_recurrence(lstm_gpu.run_directions, torch.device('cpu'), 32)"
    )
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=False)
    assert process.returncode == 0


@pytest.mark.parametrize("name", ["_run_forward", "_run_backward"])
def test_the_kernels_compile_for_an_h100(name):
    from triton.backends.compiler import GPUTarget

    from tsplat_readers.kernels import lstm_gpu

    kernel, constants = getattr(lstm_gpu, name), {"size": 128}
    types = dict.fromkeys(constants, "constexpr") | dict.fromkeys(("rows", "starts", "order"), "*i64")
    types |= dict.fromkeys(("row_count", "step_count"), "i32")
    source = triton.compiler.ASTSource(
        kernel, {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}, constants
    )
    assert triton.compile(source, GPUTarget("cuda", 90, 32), lstm_gpu.OPTIONS).asm["cubin"]


def test_the_tensor_core_layer_has_the_gradients_of_linear_and_restores_the_precision():
    precision = torch.backends.cuda.matmul.fp32_precision
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5), (4, 5), (4,))]
    torch.testing.assert_close(Tf32Linear.apply(*inputs), torch.nn.functional.linear(*inputs))
    assert torch.autograd.gradcheck(Tf32Linear.apply, inputs)
    assert torch.backends.cuda.matmul.fp32_precision == precision
