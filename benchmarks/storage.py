"""Measures each storage option's size and its cost in accuracy, by rewriting a full cache of ARC-Challenge."""

import tempfile
from dataclasses import replace

import numpy as np

import tsplat
from common import create_parser
from tsplat.cache.cache import Cache
from tsplat.cache.index import CacheIndex
from tsplat.cache.shard_writer import write_shard
from tsplat.catalog.records import ShardRecord
from tsplat.tree import Selection
from tsplat.workspace import Workspace
from tsplat_jobs.display import TextTable, format_size
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.models.location import select_layers
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import score_all
from tsplat_readers.trainer import fit


def rewrite_cache(cache: Cache, workspace: Workspace, setting_overrides: dict) -> Cache:
    """Copy `cache` into `workspace`, with `setting_overrides` applied to its settings."""
    settings = replace(cache.settings, **setting_overrides)
    for start in range(0, len(cache), 100):
        indices = range(start, min(start + 100, len(cache)))
        states = cache.read(indices, Selection("all", settings.layers))
        record = write_shard(
            workspace.storage, settings, [cache.items[index].id for index in indices], states, "benchmark"
        )
        workspace.catalog.publish([ShardRecord(**record)])
    locations = CacheIndex(workspace.catalog, settings).locations
    return Cache(settings, cache.subset, [locations[item.id] for item in cache.items])


def measure_direction_accuracy(train: Cache, val: Cache, test: Cache, seed: int) -> float:
    detector = METHODS["direction"][STANDARD_VARIANT].build(train.settings.n_layers, train.settings.width, seed)
    (scores,) = score_all([fit(detector, train, val, seed=seed)], test)
    return 100 * compute_item_accuracy(scores, test.items).mean()


arguments = create_parser(__doc__).parse_args()
splits = [tsplat.open().activations(arguments.model, "arc-challenge", split) for split in ("train", "val", "test")]
full_settings, test = splits[0].settings, splits[2]
default_layers_only = {"tokens": "answer", "layers": select_layers("default", full_settings.n_layers)}
paper_bytes = int(test.path_tokens.sum()) * full_settings.node_bytes
rows = []
for changes in (
    {},
    {"bits": 8},
    {"tokens": "answer"},
    {"tokens": "answer", "bits": 8},
    default_layers_only,
    default_layers_only | {"bits": 8},
    {"tokens": "none", "layers": ()},
):
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory, create=True)
        rewritten_test = rewrite_cache(test, workspace, changes)
        n_bytes = sum(workspace.storage.list_sizes("activations").values())
        error = accuracy = None
        if rewritten_test.settings.layers == full_settings.layers:
            exact_states, stored_states = (
                cache.read(range(min(50, len(test))), rewritten_test.settings.selection).by_layer
                for cache in (test, rewritten_test)
            )
            exact_states, stored_states = (
                np.diff(states.astype(np.float32), axis=0) for states in (exact_states, stored_states)
            )
            error_norms = np.linalg.norm(stored_states - exact_states, axis=-1)
            error = f"{np.mean(error_norms / np.linalg.norm(exact_states, axis=-1)):.4f}"
        if changes.get("layers"):
            rewritten_splits = [rewrite_cache(split, workspace, changes) for split in splits[:2]]
            accuracies = [
                measure_direction_accuracy(*rewritten_splits, rewritten_test, seed) for seed in range(arguments.rounds)
            ]
            accuracy = f"{np.mean(accuracies):.2f}"
        rows.append(
            (
                rewritten_test.settings.describe_options(),
                format_size(n_bytes),
                f"{paper_bytes / n_bytes:.1f}",
                error,
                accuracy,
            )
        )
print(f"{len(test)} test items. The paper's layout takes {format_size(paper_bytes)}.")
print(TextTable(("Options", "Size", "Times smaller", "Displacement error", "direction"), rows))
