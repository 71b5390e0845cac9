"""Checks the engine and the readers against reference implementations, and times both, at the presets' shapes.

It needs only torch and transformers, and no download: the weights are random. With the crc32c package it also times
extraction to the temporary directory, which TMPDIR selects.

    PYTHONPATH=platform:readers python benchmarks/gpu_check.py [--tiny]
"""

import os
import statistics
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from random_model import SHAPES, build_model, create_config
from training import compare_run_groups, compare_training_steps, measure_synchronized_seconds
from tsplat.io.threads import map_prefetched
from tsplat.model.engine import Engine
from tsplat.tree import TokenTree
from tsplat_readers.scorer import get_default_device
from tsplat_readers.training.synthetic import SyntheticSource

_REFERENCE_BATCH_SIZE = 128
_SHARD_ITEMS = 64
_WRITER_THREADS = 5


@torch.inference_mode()
def run_reference_batches(
    engine: Engine, trees: list[TokenTree], last_token_states: torch.Tensor
) -> Iterator[torch.Tensor]:
    """Run length-sorted batches, compute the answers' likelihoods, and yield the states without padding, on the host.

    `last_token_states` [candidate, layer, width] receives the last tokens' states.
    """
    sequences = [torch.as_tensor(tree.token_ids[path]).long() for tree in trees for path in tree.paths]
    lengths = torch.tensor(list(map(len, sequences)))
    answer_starts = torch.as_tensor(np.concatenate([tree.answer_starts for tree in trees]))
    layer_outputs: list[torch.Tensor] = []
    hooks = [
        block.register_forward_hook(lambda _, __, output: layer_outputs.append(output)) for block in engine._blocks
    ]
    for batch in lengths.argsort().split(_REFERENCE_BATCH_SIZE):
        ids = torch.nn.utils.rnn.pad_sequence([sequences[index] for index in batch], batch_first=True).to(engine.device)
        positions = torch.arange(ids.shape[1])
        rows, columns = ((positions >= answer_starts[batch, None]) & (positions < lengths[batch, None])).nonzero().T
        final_states = engine.model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        logits = engine.model.get_output_embeddings()(final_states[rows, columns - 1])
        torch.nn.functional.cross_entropy(logits.float(), ids[rows, columns], reduction="none")
        states = torch.stack(layer_outputs, 2).half()
        last_token_states[batch] = states[range(len(batch)), lengths[batch] - 1]
        layer_outputs.clear()
        states = states[positions < lengths[batch, None]]
        yield torch.empty(states.shape, dtype=states.dtype, pin_memory=states.is_cuda).copy_(states)
    for hook in hooks:
        hook.remove()


def compare_durations(implementations: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Return each implementation's median seconds over `rounds` in which they take turns."""
    durations = [list(map(measure_synchronized_seconds, implementations)) for _ in range(rounds)]
    return list(map(statistics.median, zip(*durations, strict=True)))


def compare_extraction_to_disk(
    engine: Engine, shards: list[list[TokenTree]], run_reference: Callable[[], Iterator[torch.Tensor]], rounds: int
) -> str:
    """Return a line with the speeds of tsplat's shards and of the reference's plain files, both synced to the disk."""
    from host_path import make_settings
    from tsplat.cache.quantization_gpu import TorchEncoder
    from tsplat.cache.shard_writer import write_shard
    from tsplat.io.storage import Storage

    def write_shards(bits: int) -> None:
        settings = make_settings(engine.n_layers, engine.width, bits)

        def extract_shard(trees: list[TokenTree]) -> None:
            states = engine.run(trees, create_encoder=TorchEncoder if bits == 8 else None)
            write_shard(Storage(directory), settings, list(map(str, range(len(trees)))), states, "benchmark")

        with tempfile.TemporaryDirectory() as directory:
            deque(map_prefetched(extract_shard, shards, _WRITER_THREADS))

    def write_file(states: torch.Tensor) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(states.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    implementations = (
        lambda: write_shards(16),
        lambda: write_shards(8),
        lambda: deque(map_prefetched(write_file, run_reference(), _WRITER_THREADS)),
    )
    seconds, seconds_with_8_bits, reference_seconds = compare_durations(implementations, rounds)
    token_count = sum(len(tree) for trees in shards for tree in trees)
    return (
        f"  to disk: {token_count / seconds:,.0f} tokens/s, ratio {reference_seconds / seconds:.2f}; "
        f"with 8 bits {token_count / seconds_with_8_bits:,.0f} tokens/s"
    )


def check_engine(config: Any, n_items: int, rounds: int) -> str:
    """Assert that the engine matches `run_reference_batches`, and return their speeds as text."""
    engine = Engine(build_model(config))
    trees = sorted(SyntheticSource.generate_random(n_items, 1, 1).trees, key=len)
    shards = [trees[start : start + _SHARD_ITEMS] for start in range(0, n_items, _SHARD_ITEMS)]
    last_token_states = [states.by_layer[:, np.concatenate(states.rows("last"))] for states in map(engine.run, shards)]
    candidate_count = sum(len(tree.paths) for tree in trees)
    expected = torch.empty(candidate_count, engine.n_layers, engine.width, dtype=torch.float16, device=engine.device)
    run_reference = partial(run_reference_batches, engine, trees, expected)
    deque(run_reference(), maxlen=0)
    expected = expected.float()
    actual = torch.from_numpy(np.concatenate(last_token_states, 1)).transpose(0, 1).to(expected)
    relative_error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean(0).max())
    del actual, expected
    tolerance = 1e-3 if engine.model.dtype == torch.float32 else 0.1
    assert engine.longest_tree_path, f"{config.model_type}: the engine does not use token trees."
    assert relative_error < tolerance, f"Expected a relative error below {tolerance}, got {relative_error}."
    implementations = (lambda: all(map(engine.run, shards)), lambda: deque(run_reference(), maxlen=0))
    tree_seconds, reference_seconds = compare_durations(implementations, rounds)
    disk_line = "  to disk: not timed, since the crc32c package is missing"
    if find_spec("crc32c"):
        disk_line = compare_extraction_to_disk(engine, shards, run_reference, rounds)
    n_tokens = sum(map(len, trees))
    return (
        f"{config.model_type}: {n_tokens / tree_seconds:,.0f} tokens/s, ratio {reference_seconds / tree_seconds:.2f}, "
        f"token saving {sum(tree.path_tokens for tree in trees) / n_tokens:.2f}, error {relative_error:.2g}\n"
        f"{disk_line}"
    )


if __name__ == "__main__":
    tiny = "--tiny" in sys.argv
    if not tiny and not torch.cuda.is_available():
        sys.exit("No GPU is available. --tiny runs the same checks on small shapes.")
    rounds = 1 if tiny else 3
    for model_type in SHAPES:
        config = create_config(model_type, tiny)
        try:
            print(check_engine(config, 8 if tiny else 256, rounds), flush=True)
            torch.cuda.empty_cache()
            n_items = 2 if tiny else 64
            shape = (config.num_hidden_layers, config.hidden_size, n_items, get_default_device())
            print(compare_training_steps(*shape, rounds), flush=True)
            print(compare_run_groups(*shape), flush=True)
        except torch.OutOfMemoryError:
            print(f"{model_type}: does not fit in GPU memory")
        torch.cuda.empty_cache()
