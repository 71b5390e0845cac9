"""Measures the rounding differences between token trees and padded batches, for each compute type."""

import numpy as np

from common import create_parser, load_test_items
from tsplat.model.engine import load_engine
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import Model
from tsplat.tree import TreeStates
from tsplat_jobs.admin.recompute import compute_relative_error
from tsplat_jobs.display import TextTable


def compute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the relative error of each vector along the last axis."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def select_answers(states: TreeStates, item_offsets: np.ndarray) -> list[int]:
    """Return, for each item, the index of the candidate with the highest mean log-probability."""
    means = [logprobs.mean() for logprobs in states.answer_logprobs()]
    return [item_means.argmax() for item_means in np.split(means, item_offsets)]


argument_parser = create_parser(__doc__)
argument_parser.add_argument("--items", type=int, default=40)
arguments = argument_parser.parse_args()
model, items = Model.find(arguments.model), load_test_items("openbookqa", arguments.items)
trees = sorted(TreeBuilder(model.tokenizer).build(items), key=len)
item_offsets = np.cumsum([len(tree.last_nodes) for tree in trees])[:-1]
rows = []
for dtype in ("float32", "float16", "bfloat16"):
    engine = load_engine(model.source, model.revision, dtype)
    packed_result = engine.run(trees)
    engine.longest_tree_path = 0
    reference_result = engine.run(trees)
    states, reference_states = (result.by_layer.astype(np.float32) for result in (packed_result, reference_result))
    state_errors = compute_errors(states, reference_states)
    displacement_errors = compute_errors(np.diff(states, axis=0), np.diff(reference_states, axis=0))
    metrics = [state_errors.mean(), state_errors.max(), displacement_errors.mean(), displacement_errors.max()]
    metrics.append(compute_relative_error(packed_result, reference_result))
    changed_count = np.not_equal(
        select_answers(packed_result, item_offsets), select_answers(reference_result, item_offsets)
    ).sum()
    rows.append((dtype, *(f"{value:.1e}" for value in metrics), f"{changed_count} of {len(trees)}"))
header = ("Type", "States, mean", "max", "Displacements, mean", "max", "Error in verify", "Changed selections")
print(TextTable(header, rows))
