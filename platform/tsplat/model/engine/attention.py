"""Attention over a micro-batch of token trees, in which each node attends to itself and its ancestors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from tsplat.tree import TokenTree

TREE_ATTENTION = "tsplat_tree"


@dataclass(eq=False)
class SharedPrefix:
    """The tokens that precede every tree of a micro-batch, with the results of one forward pass over them."""

    token_ids: np.ndarray
    """[token]"""
    layers: tuple[int, ...]
    """The layers of `states`."""
    keys_and_values: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """By attention layer, two [1, key head, token, head size] tensors."""
    states: dict[int, torch.Tensor] = field(default_factory=dict)
    """By position in `layers`, [token, width]."""


class TreeLayout:
    """Maps a micro-batch's nodes to slots, with each tree padded to a common [prefix | branches] layout.

    The prefix is the question up to its first branch point. It uses plain causal attention, so only the branches
    need a mask, and no attention is computed across trees.

    Every node also attends to `shared_prefix`, which `trees` do not contain. If that has no keys and values yet,
    `trees` is one tree that begins with its tokens, and the forward pass records them.

    `skips_leaves` omits the nodes without children from the model's input. Their log-probabilities come from their
    parents' logits, so only their states need them.
    """

    def __init__(
        self,
        trees: Sequence[TokenTree],
        device: torch.device,
        dtype: torch.dtype,
        shared_prefix: SharedPrefix | None = None,
        skips_leaves: bool = False,
    ) -> None:
        self.shared_prefix = shared_prefix
        self.shared_length = len(shared_prefix.token_ids) if shared_prefix and shared_prefix.keys_and_values else 0
        """The number of keys that precede the slots."""
        prefix_lengths = [_get_prefix_length(tree) for tree in trees]
        self.prefix_length = max(prefix_lengths)
        branch_slot_count = max(len(tree) - length for tree, length in zip(trees, prefix_lengths, strict=True))
        slot_count = self.prefix_length + branch_slot_count
        nodes = np.zeros((len(trees), slot_count), np.int64)
        attention_mask = np.zeros((len(trees), branch_slot_count, slot_count), bool)
        # A padding slot attends to itself, because softmax over a fully masked query is NaN.
        attention_mask[:, np.arange(branch_slot_count), np.arange(self.prefix_length, slot_count)] = True
        slots = []
        node_offset = 0
        for index, (tree, prefix_length) in enumerate(zip(trees, prefix_lengths, strict=True)):
            tree_slots = np.arange(len(tree))
            tree_slots[prefix_length:] += self.prefix_length - prefix_length
            nodes[index, tree_slots] = np.arange(node_offset, node_offset + len(tree))
            for path in tree.paths:
                depths = np.flatnonzero(path >= prefix_length)
                is_ancestor_or_self = np.arange(len(path)) <= depths[:, None]
                attention_mask[index, path[depths, None] - prefix_length, tree_slots[path]] = is_ancestor_or_self
            slots.append(tree_slots + index * slot_count)
            node_offset += len(tree)
        self.is_input = np.ones(node_offset, bool)
        """[node] whether the model's input has the node"""
        if skips_leaves:
            self.is_input = np.concatenate([np.isin(np.arange(len(tree)), tree.parents) for tree in trees])
        self.input_indices = self.is_input.cumsum() - 1
        """[node] the index in the model's input. A skipped leaf has another node's, and its slot's output is unused."""
        self.nodes = torch.from_numpy(self.input_indices[nodes]).to(device)
        """[tree, slot] the index of each slot's node in the model's input"""
        self.slots = torch.from_numpy(np.concatenate(slots)[self.is_input]).to(device)
        """[input node] the index of each in the flattened `nodes`"""
        self.mask = pad(torch.from_numpy(attention_mask).to(device, dtype).log()[:, None], (self.shared_length, 0))
        """[tree, 1, branch slot, key], additive"""
        self.prefix_mask: torch.Tensor | None = None
        """[prefix slot, key before the branches], additive. None without shared keys, where attention is causal."""
        if self.shared_length:
            shape = (self.prefix_length, self.shared_length + self.prefix_length)
            self.prefix_mask = torch.ones(shape, device=device, dtype=dtype).tril(self.shared_length).log()


def _get_prefix_length(tree: TokenTree) -> int:
    question_parents = tree.parents[: tree.part_sizes[0]]
    branch_points = np.flatnonzero(question_parents != np.arange(-1, len(question_parents) - 1))
    return max(1, int(branch_points[0]) if len(branch_points) else len(question_parents))


def _compute_masked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scaling: float | None
) -> torch.Tensor:
    """Return [tree, head, query, head size], for [tree, head, token, head size] inputs and an additive `mask`."""
    # CUDA's masked kernel lacks grouped-query attention, so heads that share a key head are folded into the query axis.
    tree_count, head_count, _, head_size = query.shape
    group_size = head_count // key.shape[1]
    return scaled_dot_product_attention(
        query.reshape(tree_count, key.shape[1], -1, head_size),
        key,
        value,
        attn_mask=mask.to(query.device).repeat(1, 1, group_size, 1),
        scale=scaling,
    ).reshape(tree_count, head_count, -1, value.shape[-1])


def _compute_tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree_layout: TreeLayout,
    scaling: float | None = None,
    **unused_arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Implement transformers' attention interface: [1, head, node, head size] inputs to [1, node, head, head size]."""
    prefix_length = tree_layout.prefix_length
    device = query.device
    nodes = tree_layout.nodes.to(device)
    query, key, value = (
        heads[0].transpose(0, 1).index_select(0, nodes.flatten()).unflatten(0, nodes.shape).transpose(1, 2)
        for heads in (query, key, value)
    )
    if shared_prefix := tree_layout.shared_prefix:
        if tree_layout.shared_length:
            shared_key, shared_value = shared_prefix.keys_and_values[module.layer_idx]
            key = torch.cat([shared_key.expand(len(key), -1, -1, -1), key], dim=2)
            value = torch.cat([shared_value.expand(len(value), -1, -1, -1), value], dim=2)
        else:
            tokens = slice(len(shared_prefix.token_ids))
            shared_prefix.keys_and_values[module.layer_idx] = (key[:, :, tokens], value[:, :, tokens])
    key_count = tree_layout.shared_length + prefix_length
    prefix_inputs = (query[:, :, :prefix_length], key[:, :, :key_count], value[:, :, :key_count])
    if tree_layout.prefix_mask is None:
        prefix_output = scaled_dot_product_attention(*prefix_inputs, is_causal=True, scale=scaling, enable_gqa=True)
    else:
        prefix_output = _compute_masked_attention(*prefix_inputs, tree_layout.prefix_mask[None, None], scaling)
    branch_output = _compute_masked_attention(query[:, :, prefix_length:], key, value, tree_layout.mask, scaling)
    padded_output = torch.cat([prefix_output.transpose(1, 2), branch_output.transpose(1, 2)], dim=1)
    return padded_output.flatten(0, 1).index_select(0, tree_layout.slots.to(device))[None], None


AttentionInterface.register(TREE_ATTENTION, _compute_tree_attention)
