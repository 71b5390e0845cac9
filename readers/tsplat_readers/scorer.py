"""The base class of every method, and the loop that scores a split with several scorers in one read."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Literal

import numpy as np
import torch
from torch import nn

from tsplat.cache.batch import Batch, BatchSource, read_batch
from tsplat.errors import TsplatError
from tsplat.io.threads import map_prefetched
from tsplat.io.timings import measure_phase
from tsplat.tree import Selection

Outputs = dict[str, np.ndarray]
"""Named [candidate, ...] arrays, in the order of the items."""

MAX_BATCH_ITEMS = 64
# Tokens times layers in a batch: about a CPU's cache size, or 4 GB of GPU memory with the motion reader.
_CPU_BATCH_STATES = 8_192
_GPU_BATCH_STATES = 131_072
_ESTIMATED_ANSWER_TOKENS = 32
_CPU_READ_THREADS = 2
_GPU_READ_THREADS = 4


@dataclass(frozen=True)
class TrainingSummary:
    """The outcome of training, by the names of the `runs` view's columns."""

    history: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each epoch or layer."""
    val_accuracy: float | None = None
    n_parameters: int | None = None
    best_epoch: int | None = None
    """The 1-based index of the epoch with the highest validation metric."""
    layer: int | None = None
    perplexity: float | None = None


@dataclass(frozen=True)
class PlannedRead:
    """Passes that a scorer's own code makes over a split of its donor."""

    split: Literal["train", "val"]
    selection: Selection
    pass_count: float = 1


class Scorer(nn.Module):
    """`forward` takes a `Batch` and returns [candidate] logits. An item's highest logit selects its answer."""

    needs: Selection
    """The tokens and layers that a batch must hold. It may hold more."""

    def __call__(self, batch: Batch) -> torch.Tensor:
        """Return the result of `forward`. Raises `TsplatError` unless its shape is [candidate]."""
        logits = super().__call__(batch)
        expected = [sum(len(item.candidates) for item in batch.items)]
        actual = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        # Any other shape would broadcast through the loss and the accuracy without an error.
        if actual != expected:
            raise TsplatError(
                f"{type(self).__name__}.forward must give a tensor of one logit for each candidate, "
                f"here of shape {expected}, and gave {actual}."
            )
        return logits

    def explain(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return [candidate] tensors: "score", "p_correct" if it is calibrated, and any details for the catalog."""
        return {"score": self(batch)}

    def fit(self, train: BatchSource, val: BatchSource, device: torch.device) -> Iterator[float]:
        """Fit a scorer that is not a `Learner`, and yield each completed stage's fraction of the total work."""
        yield from ()

    def summarize_fit(self) -> TrainingSummary:
        """Return the outcome of `fit`, for the run's record."""
        return TrainingSummary()

    def calibrate(self, val: BatchSource, device: torch.device) -> None:
        """Fit the probabilities on `val`. The trainer calls it once, after any training."""

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        """Return the reads that `fit`, `calibrate` and a learner's hooks make over `epochs` of `step_count` steps."""
        return []

    def estimate_trained_needs(self) -> Selection:
        """Return a selection of the size that `needs` will have after training."""
        return self.needs


class LinearScorer(Scorer):
    """A scorer that exposes its direction in the model's own coordinates, as `layers` and `directions`."""

    @property
    @abstractmethod
    def layers(self) -> tuple[int, ...]:
        """The block outputs that it reads, from 0."""

    @property
    @abstractmethod
    def directions(self) -> torch.Tensor:
        """[layer, width] in float32 on the CPU."""


def get_default_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def split_into_batches(
    source: BatchSource,
    indices: Iterable[int],
    selection: Selection,
    device: torch.device,
    max_items: int = MAX_BATCH_ITEMS,
) -> list[list[int]]:
    """Split the item `indices`, in order, into batches of bounded memory and at most `max_items` items."""
    max_state_count = _CPU_BATCH_STATES if device.type == "cpu" else _GPU_BATCH_STATES
    token_counts = source.path_tokens
    if selection.tokens != "all":
        # Only a read of all tokens grows with the question's length.
        token_counts = np.minimum(token_counts, _ESTIMATED_ANSWER_TOKENS)
    batches: list[list[int]] = []
    remaining_capacity = 0
    for index in indices:
        state_count = int(token_counts[index]) * len(selection.layers)
        if not batches or state_count > remaining_capacity or len(batches[-1]) == max_items:
            batches.append([])
            remaining_capacity = max_state_count
        batches[-1].append(int(index))
        remaining_capacity -= state_count
    return batches


@contextmanager
def _disable_intra_op_threads() -> Iterator[int]:
    """Yield torch's previous thread count. Use one thread in the block, since small matmuls scale poorly."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield thread_count
    finally:
        torch.set_num_threads(thread_count)


def prefetch_batches(
    source: BatchSource, batches: Iterable[list[int]], selection: Selection, device: torch.device
) -> Generator[Batch]:
    """Yield a `Batch` for each list of item indices in `batches`, while threads prefetch subsequent batches."""
    thread_count = _CPU_READ_THREADS if device.type == "cpu" else _GPU_READ_THREADS
    return map_prefetched(lambda indices: read_batch(source, indices, selection, device), batches, thread_count)


def map_parallel[Input, Result](
    function: Callable[[Input], Result], inputs: Iterable[Input], device: torch.device
) -> Iterator[Result]:
    """Apply `function` on one thread for each core, or on one thread for a GPU, and yield the results in order."""
    with _disable_intra_op_threads() as thread_count:
        yield from map_prefetched(
            measure_phase("compute")(function), inputs, thread_count if device.type == "cpu" else 1
        )


def map_batches[Result](
    function: Callable[[Batch], Result],
    source: BatchSource,
    batches: Iterable[list[int]],
    selection: Selection,
    device: torch.device,
) -> Iterator[Result]:
    """Read and process batches concurrently, and yield the results in order."""
    return map_parallel(function, prefetch_batches(source, batches, selection, device), device)


def collect_outputs(
    functions: Sequence[Callable[[Batch], Mapping[str, torch.Tensor]]],
    source: BatchSource,
    selection: Selection,
    device: torch.device,
    report_fraction: Callable[[float], None] = lambda fraction: None,
) -> list[Outputs]:
    """Return each function's [candidate, ...] outputs over all of `source`, from one read of `selection`.

    A function that returns an empty mapping for any batch has no outputs.
    """

    @torch.no_grad()
    def apply_functions(batch: Batch) -> list[Outputs]:
        return [{name: value.cpu().numpy() for name, value in function(batch).items()} for function in functions]

    batches = split_into_batches(source, range(len(source.items)), selection, device)
    batch_outputs = []
    for outputs in map_batches(apply_functions, source, batches, selection, device):
        batch_outputs.append(outputs)
        report_fraction(len(batch_outputs) / len(batches))
    return [
        {
            name: np.concatenate([output[name] for output in function_outputs], dtype=float)
            for name in min(function_outputs, key=len)
        }
        for function_outputs in zip(*batch_outputs, strict=True)
    ]


def merge_selections(scorers: Iterable[Scorer]) -> Selection:
    """Return the smallest selection that covers every scorer's `needs`."""
    return reduce(or_, (scorer.needs for scorer in scorers))


def score_all(scorers: Sequence[Scorer], source: BatchSource, device: torch.device | None = None) -> np.ndarray:
    """Return [scorer, candidate] scores, in the order of the items, from one read of `source`.

    The scorers must be on `device`, which defaults to the GPU if there is one.
    """
    functions = [scorer.explain for scorer in scorers]
    all_outputs = collect_outputs(functions, source, merge_selections(scorers), device or get_default_device())
    return np.stack([outputs["score"] for outputs in all_outputs])
