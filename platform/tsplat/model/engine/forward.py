"""One forward pass over token trees, recording each block's output and the answers' next-token statistics."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tsplat.errors import TsplatError
from tsplat.model.engine.attention import TREE_ATTENTION, SharedPrefix, TreeLayout
from tsplat.model.engine.backends import exclude_cudnn_attention
from tsplat.model.engine.recorder import LayerEncoder, StateRecorder
from tsplat.model.uploads import copy_to_device
from tsplat.tree import Selection, Tokens, TokenTree, TreeStates, resolve_layer_indices

TREE_MODEL_TYPES = frozenset(
    {"gpt2", "gpt_neox", "llama", "ministral3", "mistral", "qwen2", "qwen3", "qwen3_moe"}
    | {"qwen3_vl_text", "qwen3_vl_moe_text"}
)
"""These mix tokens by softmax attention alone and take positions from `position_ids`, so the tree is exact."""
TREE_WRAPPER_TYPES = frozenset({"llava", "llava_next", "mistral3", "qwen3_vl", "qwen3_vl_moe"})
"""Vision-language models that pass text-only inputs to their text model unchanged."""

_MODEL_LOCKS: WeakKeyDictionary[torch.nn.Module, threading.Lock] = WeakKeyDictionary()
"""A forward pass sets hooks and configuration on the model, so all engines on one model object share a lock."""

_CPU_MICRO_BATCH_TOKENS = 1536
_GPU_MICRO_BATCH_TOKENS = 16384
_SHARED_TOKENS_PER_TOKEN = 8
"""Each tree's copy of this many shared keys and values takes about the memory of one token's activations."""


def _get_shared_ids(tree: TokenTree) -> np.ndarray:
    return tree.token_ids[: tree.shared_length]


def _summarize_logits(logits: torch.Tensor) -> torch.Tensor:
    """Return the float32 [(log-normalizer, entropy), row] of [row, vocabulary] logits, from one exponentiation."""
    maxima = logits.amax(-1, keepdim=True).float()
    shifted_logits = logits - maxima
    weights = shifted_logits.exp()
    weight_sums = weights.sum(-1)
    log_sums = weight_sums.log()
    # A masked token has a logit of -inf and a weight of 0, whose product is NaN.
    entropies = log_sums - weights.mul_(shifted_logits).nansum(-1) / weight_sums
    return torch.stack([log_sums + maxima[:, 0], entropies])


class Engine:
    """Wraps a transformers causal language model, or the text model of a vision-language model.

    Thread-safe: concurrent calls of `run` are serialized. Engines from `clone_with_shared_weights` run in parallel.
    """

    def __init__(self, model: Any, micro_batch_tokens: int | None = None) -> None:
        self.model = model.eval()
        self.device: torch.device = model.device
        self.micro_batch_tokens = micro_batch_tokens or (
            _CPU_MICRO_BATCH_TOKENS if self.device.type == "cpu" else _GPU_MICRO_BATCH_TOKENS
        )
        config = model.config.get_text_config()
        self.n_layers: int = config.num_hidden_layers
        self.width: int = config.hidden_size
        self._blocks = self._find_blocks()
        # The tree mask has no sliding window, which has no effect on sequences that fit in it.
        self.longest_tree_path: float = getattr(config, "sliding_window", None) or np.inf
        """A tree with a longer path runs as one padded sequence for each candidate."""
        passes_inputs_unchanged = config is model.config or model.config.model_type in TREE_WRAPPER_TYPES
        if config.model_type not in TREE_MODEL_TYPES or not passes_inputs_unchanged:
            self.longest_tree_path = 0
        self._shared_prefix: SharedPrefix | None = None
        """The most recent one, which later micro-batches and calls reuse."""
        self._validate_batching()

    def _get_model_lock(self) -> threading.Lock:
        return _MODEL_LOCKS.setdefault(self.model, threading.Lock())

    def clone_with_shared_weights(self) -> "Engine":
        """Return an engine that shares this one's parameters and buffers, and can run concurrently with it."""
        with self._get_model_lock():
            shared_tensors = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
            return copy.deepcopy(self, shared_tensors)

    def run(
        self,
        trees: Sequence[TokenTree],
        layers: Sequence[int] | None = None,
        tokens: Tokens = "all",
        create_encoder: Callable[[], LayerEncoder] | None = None,
    ) -> TreeStates:
        """Run the model over `trees`, in micro-batches of at most `micro_batch_tokens` padded tokens.

        Args:
            trees: Sorting them by `shared_length` and then by size minimizes padding.
            layers: The layers to record. Negative indices count from the end. None means all.
            tokens: The tokens to record.
            create_encoder: Returns a function that encodes the states on the model's device. `layers` must ascend.

        Returns:
            The states in float16 or, if a value exceeds its range, in float32; or else their encoding.

        Raises:
            TsplatError: A layer is out of range, or the model's outputs are not finite.
        """
        layers = range(self.n_layers) if layers is None else layers
        selection = Selection(tokens, () if tokens == "none" else resolve_layer_indices(layers, self.n_layers))
        for dtype in (torch.float16, torch.float32):
            with self._get_model_lock(), exclude_cudnn_attention():
                states, max_magnitude = self._run_micro_batches(trees, selection, dtype, create_encoder)
            if not np.isfinite(max_magnitude):
                raise TsplatError(
                    f"The model's states or log-probabilities are not finite in {self.model.dtype}. "
                    "Try --dtype bfloat16 or float32."
                )
            if max_magnitude <= torch.finfo(dtype).max:
                break
        return states

    @torch.inference_mode()
    def _run_micro_batches(
        self,
        trees: Sequence[TokenTree],
        selection: Selection,
        dtype: torch.dtype,
        create_encoder: Callable[[], LayerEncoder] | None,
    ) -> tuple[TreeStates, float]:
        """Return the states in `dtype`, and the largest magnitude among them and the log-probabilities."""
        offsets = np.cumsum([0, *map(len, trees)])
        row_offsets = np.cumsum([0, *(len(tree) - tree.get_first_node(selection.tokens) for tree in trees)]).tolist()
        recorder = StateRecorder((len(selection.layers), row_offsets[-1], self.width), dtype, create_encoder)
        output_chunks = []
        start = 0
        while start < len(trees):
            use_tree_attention, end = self._plan_micro_batch(trees, start)
            record_layer = recorder.start_micro_batch(row_offsets[start])
            try:
                if use_tree_attention and trees[start].shared_length:
                    chunk = self._run_after_shared_prefix(trees[start:end], selection, record_layer)
                else:
                    chunk = self._run_micro_batch(trees[start:end], use_tree_attention, selection, record_layer)
            except torch.OutOfMemoryError:
                if end - start == 1:
                    raise
                self.micro_batch_tokens = sum(len(tree) - tree.shared_length for tree in trees[start:end]) // 2
                continue
            output_chunks.append(chunk)
            start = end
        logprobs, entropies = torch.cat(output_chunks, dim=1).cpu().numpy()
        by_layer, max_magnitude = recorder.collect_states()
        tree_logprobs, tree_entropies = (np.split(values, offsets[1:-1]) for values in (logprobs, entropies))
        states = TreeStates(trees, selection, by_layer, tree_logprobs, self.n_layers, tree_entropies)
        return states, float(np.max([max_magnitude, -logprobs.min()]))

    def _plan_micro_batch(self, trees: Sequence[TokenTree], start: int) -> tuple[bool, int]:
        """Return whether the micro-batch that begins at index `start` uses tree attention, and its end index."""
        use_tree_attention = max(map(len, trees[start].paths)) <= self.longest_tree_path
        shared_ids = _get_shared_ids(trees[start])
        sequence_count = 0
        padded_length = 0
        for index in range(start, len(trees)):
            tree = trees[index]
            max_path_length = max(map(len, tree.paths))
            sequence_count += 1 if use_tree_attention else len(tree.paths)
            tree_length = len(tree) - tree.shared_length + tree.shared_length // _SHARED_TOKENS_PER_TOKEN
            padded_length = max(padded_length, tree_length if use_tree_attention else max_path_length)
            is_full = sequence_count * padded_length > self.micro_batch_tokens
            changes_attention = use_tree_attention != (max_path_length <= self.longest_tree_path)
            changes_prefix = use_tree_attention and not np.array_equal(_get_shared_ids(tree), shared_ids)
            if index > start and (is_full or changes_attention or changes_prefix):
                return use_tree_attention, index
        return use_tree_attention, len(trees)

    def _get_shared_prefix(self, token_ids: np.ndarray, layers: tuple[int, ...]) -> SharedPrefix:
        """Return the keys, values and states at `layers` of `token_ids`. Runs the model unless they are cached."""
        prefix = self._shared_prefix
        if prefix is None or prefix.layers != layers or not np.array_equal(prefix.token_ids, token_ids):
            prefix = SharedPrefix(token_ids, layers)
            prefix_states = prefix.states

            def record_layer(position: int, states: torch.Tensor) -> None:
                prefix_states[position] = states[:-1].clone()

            # A tree needs an answer token. Attention is causal, so that token does not affect the prefix.
            tree = TokenTree.merge([[*token_ids.tolist(), 0]], [len(token_ids)], [1])
            self._run_micro_batch([tree], True, Selection("all", layers), record_layer, prefix)
            self._shared_prefix = prefix
        return prefix

    def _run_after_shared_prefix(
        self, trees: Sequence[TokenTree], selection: Selection, record_layer: Callable[[int, torch.Tensor], None]
    ) -> torch.Tensor:
        """Do the work of `_run_micro_batch` for trees with the same shared prefix, running only their other nodes."""
        needs_prefix_states = selection.tokens == "all"
        prefix = self._get_shared_prefix(_get_shared_ids(trees[0]), selection.layers if needs_prefix_states else ())
        shared_length = len(prefix.token_ids)
        remainders = [tree.remove_shared_prefix() for tree in trees]
        offsets = np.cumsum([shared_length, *map(len, remainders)])
        # Each node's index in the concatenation of the prefix and all remainders.
        source_indices = self._copy_to_device(
            np.concatenate([np.r_[:shared_length, start:end] for start, end in pairwise(offsets)])
        )

        def record_with_prefix(position: int, states: torch.Tensor) -> None:
            record_layer(position, torch.cat([prefix.states[position], states])[source_indices.to(states.device)])

        node_outputs = self._run_micro_batch(
            remainders, True, selection, record_with_prefix if needs_prefix_states else record_layer, prefix
        )
        return torch.nn.functional.pad(node_outputs, (shared_length, 0))[:, source_indices]

    def _build_inputs(
        self,
        trees: Sequence[TokenTree],
        token_ids: np.ndarray,
        use_tree_attention: bool,
        shared_prefix: SharedPrefix | None,
        skips_leaves: bool,
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Return the model's keyword arguments, and each node's [node] index in the flattened `input_ids`."""
        offsets = np.cumsum([0, *map(len, trees)])
        paths = [path + offset for tree, offset in zip(trees, offsets, strict=False) for path in tree.paths]
        positions = np.empty_like(token_ids)
        sequence_indices = np.empty_like(token_ids)
        for sequence_index, path in enumerate(paths):
            positions[path] = np.arange(len(path))
            sequence_indices[path] = sequence_index
        if use_tree_attention:
            layout = TreeLayout(trees, self.device, self.model.dtype, shared_prefix, skips_leaves)
            inputs = {
                "input_ids": self._copy_to_device(token_ids[None, layout.is_input]),
                "position_ids": self._copy_to_device(positions[None, layout.is_input] + layout.shared_length),
                "tree_layout": layout,
            }
            return inputs, layout.input_indices
        # The padding is on the right, so a causal model needs no attention mask.
        padded_ids = np.zeros((len(paths), positions.max() + 1), np.int64)
        for sequence_index, path in enumerate(paths):
            padded_ids[sequence_index, : len(path)] = token_ids[path]
        return {"input_ids": self._copy_to_device(padded_ids)}, sequence_indices * padded_ids.shape[1] + positions

    def _run_micro_batch(
        self,
        trees: Sequence[TokenTree],
        use_tree_attention: bool,
        selection: Selection,
        record_layer: Callable[[int, torch.Tensor], None],
        shared_prefix: SharedPrefix | None = None,
    ) -> torch.Tensor:
        """Run one forward pass, and return the [(log-probability, entropy), node] outputs.

        `record_layer` is called with each position in `selection.layers` and the selected nodes' [row, width] states.
        `shared_prefix` is as in `TreeLayout`.
        """
        token_ids = np.concatenate([tree.token_ids for tree in trees]).astype(np.int64)
        skips_leaves = selection.tokens == "none"
        inputs, input_indices = self._build_inputs(trees, token_ids, use_tree_attention, shared_prefix, skips_leaves)
        tree_offsets = list(zip(trees, np.cumsum([0, *map(len, trees)]), strict=False))

        def list_nodes(tokens: Tokens) -> np.ndarray:
            return np.concatenate(
                [offset + np.arange(tree.get_first_node(tokens), len(tree)) for tree, offset in tree_offsets]
            )

        answer_nodes = list_nodes("answer")
        parents = np.concatenate([tree.parents + offset for tree, offset in tree_offsets])
        # The output head runs only on the parents of answer nodes, whose logits predict the answer tokens.
        parent_indices, logit_indices = np.unique(input_indices[parents[answer_nodes]], return_inverse=True)
        row_input_indices = self._copy_to_device(input_indices[list_nodes(selection.tokens)])
        head_input_indices = self._copy_to_device(parent_indices)

        def record_states(position: int, block: Any, arguments: Any, output: Any) -> None:
            hidden_states = output[0] if isinstance(output, tuple) else output
            if hidden_states.numel() != inputs["input_ids"].numel() * self.width:
                raise TsplatError(
                    f"The blocks of this {self.model.config.model_type} model output the shape "
                    f"{list(hidden_states.shape)} "
                    f"for input_ids of shape {list(inputs['input_ids'].shape)}. tsplat needs one state of width "
                    f"{self.width} for each token, and does not support models with several residual streams."
                )
            hidden_states = hidden_states.reshape(-1, self.width)
            if not use_tree_attention or selection.tokens != "all":
                hidden_states = hidden_states[row_input_indices.to(hidden_states.device)]
            record_layer(position, hidden_states)

        def select_head_inputs(head: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            return arguments[0].flatten(0, 1)[head_input_indices.to(arguments[0].device)][None]

        with ExitStack() as stack:
            for position, layer in enumerate(selection.layers):
                stack.enter_context(self._blocks[layer].register_forward_hook(partial(record_states, position)))
            stack.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(select_head_inputs))
            if use_tree_attention:
                config = self.model.get_decoder().config
                stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = TREE_ATTENTION
            logits = self.model(**inputs, use_cache=False).logits[0]

        # Each chunk fits in the processor's cache.
        chunks = logits.split(16 if logits.is_cpu else 1024)
        normalizers, entropies = torch.cat(list(map(_summarize_logits, chunks)), dim=1)
        logit_rows = self._copy_to_device(logit_indices)
        answer_logits = logits[logit_rows, self._copy_to_device(token_ids[answer_nodes])].float()
        node_outputs = torch.zeros(2, len(token_ids), device=self.device)
        answer_outputs = torch.stack([answer_logits - normalizers[logit_rows], entropies[logit_rows]])
        node_outputs[:, self._copy_to_device(answer_nodes)] = answer_outputs
        return node_outputs

    def _copy_to_device(self, array: np.ndarray) -> torch.Tensor:
        return copy_to_device(array, self.device)

    def _find_blocks(self) -> torch.nn.ModuleList:
        for module in self.model.get_decoder().modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.n_layers:
                return module
        raise TsplatError(f"tsplat cannot find the {self.n_layers} blocks of a {self.model.config.model_type} model.")

    def _validate_batching(self) -> None:
        """Compare a micro-batch with one forward pass for each sequence, and disable tree attention if they differ.

        Raises:
            TsplatError: They also differ without tree attention.
        """
        sequences = [[5, 9, 7, 11, 13, 6, 8], [5, 9, 7, 12], [5, 9, 7, 11, 10]]
        trees = [TokenTree.merge([[4, 3, 2]], [1], [1]), TokenTree.merge(sequences, [3] * 3, [1] * 3)]
        trees.append(replace(trees[-1], shared_length=2))
        path_limits = dict.fromkeys((self.longest_tree_path, 0))
        self.longest_tree_path = 0
        single_trees = [TokenTree.merge([sequence], [3], [1]) for sequence in sequences]
        expected = np.concatenate([self._compute_answer_states([tree])[0] for tree in single_trees] * 2)
        tolerance = 1e-2 if self.model.dtype == torch.float32 else 1e-1
        for path_limit in path_limits:
            self.longest_tree_path = path_limit
            actual = np.concatenate(self._compute_answer_states(trees)[1:])
            relative_errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            # A quantile tolerates the outliers that arise when half-precision rounding changes a token's expert.
            if np.quantile(relative_errors, 0.75) < tolerance:
                return
        raise TsplatError(
            f"tsplat cannot run this {self.model.config.model_type} model: a token's states depend on later tokens "
            "or on other sequences in the batch."
        )

    def _compute_answer_states(self, trees: Sequence[TokenTree]) -> list[np.ndarray]:
        """Return each candidate's [answer token, layer, width] states in float32."""
        states = self.run(trees)
        return [states.by_layer[:, rows].swapaxes(0, 1).astype(np.float32) for rows in states.rows("answer")]
