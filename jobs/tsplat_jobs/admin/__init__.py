"""Inspects, verifies and cleans a workspace."""
