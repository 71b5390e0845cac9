"""Derives the states that a cache must store from the methods that will read it."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from tsplat.tree import NO_STATES, Selection


def select_for_methods(methods: Sequence[str], n_layers: int) -> Selection:
    """Return the smallest selection that covers every variant of `methods`, for a model with `n_layers` layers.

    Raises:
        TsplatError: A method is unknown, or a custom reader cannot be built.
    """
    # The registry imports torch, which planning an extraction does not otherwise need.
    from tsplat_readers.registry import list_variants

    configs = [config for method in methods for _, _, config in list_variants(method)]
    selections = (config.get_required_selection(n_layers).resolve_layers(n_layers) for config in configs)
    return reduce(or_, selections, NO_STATES)


def can_pool_for_methods(methods: Sequence[str], n_layers: int) -> bool:
    """Return whether a cache that is pooled by step has all that `methods` read."""
    from tsplat_readers.registry import list_variants

    return all(config.can_read_pooled(n_layers) for method in methods for _, _, config in list_variants(method))
