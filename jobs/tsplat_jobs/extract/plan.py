"""What an extraction must compute and store, derived from configurations and tokenizers alone."""

import math
import shutil
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tsplat.cache.index import CacheIndex
from tsplat.cache.settings import AUXILIARY_BASELINES, ENTROPY, NO_QUESTION, P_TRUE, PMI, CacheSettings
from tsplat.cache.step_pooling import count_pooled_rows
from tsplat.data.datasets import DatasetSubset
from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.io.storage import Storage
from tsplat.model.baseline_trees import build_unconditional_tree, build_verdict_trees
from tsplat.model.prompts import TreeBuilder, require_max_length
from tsplat.model.resolution import Model
from tsplat.tree import Selection, TokenTree
from tsplat_jobs.display import format_size
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.extract.selection import select_for_methods

SHARDS_PER_WORKER = 2
"""On a CPU, each shard uses half of the cores."""
_MAX_SHARDS_PER_GPU_WORKER = 6

# Larger shards use more memory and lose more work in a crash. Smaller shards need more records and files.
_SHARD_TOKENS = 4096
_SHARD_BYTES = 2**30
_METADATA_BYTES_PER_TOKEN = 16
_SUGGESTED_METHODS = ("ensemble",)


def count_concurrent_shards(resources: Resources) -> int:
    """Return how many shards a worker has in progress, which bounds its threads and its buffers.

    A GPU computes one shard while the others are checksummed and written.
    """
    return min(resources.cpus + 1, _MAX_SHARDS_PER_GPU_WORKER) if resources.gpus else SHARDS_PER_WORKER


@dataclass(frozen=True)
class ShardWork:
    item_ids: Sequence[str]
    trees: Sequence[TokenTree]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.trees))


@dataclass(frozen=True)
class SubsetPlan:
    """The part of a subset that the cache lacks."""

    subset: DatasetSubset
    missing_count: int
    token_count: int
    byte_count: int


@dataclass
class ModelPlan:
    """The work for one cache."""

    model: Model
    index: CacheIndex
    subsets: list[SubsetPlan] = field(default_factory=list)
    trees: dict[str, TokenTree] = field(default_factory=dict)
    """The missing items' trees, by the ids of `CacheIndex.list_entry_ids`."""

    @property
    def settings(self) -> CacheSettings:
        return self.index.settings

    def add_subset(self, subset: DatasetSubset, item_ids: Container[str] | None = None) -> None:
        """Plan the items of `subset` that the cache lacks, or only those in `item_ids`.

        Raises:
            TsplatError: An item is longer than the model accepts.
        """
        settings = self.settings
        missing_entries = {
            entry_id: item
            for entry_id, item in zip(self.index.list_entry_ids(subset), subset.items, strict=True)
            if entry_id not in self.index.entries
            and entry_id not in self.trees
            and (item_ids is None or item.id in item_ids)
        }
        missing_items = list(missing_entries.values())
        trees = self._build_trees(missing_items, self.index.should_shuffle_choices(subset.dataset))
        subject = f"items of {subset.dataset} {subset.split} for {settings.model}"
        require_max_length(missing_items, trees, self.model.max_sequence_length, subject)
        self.trees.update(zip(missing_entries, trees, strict=True))
        token_count = sum(map(len, trees))
        byte_count = _count_stored_bytes(settings, trees)
        self.subsets.append(SubsetPlan(subset, len(missing_items), token_count, byte_count))

    def _build_trees(self, items: Sequence[Item], shuffle_choices: bool) -> list[TokenTree]:
        settings = self.settings
        builder = TreeBuilder(self.model.tokenizer, settings.template, settings.max_tokens)
        if settings.control == P_TRUE:
            return build_verdict_trees(builder, items)
        if settings.control == NO_QUESTION:
            items = [replace(item, context="") for item in items]
        trees = builder.build(items, shuffle_choices)
        if settings.control == PMI:
            return [build_unconditional_tree(tree, builder.get_start_token_id()) for tree in trees]
        return trees

    def count_bytes(self, selection: Selection) -> int:
        """Return the size of the missing items if the cache stored `selection`. An auxiliary cache never does."""
        settings = self.settings
        if settings.control not in AUXILIARY_BASELINES:
            settings = replace(settings, tokens=selection.tokens, layers=selection.layers)
        return _count_stored_bytes(settings, list(self.trees.values()))

    def split_into_shards(self, slot_count: int = 1) -> list[ShardWork]:
        """Return shards of about equal size, whose number is a multiple of `slot_count` where the items allow.

        Items of similar length share a shard, which minimizes padding. The longest are first, to fail early.
        """
        # A shared prefix is computed once, and has a cost for each item only if its states are stored.
        stores_prefix = self.settings.tokens == "all"
        token_counts = {
            item_id: len(tree) if stores_prefix else len(tree) - tree.shared_length
            for item_id, tree in self.trees.items()
        }
        total_tokens = sum(token_counts.values())
        state_bytes = 2 * len(self.settings.layers) * self.settings.width
        max_tokens = min(_SHARD_TOKENS, _SHARD_BYTES // max(1, state_bytes))
        shard_count = slot_count * math.ceil(total_tokens / max_tokens / slot_count)
        groups: dict[int, list[str]] = defaultdict(list)
        assigned_tokens = 0
        sort_keys = [(-tree.shared_length, -len(tree), item_id) for item_id, tree in self.trees.items()]
        for *_, item_id in sorted(sort_keys):
            groups[assigned_tokens * shard_count // total_tokens].append(item_id)
            assigned_tokens += token_counts[item_id]
        return [ShardWork(item_ids, [self.trees[item_id] for item_id in item_ids]) for item_ids in groups.values()]


def plan_baseline(plan: ModelPlan, baseline: str) -> ModelPlan:
    """Return the work for the auxiliary cache that gives `baseline` its statistics on the items of `plan`."""
    index = plan.index
    auxiliary_plan = ModelPlan(plan.model, index.open_auxiliary_index(baseline))
    for subset in (subset_plan.subset for subset_plan in plan.subsets):
        locations = filter(None, map(index.entries.get, index.list_entry_ids(subset)))
        is_in_main_cache = baseline == ENTROPY and all(location.shard.has_entropies for location in locations)
        # Untrained baselines are never scored on a training split.
        if subset.split != "train" and not is_in_main_cache:
            auxiliary_plan.add_subset(subset)
    return auxiliary_plan


def _count_stored_bytes(settings: CacheSettings, trees: Sequence[TokenTree]) -> int:
    token_count = sum(map(len, trees))
    if settings.is_pooled:
        row_count = sum(sum(count_pooled_rows(tree)) for tree in trees)
    else:
        row_count = token_count - sum(tree.get_first_node(settings.selection.tokens) for tree in trees)
    return row_count * settings.node_bytes + _METADATA_BYTES_PER_TOKEN * token_count


def require_disk_space(storage: Storage, plans: Sequence[ModelPlan]) -> None:
    """Raise `TsplatError`, with settings that would fit, if a local workspace has too little free space."""
    subset_plans = [subset_plan for plan in plans for subset_plan in plan.subsets]
    required_bytes = sum(subset_plan.byte_count for subset_plan in subset_plans)
    if not storage.is_local or required_bytes <= (free_bytes := shutil.disk_usage(Path(storage.root)).free):
        return
    answer_bytes = sum(plan.count_bytes(Selection("answer", plan.settings.layers)) for plan in plans)
    method_bytes = sum(
        plan.count_bytes(select_for_methods(_SUGGESTED_METHODS, plan.settings.n_layers)) for plan in plans
    )
    limit = int(
        free_bytes / required_bytes * sum(subset_plan.missing_count for subset_plan in subset_plans) / len(subset_plans)
    )
    raise TsplatError(
        f"This extraction needs {format_size(required_bytes)}, and {storage.url} has {format_size(free_bytes)} free. "
        f"--keep-tokens answer would need {format_size(answer_bytes)}, and "
        f"--for-methods {','.join(_SUGGESTED_METHODS)} {format_size(method_bytes)}. "
        f"--bits 8 about halves each size, and about --limit {max(1, limit)} would fit. "
        "--workspace takes another disk or an S3 URL."
    )
