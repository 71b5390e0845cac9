"""A batch of items with their states as torch tensors, and the protocol of a source of batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import torch

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.io.buffers import use_allocator
from tsplat.io.timings import measure_phase
from tsplat.model.uploads import copy_to_device
from tsplat.tree import Selection, Tokens, TreeStates, resolve_layer_indices


@dataclass(frozen=True, eq=False)
class Batch:
    """Items with their states. A [candidate] axis lists the candidates of all items, in item order."""

    items: Sequence[Item]
    trees: TreeStates
    device: torch.device | str = "cpu"

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def states(self) -> torch.Tensor:
        """[node, layer, width] in the stored type, with each shared token once.

        That type is usually float16, in which squares can overflow. `gather_states`, `tokens` and `last` give float32.
        """
        states = torch.from_numpy(self.trees.by_layer)
        if torch.device(self.device).type == "cuda":
            with measure_phase("transfer"):
                # `pin_memory` copies only states that were not read into pinned memory.
                states = states.pin_memory().to(self.device)
        return states.transpose(0, 1)

    @cached_property
    def item_of(self) -> torch.Tensor:
        """[candidate] the index of its item."""
        return self.tensor([index for index, item in enumerate(self.items) for _ in item.candidates])

    @cached_property
    def is_correct(self) -> torch.Tensor:
        """[candidate] whether the candidate is correct."""
        return self.tensor([label for item in self.items for label in item.labels])

    @cached_property
    def labels(self) -> torch.Tensor:
        """[item] the first correct candidate's index within the item, or -1 if there is none."""
        return self.tensor([item.label for item in self.items])

    def paths(self, tokens: Tokens = "all") -> list[torch.Tensor]:
        """Return, for each candidate, the [token] indices of `tokens` on the node axis of `states`."""
        return [self.tensor(rows).long() for rows in self.trees.rows(tokens)]

    def gather_states(self, tokens: Tokens = "all", layers: Sequence[int] | None = None) -> list[torch.Tensor]:
        """Return each candidate's [token, layer, width] states in float32, by default at every layer read.

        Raises:
            TsplatError: If the batch does not hold `tokens` or `layers`.
        """
        layers = self.trees.selection.layers if layers is None else layers
        return [self.tokens(rows, layers) for rows in self.trees.rows(tokens)]

    def tokens(self, rows: np.ndarray, layers: Sequence[int]) -> torch.Tensor:
        """Return `states` at the node indices `rows` as [row, layer, width] in float32.

        `layers` are the model's layer indices, not positions in `states`. Negative ones count from the model's end.

        Raises:
            TsplatError: The batch does not hold `layers`.
        """
        if self.trees.n_layers is not None:
            layers = resolve_layer_indices(layers, self.trees.n_layers)
        batch_layers = self.trees.selection.layers
        if not set(layers) <= set(batch_layers):
            raise TsplatError(f"This batch holds {self.trees.selection}, but the request is for layers {list(layers)}.")
        indices = self.tensor(rows)
        layer_states = [self.states[:, batch_layers.index(layer)].index_select(0, indices) for layer in layers]
        return torch.stack(layer_states, 1).float()

    def last(self, layers: Sequence[int] | None = None) -> torch.Tensor:
        """Return the last tokens' states as [candidate, layer, width] in float32, by default at every layer read."""
        rows = np.concatenate(self.trees.rows("last"))
        return self.tokens(rows, self.trees.selection.layers if layers is None else layers)

    def tensor(self, values: Sequence[float] | np.ndarray) -> torch.Tensor:
        """Convert `values` to a tensor on the batch's device, without waiting for the device's queued work."""
        return copy_to_device(values, self.device)


class BatchSource(Protocol):
    """The interface through which trainers read items and states. `Cache` implements it."""

    @property
    def items(self) -> Sequence[Item]: ...

    @property
    def path_tokens(self) -> np.ndarray:
        """[item] the total token count of the item's candidates, available without reading states."""
        ...

    def read(self, indices: Sequence[int], selection: Selection) -> TreeStates: ...


def read_batch(source: BatchSource, indices: Sequence[int], selection: Selection, device: torch.device | str) -> Batch:
    """Read `selection` for the items at `indices`. If `device` is a GPU, also upload the states."""
    items = [source.items[index] for index in indices]
    if torch.device(device).type != "cuda":
        return Batch(items, source.read(indices, selection), device)
    with use_allocator(_allocate_pinned_bytes):
        batch = Batch(items, source.read(indices, selection), device)
    # A separate CUDA stream lets the upload overlap with computation on the previous batch.
    with torch.cuda.stream(_get_upload_stream(device)):
        batch.states.record_stream(torch.cuda.default_stream(device))
    return batch


def _allocate_pinned_bytes(byte_count: int) -> np.ndarray:
    # Torch reuses freed pinned blocks.
    return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True).numpy()


@cache
def _get_upload_stream(device: torch.device | str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
