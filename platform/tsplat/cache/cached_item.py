"""One item of a cache, and its candidates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from tsplat.cache.state_array import Pooling, concatenate_states, gather_states, validate_pooling
from tsplat.tree import Tokens

if TYPE_CHECKING:
    from tsplat.cache.cache import Cache


@dataclass(frozen=True)
class CachedItem:
    """The result of indexing a `Cache` with an integer or an id."""

    id: str
    context: str
    label: int
    """The index of the first correct candidate, or -1 if there is none."""
    candidates: list[CachedCandidate]
    source_id: str | None
    """The item's id in its source file."""
    labels: tuple[bool, ...]
    """[candidate] whether it is correct."""
    sample_counts: list[int]
    """[candidate] the number of samples with its text."""


@dataclass(frozen=True, eq=False)
class CachedCandidate:
    """One answer to an item's question."""

    text: str
    token_ids: np.ndarray
    """[token] the question's tokens, then the answer's, then those of the prompt's suffix"""
    answer_start: int
    """The index of the answer's first token in `token_ids`."""
    logprobs: np.ndarray
    """[answer token], without the suffix"""
    _cache: Cache
    _item_index: int
    _candidate_index: int

    @property
    def answer_end(self) -> int:
        """The index in `token_ids` after the answer's last token, where any suffix starts."""
        return self.answer_start + len(self.logprobs)

    def states(
        self,
        tokens: Tokens = "all",
        layers: Iterable[int] | None = None,
        dtype: DTypeLike = np.float32,
        *,
        pooling: Pooling | None = None,
    ) -> np.ndarray:
        """Read the selected states as [token, layer, width], or with `pooling` as [1, layer, width].

        The arguments and errors are those of `Cache.array`.
        """
        selection = self._cache.select(validate_pooling(tokens, pooling), layers)
        tree_states = self._cache.read([self._item_index], selection)
        rows = tree_states.rows(selection.tokens)[self._candidate_index]
        return concatenate_states([gather_states(tree_states, rows, pooling)], dtype)

    def __repr__(self) -> str:
        return f"<CachedCandidate {self.text!r}, {len(self.token_ids)} tokens, answer from {self.answer_start}>"
