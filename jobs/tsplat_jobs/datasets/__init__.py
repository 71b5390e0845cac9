"""Adds datasets to the catalog, and audits them."""
