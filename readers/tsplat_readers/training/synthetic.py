"""Random states in memory, for checking and timing the readers without a model or a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tsplat.data.items import Item, make_item
from tsplat.tree import Selection, TokenTree, TreeStates


@dataclass
class SyntheticSource:
    """A `BatchSource` that holds its states in memory."""

    items: list[Item]
    trees: list[TokenTree]
    states: list[np.ndarray]
    """For each item, [layer, node, width]."""

    @classmethod
    def generate_random(
        cls,
        n_items: int,
        n_layers: int,
        width: int,
        question: int = 26,
        answer: int = 6,
        n_choices: int = 4,
        seed: int = 0,
    ) -> Self:
        """Generate normal states. `question` and `answer` are mean token counts, by default ARC-Challenge's."""
        rng = np.random.default_rng(seed)
        items, trees, states = [], [], []
        for index in range(n_items):
            question_length = int(rng.integers((question + 1) // 2, question * 3 // 2 + 1))
            question_tokens = rng.integers(n_choices, 1000, question_length).tolist()
            answer_lengths = rng.integers((answer + 1) // 2, answer * 3 // 2 + 1, n_choices).tolist()
            sequences = [question_tokens + [choice] * length for choice, length in enumerate(answer_lengths)]
            items.append(make_item(f"{seed} {index}", list(map(str, range(n_choices))), int(rng.integers(n_choices))))
            trees.append(TokenTree.merge(sequences, [question_length] * n_choices, answer_lengths))
            states.append(rng.standard_normal((n_layers, len(trees[-1]), width), np.float32).astype(np.float16))
        return cls(items, trees, states)

    @property
    def path_tokens(self) -> np.ndarray:
        return np.array([tree.path_tokens for tree in self.trees])

    def read(self, indices: Sequence[int], selection: Selection) -> TreeStates:
        trees = [self.trees[index] for index in indices]
        item_states = [
            self.states[index][list(selection.layers), tree.get_first_node(selection.tokens) :]
            for index, tree in zip(indices, trees, strict=True)
        ]
        return TreeStates(
            trees, selection, np.concatenate(item_states, 1), [np.zeros(len(tree), np.float32) for tree in trees]
        )
