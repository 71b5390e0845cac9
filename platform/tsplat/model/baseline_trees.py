"""Token trees for the baselines that need a forward pass of their own."""

from collections.abc import Sequence
from dataclasses import replace

from tsplat.data.items import Item
from tsplat.model.prompts import TreeBuilder
from tsplat.model.templates import Template
from tsplat.tree import TokenTree

VERDICTS = (" Yes", " No")


def build_unconditional_tree(tree: TokenTree, start_token_id: int) -> TokenTree:
    """Return the tree in which each answer of `tree` has the same tokens, and follows only a start token."""
    sequences = [[start_token_id, *tree.get_answer_ids(candidate).tolist()] for candidate in range(len(tree.paths))]
    return TokenTree.merge(sequences, [1] * len(sequences), tree.bare_lengths.tolist())


def build_verdict_trees(builder: TreeBuilder, items: Sequence[Item]) -> list[TokenTree]:
    """Return trees with one path for each candidate and each of `VERDICTS`, which is that path's answer.

    Args:
        builder: Its template ends in a suffix that asks whether the candidate is correct.
        items: The items, one for each tree.
    """
    suffix = Template.parse(builder.template).suffix
    # The verdicts are tokenized in context, since some tokenizers treat a text's leading space differently.
    encodings = builder.tokenizer(
        [suffix + verdict for verdict in VERDICTS], add_special_tokens=False, return_offsets_mapping=True
    )
    verdict_ids = [
        [token_id for token_id, (_, end) in zip(token_ids, offsets, strict=True) if end > len(suffix)]
        for token_ids, offsets in zip(encodings["input_ids"], encodings["offset_mapping"], strict=True)
    ]
    if builder.max_tokens:
        builder = replace(builder, max_tokens=max(1, builder.max_tokens - max(map(len, verdict_ids))))
    trees = []
    for tree in builder.build(items):
        pairs = [(tree.token_ids[path].tolist(), token_ids) for path in tree.paths for token_ids in verdict_ids]
        trees.append(
            TokenTree.merge(
                sequences=[prompt_ids + token_ids for prompt_ids, token_ids in pairs],
                answer_starts=[len(prompt_ids) for prompt_ids, _ in pairs],
                bare_lengths=[len(token_ids) for _, token_ids in pairs],
            )
        )
    return trees
