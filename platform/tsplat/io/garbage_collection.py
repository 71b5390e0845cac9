"""The garbage collector's setting in the processes that tsplat owns: the command and Ray's workers."""

import gc

_ALLOCATION_THRESHOLD = 100_000


def reduce_collection_frequency() -> None:
    """Raise the youngest generation's threshold. At the default, collections take a fifth of torch's import time."""
    gc.set_threshold(_ALLOCATION_THRESHOLD)
