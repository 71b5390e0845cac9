"""A reference implementation of the detector's training step on an unmodified `nn.LSTM`."""

from collections.abc import Iterable

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from tsplat.cache.batch import Batch
from tsplat_readers.learner import Step, pairwise_loss
from tsplat_readers.models.three_stream import Detector


def compute_plain_gradients(detector: Detector, step: Step, batches: Iterable[Batch]) -> None:
    """Set the parameters' gradients. Sequences are packed on a GPU; on a CPU packing is over ten times slower."""
    detector.zero_grad()
    for batch in batches:
        displacements = (batch.states[path].float().diff(dim=1) for path in batch.paths())
        sequences = [detector.motion.standardizer(sequence).flatten(0, 1) for sequence in displacements]
        if step.device.type == "cpu":
            motion_embeddings = torch.stack(
                [detector.motion.lstm(sequence)[1][0][2:].flatten() for sequence in sequences]
            )
        else:
            final_states = detector.motion.lstm(pack_sequence(sequences, enforce_sorted=False))[1][0]
            motion_embeddings = torch.cat([final_states[2], final_states[3]], 1)
        entries, codes = detector.region(batch)
        logits = detector.head([motion_embeddings, detector.direction(batch), entries])
        commitment_loss = functional.mse_loss(codes, entries.detach()) * len(codes) / step.n_candidates
        (pairwise_loss(logits, batch) / len(step.indices) + step.recipe.commitment * commitment_loss).backward()
