"""Resolves language models, builds their prompts and runs them."""
