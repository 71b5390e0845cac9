"""Extraction: runs models over datasets, and caches their states."""
