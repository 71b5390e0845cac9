"""The token tree, and the states of its nodes, which the engine and the cache produce and the readers consume."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal, Self, cast, get_args

import numpy as np

from tsplat.errors import TsplatError, require_known

Tokens = Literal["all", "answer", "last", "none"]
TOKENS: tuple[Tokens, ...] = get_args(Tokens)
"""Which tokens to store or read. `TOKENS[k]` selects a tree's parts from index k on, so each includes the next."""
_QUESTION_PART, _ANSWER_PART, _LAST_PART = range(3)


@dataclass(frozen=True, eq=False)
class TokenTree:
    """A prefix tree of an item's token sequences, one for each candidate. A node is one token.

    The nodes are sorted into three parts: question tokens, answer tokens, and each candidate's last token. A prompt's
    suffix, the text after the answer, belongs to the answer tokens and contains the last token. The third part also
    has the last token of each step.
    """

    token_ids: np.ndarray
    """[node]"""
    parents: np.ndarray
    """[node] the parent's index, or -1 for a sequence's first token"""
    part_sizes: tuple[int, ...]
    """The node count of each of the three parts."""
    last_nodes: np.ndarray
    """[candidate]"""
    answer_starts: np.ndarray
    """[candidate] the position of the answer's first token in the candidate's path"""
    bare_lengths: np.ndarray
    """[candidate] the token count of the candidate's text without the question"""
    answer_ends: np.ndarray | None = None
    """[candidate] the position of the suffix's first token in the candidate's path. None without a suffix."""
    shared_length: int = 0
    """The number of leading nodes that all items of the prompt share, which the engine computes once. Not stored."""
    step_lengths: Sequence[Sequence[int]] | None = None
    """[candidate][step] token counts, which sum to the answer's. None if each answer is one step."""

    @classmethod
    def merge(
        cls,
        sequences: Sequence[list[int]],
        answer_starts: Sequence[int],
        bare_lengths: Sequence[int],
        answer_ends: Sequence[int] | None = None,
        shared_length: int = 0,
        step_lengths: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Build the tree of `sequences`, each the token ids of a question and one candidate.

        The other arguments become the fields of those names. `shared_length` is reduced to leave one common token.
        """
        prefix_length = min(answer_starts)
        while any(sequence[:prefix_length] != sequences[0][:prefix_length] for sequence in sequences):
            prefix_length -= 1
        token_ids = sequences[0][:prefix_length]
        parents = list(range(-1, prefix_length - 1))
        parts = [_QUESTION_PART] * prefix_length
        children: dict[tuple[int, int], int] = {}
        last_nodes = []
        for candidate, (sequence, answer_start) in enumerate(zip(sequences, answer_starts, strict=True)):
            node = prefix_length - 1
            step_ends = set(accumulate(step_lengths[candidate])) if step_lengths else ()
            for position, token in enumerate(sequence[prefix_length:], prefix_length):
                parent = node
                node = children.setdefault((parent, token), len(token_ids))
                if node == len(token_ids):
                    token_ids.append(token)
                    parents.append(parent)
                    parts.append(_QUESTION_PART)
                if position >= answer_start:
                    is_step_end = position + 1 - answer_start in step_ends
                    parts[node] = _LAST_PART if is_step_end else max(parts[node], _ANSWER_PART)
            parts[node] = _LAST_PART
            last_nodes.append(node)
        order = np.argsort(parts, kind="stable")
        # The appended element maps the parent index -1 to itself.
        sorted_indices = np.append(np.argsort(order), -1).astype(np.int32)
        return cls(
            token_ids=np.array(token_ids, np.int32)[order],
            parents=sorted_indices[parents][order],
            part_sizes=tuple(parts.count(part) for part in range(3)),
            last_nodes=sorted_indices[last_nodes],
            answer_starts=np.array(answer_starts, np.int32),
            bare_lengths=np.array(bare_lengths, np.int32),
            answer_ends=None if answer_ends is None else np.array(answer_ends, np.int32),
            shared_length=max(0, min(shared_length, prefix_length - 1)),
            step_lengths=step_lengths,
        )

    def remove_shared_prefix(self) -> "TokenTree":
        """Return the tree without its first `shared_length` nodes."""
        length = self.shared_length
        if not length:
            return self
        return TokenTree(
            token_ids=self.token_ids[length:],
            parents=self.parents[length:] - length,
            part_sizes=(self.part_sizes[0] - length, *self.part_sizes[1:]),
            last_nodes=self.last_nodes - length,
            answer_starts=self.answer_starts - length,
            bare_lengths=self.bare_lengths,
            answer_ends=None if self.answer_ends is None else self.answer_ends - length,
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """For each candidate, its [token] node indices from the first token to the last."""
        parents = self.parents.tolist()
        paths = []
        for node in self.last_nodes.tolist():
            path = []
            while node >= 0:
                path.append(node)
                node = parents[node]
            paths.append(np.array(path[::-1]))
        return paths

    @property
    def path_tokens(self) -> int:
        """The total length of `paths`: the token count of one forward pass for each candidate."""
        return sum(map(len, self.paths))

    def get_first_node(self, tokens: Tokens) -> int:
        """Return the index of the first node that `tokens` selects. It selects all later nodes too."""
        return sum(self.part_sizes[: TOKENS.index(tokens)])

    def get_node_indices(self, candidate: int, tokens: Tokens) -> np.ndarray:
        """Return the [token] node indices that `tokens` selects from the candidate at index `candidate`."""
        if tokens == "last":
            return self.last_nodes[candidate : candidate + 1]
        path = self.paths[candidate]
        starts = {"all": 0, "answer": self.answer_starts[candidate], "none": len(path)}
        return path[starts[tokens] :]

    def get_answer_span(self, candidate: int) -> slice:
        """Return the positions of the answer's own tokens, without any suffix, in `paths[candidate]`."""
        end = len(self.paths[candidate]) if self.answer_ends is None else int(self.answer_ends[candidate])
        return slice(int(self.answer_starts[candidate]), end)

    def get_answer_nodes(self, candidate: int) -> np.ndarray:
        """Return the [token] node indices of the answer's own tokens, without any suffix."""
        return self.paths[candidate][self.get_answer_span(candidate)]

    def get_answer_ids(self, candidate: int) -> np.ndarray:
        """Return the [token] ids of the answer's own tokens, without any suffix."""
        return self.token_ids[self.get_answer_nodes(candidate)]

    def get_step_lengths(self, candidate: int) -> Sequence[int]:
        """Return the token count of each step of the candidate at index `candidate`."""
        if self.step_lengths:
            return self.step_lengths[candidate]
        span = self.get_answer_span(candidate)
        return [span.stop - span.start]

    @property
    def step_count(self) -> int:
        """The number of steps of all candidates."""
        return sum(map(len, self.step_lengths)) if self.step_lengths else len(self.last_nodes)


def resolve_layer_indices(layers: Iterable[int], n_layers: int) -> tuple[int, ...]:
    """Return `layers` in the same order, with each negative index counted from the end of `n_layers` layers.

    Raises:
        TsplatError: `layers` is not a list of integers, or an index is out of range.
    """
    try:
        indices = [operator.index(layer) for layer in layers]
    except TypeError:
        raise TsplatError(f"layers: expected a list of integers, such as [0, -1], got {layers!r}.") from None
    if not all(-n_layers <= index < n_layers for index in indices):
        raise TsplatError(
            f"layers: expected indices from 0 to {n_layers - 1} or from {-n_layers} to -1, got {indices}."
        )
    return tuple(index % n_layers for index in indices)


@dataclass(frozen=True)
class Selection:
    """The tokens and layers that a cache stores, a read returns, or a method requires."""

    tokens: Tokens
    layers: tuple[int, ...]
    """Negative indices count from the model's end. Call `resolve_layers` before `covers` if there may be any."""

    @classmethod
    def validate(cls, tokens: str, layers: Iterable[int] | None, n_layers: int) -> Self:
        """Build a selection with non-negative layers from user input. `layers=None` means all `n_layers`.

        Raises:
            TsplatError: `tokens` is unknown, or `layers` is empty or invalid.
        """
        require_known("token selection", tokens, TOKENS)
        indices = resolve_layer_indices(range(n_layers) if layers is None else layers, n_layers)
        if not indices:
            raise TsplatError("layers: expected at least one index, got [].")
        return cls(cast(Tokens, tokens), () if tokens == "none" else indices)

    def resolve_layers(self, n_layers: int) -> "Selection":
        """Return this selection with non-negative layers. Raises `TsplatError` if one is outside `n_layers`."""
        return Selection(self.tokens, resolve_layer_indices(self.layers, n_layers))

    def __or__(self, other: "Selection") -> "Selection":
        return Selection(min(self.tokens, other.tokens, key=TOKENS.index), tuple(sorted({*self.layers, *other.layers})))

    def covers(self, other: "Selection") -> bool:
        """Return whether this selection includes every token and layer of `other`."""
        return TOKENS.index(self.tokens) <= TOKENS.index(other.tokens) and set(other.layers) <= set(self.layers)

    def __str__(self) -> str:
        if self.tokens == "none":
            return "no states"
        is_contiguous = len(self.layers) > 2 and self.layers == tuple(range(self.layers[0], self.layers[-1] + 1))
        layers = f"{self.layers[0]} to {self.layers[-1]}" if is_contiguous else ",".join(map(str, self.layers))
        return f"{self.tokens} tokens at layers {layers}"


NO_STATES = Selection("none", ())


@dataclass(frozen=True, eq=False)
class TreeStates:
    """Token trees with the states of their selected nodes, concatenated in tree order."""

    trees: Sequence[TokenTree]
    selection: Selection
    by_layer: np.ndarray
    """[layer, node, width]; float16, or float32 where that would overflow"""
    logprobs: Sequence[np.ndarray]
    """For each tree, [node]: the log-probability of the node's token. Zero in the question."""
    n_layers: int | None = None
    """The model's layer count, from which negative layer indices count."""
    entropies: Sequence[np.ndarray] | None = None
    """From the engine, for each tree, [node]: the entropy in nats of the distribution that `logprobs` is taken from."""
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    """From a cache, the [candidate] values of `tsplat.cache.statistics`, for each baseline that was attached."""
    step_means: np.ndarray | None = None
    """From a cache that is pooled by step, [layer, step, width]: the mean of each step's unit-length states."""

    @cached_property
    def starts(self) -> np.ndarray:
        """[tree + 1] the offset of each tree on the node axis of `by_layer`."""
        return np.cumsum([0, *(len(tree) - tree.get_first_node(self.selection.tokens) for tree in self.trees)])

    def rows(self, tokens: Tokens) -> list[np.ndarray]:
        """Return, for each candidate of each tree, the [token] indices of `tokens` on the node axis of `by_layer`.

        Raises:
            TsplatError: `selection` does not include `tokens`.
        """
        if not self.selection.covers(Selection(tokens, ())):
            raise TsplatError(f"These states hold {self.selection}, but the request is for {tokens} tokens.")
        return [
            tree.get_node_indices(candidate, tokens) + (end - len(tree))
            for tree, end in zip(self.trees, self.starts[1:], strict=True)
            for candidate in range(len(tree.last_nodes))
        ]

    def get_suffix_rows(self) -> list[np.ndarray]:
        """Return the part of each candidate's `rows("answer")` that follows the answer. Empty without a suffix."""
        return [
            rows[len(logprobs) :] for rows, logprobs in zip(self.rows("answer"), self.answer_logprobs(), strict=True)
        ]

    def answer_logprobs(self) -> list[np.ndarray]:
        """Return, for each candidate of each tree, its [answer token] log-probabilities, without any suffix."""
        return [
            logprobs[tree.get_answer_nodes(candidate)]
            for tree, logprobs in zip(self.trees, self.logprobs, strict=True)
            for candidate in range(len(tree.last_nodes))
        ]
