"""Detectors and baselines that select the correct answer from residual states."""
