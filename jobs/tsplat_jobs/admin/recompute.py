"""Compares cached states with a new forward pass of the model for each candidate."""

import numpy as np

from tsplat.cache.cache import Cache
from tsplat.cache.settings import CacheSettings
from tsplat.cache.step_pooling import pool_steps, separate_step_means
from tsplat.tree import Tokens, TreeStates
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import ReportFraction

TOLERANCES = {"float32": 0.002, "float16": 0.02, "bfloat16": 0.1}
"""By compute type, the largest `compute_relative_error` that rounding causes. `docs/cluster.md` gives the data."""
_INT8_TOLERANCE = 0.02


def get_tolerance(settings: CacheSettings) -> float:
    return TOLERANCES[settings.dtype] + (_INT8_TOLERANCE if settings.bits == 8 else 0)


def _gather_rows(states: TreeStates, tokens: Tokens) -> np.ndarray:
    """Return [layer, row, width] in float32: each candidate's `tokens`, and then any step means."""
    blocks = [states.by_layer[:, np.concatenate(states.rows(tokens))], states.step_means]
    return np.concatenate([block for block in blocks if block is not None], axis=1, dtype=np.float32)


def compute_relative_error(stored_states: TreeStates, recomputed_states: TreeStates) -> float:
    """Return the larger of the log-probabilities' relative error and the worst layer's mean relative state error."""
    stored_logprobs, logprobs = (
        np.concatenate(states.answer_logprobs()) for states in (stored_states, recomputed_states)
    )
    error = np.abs(stored_logprobs - logprobs).mean() / max(1, np.abs(logprobs).mean())
    if stored_states.selection.layers:
        actual, expected = (
            _gather_rows(states, stored_states.selection.tokens) for states in (stored_states, recomputed_states)
        )
        state_errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        error = np.maximum(error, state_errors.mean(1).max())
    return float(error)


def recompute_items(cache: Cache, gpu_count: int, context: JobContext, report_fraction: ReportFraction) -> list[float]:
    """Return each item's `compute_relative_error` against one pass for each of its candidates."""
    from tsplat_jobs.extract.worker import get_engine

    settings, errors = cache.settings, []
    engine = get_engine(settings, gpu_count).clone_with_shared_weights()
    engine.longest_tree_path = 0
    for index in range(len(cache)):
        stored_states = cache.read([index], settings.selection)
        recomputed_states = engine.run(stored_states.trees, settings.layers)
        if settings.is_pooled:
            recomputed_states = separate_step_means(recomputed_states, pool_steps(recomputed_states))
        errors.append(compute_relative_error(stored_states, recomputed_states))
        report_fraction(len(errors) / len(cache))
    return errors
