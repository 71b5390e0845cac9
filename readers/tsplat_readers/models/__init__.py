"""The detectors and the baselines."""
