"""The number for each candidate that the baselines `pmi`, `entropy` and `p-true` read.

Each has an *auxiliary cache*: one without states, whose `control` is the baseline's name. Entropies are also in every
shard that this version writes, so only an older cache needs the auxiliary one for them.
"""

from dataclasses import replace

import numpy as np

from tsplat.cache.settings import ENTROPY, P_TRUE, CacheSettings
from tsplat.cache.shard_reader import Shard
from tsplat.model.baseline_trees import VERDICTS
from tsplat.model.templates import resolve_template


def get_auxiliary_settings(settings: CacheSettings, baseline: str) -> CacheSettings:
    """Return the settings of a baseline's auxiliary cache, which caches that differ in storage options share."""
    template = resolve_template("verify", lambda: None) if baseline == P_TRUE else settings.template
    return replace(settings, template=template, tokens="none", layers=(), bits=16, control=baseline)


def read_statistic(baseline: str, shard: Shard, item_index: int) -> np.ndarray:
    """Return one item's [candidate] values from the shard that holds them for `baseline`.

    The value for `entropy` is the mean entropy of the distributions that predict the answer's tokens, for `pmi` the
    answer's log-probability without its question, and for `p-true` the log-odds of the verdict Yes against No.
    """
    tree, logprobs = shard.read_tree(item_index)
    answer_nodes = [tree.get_answer_nodes(index) for index in range(len(tree.paths))]
    if baseline == ENTROPY:
        entropies = shard.read_entropies(item_index)
        return np.array([entropies[nodes].mean(dtype=float) for nodes in answer_nodes])
    total_logprobs = np.array([logprobs[nodes].sum(dtype=float) for nodes in answer_nodes])
    if baseline == P_TRUE:
        yes_logprobs, no_logprobs = total_logprobs.reshape(-1, len(VERDICTS)).T
        return yes_logprobs - no_logprobs
    return total_logprobs
