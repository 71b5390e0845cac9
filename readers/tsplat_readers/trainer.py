"""Trains one scorer in this process, streaming from the cache."""

from tsplat.cache.batch import BatchSource
from tsplat_readers.learner import TrainingConfig
from tsplat_readers.scorer import Scorer, get_default_device
from tsplat_readers.training.group import GroupMember, RunGroup


def fit[Reader: Scorer](
    reader: Reader, train: BatchSource, val: BatchSource, recipe: TrainingConfig | None = None, seed: int = 0
) -> Reader:
    """Train and calibrate `reader` in place, as a group of one run. Torch's global random state does not change.

    Args:
        reader: A `Learner`, a probe, or any other scorer.
        train: The training split, such as a cache from `Workspace.activations`.
        val: The split that selects the epoch or the layer, and calibrates the probabilities.
        recipe: A learner's optimizer settings. None means the paper's.
        seed: Determines the order of the items and dropout, but not the initial weights.

    Returns:
        `reader`, in evaluation mode, on the GPU if there is one.

    Raises:
        TsplatError: The cache lacks the states that `reader` needs, a shard is corrupt, or the loss is not finite.
    """
    member = GroupMember(reader)
    RunGroup(train, val, recipe or TrainingConfig(), seed, get_default_device()).train_members([member])
    if member.error is not None:
        raise member.error
    return reader
