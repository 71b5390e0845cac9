"""A cache as a `torch.utils.data.Dataset`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from tsplat.cache.state_array import Pooling, gather_states
from tsplat.tree import Selection

if TYPE_CHECKING:
    from tsplat.cache.cache import Cache

Sample = dict[str, Any]


class CandidateDataset(Dataset[Sample]):
    """One sample for each candidate, in item order. `Cache.to_dataset` returns one.

    A sample has these keys:
        states: float32 [token, layer, width], or [layer, width] with `tokens="last"` or pooling.
        label: Whether the candidate is correct.
        item_id: The id of its item.
        candidate: Its index within that item.

    The dataset holds no open file and can be pickled, so `DataLoader` workers may use any start method.
    """

    def __init__(self, cache: Cache, selection: Selection, pooling: Pooling | None) -> None:
        self.cache = cache
        self.selection = selection
        self.pooling = pooling
        self._keys = [
            (item_index, candidate_index)
            for item_index, item in enumerate(cache.items)
            for candidate_index in range(len(item.candidates))
        ]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Return the samples at `indices`, reading each of their items once. `DataLoader` calls this for a batch."""
        keys = [self._keys[index] for index in indices]
        items = {item_index: self.cache.items[item_index] for item_index, _ in keys}
        tree_states = self.cache.read(list(items), self.selection)
        read_keys = [(item_index, index) for item_index, item in items.items() for index in range(len(item.candidates))]
        rows_by_key = dict(zip(read_keys, tree_states.rows(self.selection.tokens), strict=True))
        has_token_axis = self.selection.tokens != "last" and not self.pooling
        samples = []
        for item_index, candidate_index in keys:
            rows = rows_by_key[item_index, candidate_index]
            states = torch.from_numpy(gather_states(tree_states, rows, self.pooling)).float()
            samples.append(
                {
                    "states": states if has_token_axis else states[0],
                    "label": items[item_index].labels[candidate_index],
                    "item_id": items[item_index].id,
                    "candidate": candidate_index,
                }
            )
        return samples

    @staticmethod
    def collate_samples(samples: Sequence[Sample]) -> Sample:
        """Stack `samples` into a batch. Pass this to `DataLoader` as `collate_fn` if they have a token axis.

        Returns:
            The samples' keys, each with a leading sample axis. With a token axis, `states` is padded with zeros at
            the end to [sample, token, layer, width], and `mask` is [sample, token], false at the padding.
        """
        if samples[0]["states"].ndim == 2:
            return default_collate(list(samples))
        batch = default_collate([{key: sample[key] for key in sample if key != "states"} for sample in samples])
        sequences = [sample["states"] for sample in samples]
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        batch["states"] = pad_sequence(sequences, batch_first=True)
        batch["mask"] = torch.arange(batch["states"].shape[1]) < lengths[:, None]
        return batch
