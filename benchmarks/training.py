"""A training step of the three-stream detector against a plain `nn.LSTM`, on synthetic states. Needs only torch."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from plain import compute_plain_gradients
from tsplat.cache.batch import Batch
from tsplat_readers.learner import Step, TrainingConfig
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import map_parallel, prefetch_batches
from tsplat_readers.training.group import GroupMember, RunGroup
from tsplat_readers.training.optimization import Optimization
from tsplat_readers.training.synthetic import SyntheticSource


def measure_synchronized_seconds(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes, including its GPU kernels."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare_training_steps(
    n_layers: int, width: int, n_items: int, device: torch.device, rounds: int, **shape: int
) -> str:
    """Check that both implementations give the same gradients, and return their median times as text."""
    source = SyntheticSource.generate_random(n_items, n_layers, width, **shape)
    detector = METHODS["three-stream"][STANDARD_VARIANT].build(n_layers, width)
    detector.region.codebook.entries.normal_(std=0.2)
    optimization = Optimization(detector, TrainingConfig(), device)
    step = Step(source, list(range(n_items)), 1, TrainingConfig(), np.random.default_rng(0), device)

    def compute_gradients(step: Step, batches: Sequence[Batch]) -> None:
        optimization.begin_step(step)
        for gradients in map_parallel(partial(optimization.compute_gradients, step), batches, device):
            optimization.accumulate_gradients(gradients)

    def prepare_step(
        function: Callable[..., object], batch_indices: list[list[int]], tf32: bool = False
    ) -> Callable[[], None]:
        """Load the batches first, since prefetching hides the transfer in real training."""
        batches = list(prefetch_batches(source, batch_indices, detector.needs, device))

        def run_step() -> None:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
                # A reused batch would keep its displacements from the previous round.
                function(step, list(map(copy.copy, batches)))

        return run_step

    plain_function = partial(compute_plain_gradients, detector)
    on_cpu = device.type == "cpu"
    implementations = {
        "tsplat": prepare_step(compute_gradients, step.batches(detector.needs)),
        "plain": prepare_step(plain_function, [[index] for index in step.indices] if on_cpu else [step.indices]),
    }
    if not on_cpu:
        implementations["plain in TF32"] = prepare_step(plain_function, [step.indices], tf32=True)
        quarter_batches = [part.tolist() for part in np.array_split(step.indices, min(4, n_items))]
        implementations["plain in TF32, in the paper's 4 batches"] = prepare_step(
            plain_function, quarter_batches, tf32=True
        )
    gradients = []
    for function in implementations.values():
        function()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in detector.parameters()]))
    error = float((gradients[0] - gradients[1]).norm() / gradients[1].norm())
    # On a GPU, tsplat projects in TF32.
    assert error < (1e-4 if on_cpu else 1e-2), f"The gradients differ by {error:.1g}."
    durations = [
        [measure_synchronized_seconds(function) for function in implementations.values()] for _ in range(rounds)
    ]
    median_seconds = dict(zip(implementations, map(statistics.median, zip(*durations, strict=True)), strict=True))
    microsecond_scale = 1e6 / (source.path_tokens.sum() * (n_layers - 1))
    return (
        f"{n_layers} layers, width {width}, {n_items} items {shape or ''}; gradients differ by {error:.1g}"
        + "".join(
            f"\n  {name}: {seconds * microsecond_scale:.3g} us a displacement, "
            f"ratio {seconds / median_seconds['tsplat']:.2f}"
            for name, seconds in median_seconds.items()
        )
    )


def compare_run_groups(n_layers: int, width: int, n_items: int, device: torch.device, run_count: int = 4) -> str:
    """Return as text the times of a group of runs and of as many plain loops, from host memory to updated weights.

    The plain loops use cuDNN's default settings, and the paper's four batches a step.
    """
    source = SyntheticSource.generate_random(n_items, n_layers, width)
    val = SyntheticSource.generate_random(1, n_layers, width)
    config = TrainingConfig(epochs=2)
    scorer_config = METHODS["three-stream"][STANDARD_VARIANT]

    def train_group() -> None:
        members = [GroupMember(scorer_config.build(n_layers, width)) for _ in range(run_count)]
        RunGroup(source, val, config, 0, device).train_members(members)
        assert not any(member.error for member in members), members[0].error

    def train_plain_runs() -> None:
        step = Step(source, list(range(n_items)), 1, config, np.random.default_rng(0), device)
        batch_indices = [part.tolist() for part in np.array_split(step.indices, min(4, n_items))]
        for _ in range(run_count):
            detector = scorer_config.build(n_layers, width).to(device)
            optimizer = torch.optim.Adam(detector.parameters(), fused=True)
            for _ in range(config.epochs):
                compute_plain_gradients(detector, step, prefetch_batches(source, batch_indices, detector.needs, device))
                optimizer.step()

    group_seconds, plain_seconds = map(measure_synchronized_seconds, (train_group, train_plain_runs))
    return f"  a group of {run_count} runs: {group_seconds:.2f} s, ratio {plain_seconds / group_seconds:.2f}"


if __name__ == "__main__":
    from common import create_parser

    argument_parser: argparse.ArgumentParser = create_parser(__doc__)
    rounds, cpu = argument_parser.parse_args().rounds, torch.device("cpu")
    # Otherwise the reference's decaying gradients become denormal, which is slow.
    torch.set_flush_denormal(True)
    for n_layers, width, n_items in ((30, 576, 12), (48, 2048, 6), (32, 4096, 6)):
        print(compare_training_steps(n_layers, width, n_items, cpu, rounds), flush=True)
    for shape in ({"n_choices": 2}, {"n_choices": 10}, {"question": 300}):
        print(compare_training_steps(12, 768, 4, cpu, rounds, **shape), flush=True)
