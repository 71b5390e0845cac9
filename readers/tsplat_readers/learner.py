"""The interface between the trainer and a scorer that learns by gradient descent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from tsplat.cache.batch import Batch, BatchSource, read_batch
from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.tree import Selection
from tsplat_readers.scorer import Scorer, split_into_batches


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The optimizer's settings. The defaults are the paper's."""

    epochs: int = 7
    learning_rate: float = 1e-3
    step_items: int = 64
    """The paper's 4 batches of 16. A step is split into batches that fit memory, which changes only rounding."""
    commitment: float = 0.25
    max_gradient_norm: float = 1.0
    codebook_decay: float = 0.99


@dataclass(frozen=True, eq=False)
class Step:
    """The items of one update of the weights."""

    source: BatchSource
    indices: Sequence[int]
    number: int
    """The step's index, counted from 0 across all epochs."""
    recipe: TrainingConfig
    rng: np.random.Generator
    device: torch.device

    @cached_property
    def n_candidates(self) -> int:
        return sum(len(self.source.items[index].candidates) for index in self.indices)

    def batches(self, selection: Selection) -> list[list[int]]:
        """Return the item indices of each of the step's batches."""
        return split_into_batches(self.source, self.indices, selection, self.device, self.recipe.step_items)

    def read(self, selection: Selection) -> Batch:
        """Read all of the step's items as one batch."""
        return read_batch(self.source, self.indices, selection, self.device)


def pairwise_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the sum over items of the mean of softplus(incorrect - correct) over an item's pairs of both labels.

    `logits` is [candidate]. An item whose candidates all have one label adds nothing.
    """
    # The indices are computed on the host, since a boolean mask would synchronize it with a GPU.
    pairs: list[tuple[int, int]] = []
    pair_counts: list[int] = []
    offset = 0
    for item in batch.items:
        correct_indices = [index for index, label in enumerate(item.labels, offset) if label]
        incorrect_indices = [index for index, label in enumerate(item.labels, offset) if not label]
        pairs += product(correct_indices, incorrect_indices)
        pair_counts.append(len(correct_indices) * len(incorrect_indices))
        offset += len(item.labels)
    correct_logits, incorrect_logits = logits[batch.tensor(np.array(pairs, np.int64).reshape(-1, 2))].unbind(1)
    divisors = batch.tensor(np.repeat(pair_counts, pair_counts))
    return (functional.softplus(incorrect_logits - correct_logits) / divisors).sum()


def has_pairs(items: Sequence[Item]) -> bool:
    """Return whether any of `items` has both a correct and an incorrect candidate."""
    return any(len(set(item.labels)) == 2 for item in items)


def require_pairs(items: Sequence[Item]) -> None:
    """Raise `TsplatError` unless `pairwise_loss` has a term for one of the training `items`."""
    if not has_pairs(items):
        raise TsplatError(
            "A pairwise loss compares a question's correct and incorrect answers, and these items are statements or "
            "have answers of one label each."
        )


class Learner(Scorer):
    """A trainable scorer. Subclasses define `needs` and `forward`. The default loss is the paper's pairwise loss."""

    is_pure: ClassVar[bool] = False
    """Whether the learner neither modifies a batch nor draws from torch's global generators, as dropout does.

    If true, it shares batches and threads with the other runs of its group. Subclasses do not inherit the value.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.is_pure = vars(cls).get("is_pure", False)

    def begin_step(self, step: Step) -> None:
        """Prepare for the step's batches. It runs without gradients."""

    def loss(self, batch: Batch, step: Step) -> tuple[torch.Tensor, Any]:
        """Return this batch's term of the step's loss, and None or an auxiliary output for `end_step`.

        Several threads may call it at once, on different batches.
        """
        require_pairs(step.source.items)
        return pairwise_loss(self(batch), batch) / len(step.indices), None

    def end_step(self, step: Step, auxiliary_outputs: list[Any]) -> dict[str, float]:
        """Process the `auxiliary_outputs` of `loss` after the weight update, and return metrics for the history."""
        return {}
