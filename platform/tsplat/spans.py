"""Views of token trees in which spans of the answers, such as steps, are the candidates. No state is copied."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tsplat.tree import TokenTree, TreeStates

Span = tuple[int, int, int]
"""A candidate's index, and the start and end positions of some of its answer tokens, from the answer's start."""


def select_spans(tree: TokenTree, spans: Sequence[Span]) -> TokenTree:
    """Return `tree` with one candidate for each span, whose question is all of the tokens before the span."""
    candidates, starts, ends = np.array(spans).T
    offsets = tree.answer_starts[candidates]
    paths = [tree.paths[candidate][:end] for candidate, end in zip(candidates, offsets + ends, strict=True)]
    span_tree = replace(
        tree,
        last_nodes=np.array([path[-1] for path in paths]),
        answer_starts=offsets + starts,
        bare_lengths=ends - starts,
        answer_ends=None,
        step_lengths=None,
    )
    # The value of the cached property, which would otherwise traverse the question again for each span.
    vars(span_tree)["paths"] = paths
    return span_tree


def list_step_spans(tree: TokenTree, candidate: int) -> list[Span]:
    """Return the span of each step of the candidate at index `candidate`."""
    lengths = tree.get_step_lengths(candidate)
    return [(candidate, end - length, end) for length, end in zip(lengths, np.cumsum(lengths).tolist(), strict=True)]


def select_steps(states: TreeStates, step_counts: Sequence[Sequence[int]]) -> TreeStates:
    """Return `states` with each candidate replaced by its first [tree][candidate] `step_counts` steps."""
    trees = []
    is_selected: list[bool] = []
    for tree, tree_step_counts in zip(states.trees, step_counts, strict=True):
        spans = []
        for candidate, step_count in enumerate(tree_step_counts):
            candidate_spans = list_step_spans(tree, candidate)
            spans += candidate_spans[:step_count]
            is_selected += (index < step_count for index in range(len(candidate_spans)))
        trees.append(select_spans(tree, spans))
    step_means = None if states.step_means is None else states.step_means[:, is_selected]
    return replace(states, trees=trees, step_means=step_means, statistics={})
