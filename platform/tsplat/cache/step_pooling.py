"""The rows of a cache that is pooled by step: each step's mean unit-length state, and then the last tokens' states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tsplat.spans import list_step_spans
from tsplat.tree import Selection, TokenTree, TreeStates

_MIN_NORM = 1e-12


def count_pooled_rows(tree: TokenTree) -> tuple[int, int, int]:
    """Return the number of stored rows in each of the tree's three parts. The step means replace the answer tokens."""
    return 0, tree.step_count, tree.part_sizes[-1]


def pool_steps(states: TreeStates) -> np.ndarray:
    """Return the [layer, row, width] pooled rows of each tree in turn, from `states` that hold the answer tokens."""
    answer_rows = iter(states.rows("answer"))
    blocks = []
    for tree, end in zip(states.trees, states.starts[1:], strict=True):
        for candidate in range(len(tree.last_nodes)):
            token_states = states.by_layer[:, next(answer_rows)].astype(np.float32)
            token_states /= np.maximum(np.linalg.norm(token_states, axis=-1, keepdims=True), _MIN_NORM)
            blocks += [
                token_states[:, start:stop].mean(1, keepdims=True)
                for _, start, stop in list_step_spans(tree, candidate)
            ]
        blocks.append(states.by_layer[:, end - tree.part_sizes[-1] : end])
    return np.concatenate(blocks, axis=1, dtype=states.by_layer.dtype)


def separate_step_means(states: TreeStates, rows: np.ndarray) -> TreeStates:
    """Return `states` with the last tokens and the `step_means` of the [layer, row, width] result of `pool_steps`."""
    is_mean = _mark_mean_rows(states.trees)
    selection = Selection("last", states.selection.layers)
    return replace(states, selection=selection, by_layer=rows[:, ~is_mean], step_means=rows[:, is_mean])


def _mark_mean_rows(trees: Sequence[TokenTree]) -> np.ndarray:
    return np.tile([False, True, False], len(trees)).repeat(np.ravel(list(map(count_pooled_rows, trees))))
