"""Runs a frozen language model over token trees. Needs only torch and transformers."""

from tsplat.model.engine.forward import Engine
from tsplat.model.engine.loading import load_engine

__all__ = ["Engine", "load_engine"]
