"""The effect of TF32 projections on the motion reader's gradients and accuracy, by rounding their operands on a CPU.

It needs a workspace with the donor's training and validation splits.

    python benchmarks/tensor_cores.py WORKSPACE [--donor openbookqa] [--items 256] [--epochs 3]
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

import tsplat
from common import create_parser
from tsplat.cache.cache import Cache
from tsplat.model.dense import apply_linear
from tsplat_readers.kernels import lstm, tensor_cores
from tsplat_readers.learner import Learner, Step, TrainingConfig
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import score_all
from tsplat_readers.trainer import fit

CPU = torch.device("cpu")


def round_to_tf32(values: torch.Tensor) -> torch.Tensor:
    """Round float32 `values` to 10 mantissa bits."""
    return ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@contextmanager
def simulate_tensor_cores() -> Iterator[None]:
    def project(*arguments: torch.Tensor) -> torch.Tensor:
        return (tensor_cores.Tf32Linear.apply if torch.is_grad_enabled() else apply_linear)(*arguments)

    def multiply_rounded(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return round_to_tf32(left) @ round_to_tf32(right)

    with patch.object(lstm, "apply_linear", project), patch.object(tensor_cores, "multiply_in_tf32", multiply_rounded):
        yield


def compute_gradient(detector: Learner, train: Cache) -> torch.Tensor:
    """Return the flattened gradient of the motion reader's parameters, on 16 items."""
    step = Step(train, range(16), 1, TrainingConfig(), np.random.default_rng(0), CPU)
    loss, _ = detector.loss(step.read(detector.needs), step)
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, detector.motion.parameters())])


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("workspace")
    argument_parser.add_argument("--donor", default="openbookqa")
    argument_parser.add_argument("--items", type=int, default=256)
    argument_parser.add_argument("--epochs", type=int, default=3)
    arguments = argument_parser.parse_args()
    workspace = tsplat.open(arguments.workspace)
    train, val = (workspace.activations(arguments.model, arguments.donor, split) for split in ("train", "val"))
    train = train[: arguments.items]
    detector = METHODS["three-stream"][STANDARD_VARIANT].build(train.settings.n_layers, train.settings.width)
    rounded_detector = copy.deepcopy(detector)
    config = TrainingConfig(epochs=arguments.epochs)
    fit(detector, train, val[:32], config)
    expected = compute_gradient(detector, train)
    with simulate_tensor_cores():
        actual = compute_gradient(detector, train)
        fit(rounded_detector, train, val[:32], config)
    print(f"Relative error of the trained detector's gradient: {(actual - expected).norm() / expected.norm():.1e}")
    outcomes = [compute_item_accuracy(scores, val.items) for scores in score_all([detector, rounded_detector], val)]
    print(f"Validation accuracy on {len(val)} items: float32 {outcomes[0].mean():.1%}, TF32 {outcomes[1].mean():.1%}")
    print(f"Items whose outcome differs: {np.count_nonzero(outcomes[0] != outcomes[1])}")


if __name__ == "__main__":
    main()
