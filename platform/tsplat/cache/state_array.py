"""Converts states from the token tree's layout to one array for each candidate, with optional pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from tsplat.errors import TsplatError, require_known
from tsplat.tree import Tokens, TreeStates

Pooling = Literal["mean"]


@dataclass(frozen=True)
class StateArray:
    """One row for each selected token of each candidate. With `tokens="last"` or pooling, one for each candidate."""

    states: np.ndarray
    """[row, layer, width]"""
    labels: np.ndarray
    """[row] whether the candidate is correct"""
    item_ids: np.ndarray
    """[row]"""
    candidates: np.ndarray
    """[row] the candidate's index within its item"""


def validate_pooling(tokens: Tokens | None, pooling: Pooling | None) -> Tokens:
    """Return the tokens to read: `tokens` or, if that is None, "last" without `pooling` and "all" with it.

    Raises:
        TsplatError: `pooling` is unknown, or `tokens` is unknown or selects no states.
    """
    if pooling is not None:
        require_known("pooling", pooling, get_args(Pooling))
    if tokens is None:
        return "all" if pooling else "last"
    require_known("token selection", tokens, ("all", "answer", "last"))
    return tokens


def gather_states(tree_states: TreeStates, rows: np.ndarray, pooling: Pooling | None) -> np.ndarray:
    """Return the [row, layer, width] states at `rows` in the stored type, or their [1, layer, width] float32 mean."""
    states = tree_states.by_layer.swapaxes(0, 1)[rows]
    return states.mean(axis=0, dtype=np.float32, keepdims=True) if pooling else states


def gather_candidate_states(tree_states: TreeStates, pooling: Pooling | None) -> list[np.ndarray]:
    """Return `gather_states` for the selected tokens of each candidate of each tree."""
    return [gather_states(tree_states, rows, pooling) for rows in tree_states.rows(tree_states.selection.tokens)]


def concatenate_states(chunks: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Concatenate [row, layer, width] arrays into one of `dtype`.

    Raises:
        TsplatError: `dtype` is not a floating-point type, or a value exceeds its range.
    """
    try:
        result_dtype = np.dtype(dtype)
    except TypeError:
        result_dtype = None
    if result_dtype is None or result_dtype.kind != "f":
        raise TsplatError(f"dtype: expected a NumPy floating-point type such as 'float32', got {dtype!r}.")
    try:
        with np.errstate(over="raise"):
            return np.concatenate(chunks, dtype=result_dtype)
    except FloatingPointError:
        raise TsplatError(f"These states exceed the range of dtype={result_dtype}. Use float32.") from None
