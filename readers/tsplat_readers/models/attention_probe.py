"""`attention-probe`: a linear probe that learns how to weight the answer's tokens at one layer."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tsplat.cache.batch import Batch
from tsplat.tree import Selection
from tsplat_readers.learner import Learner, Step
from tsplat_readers.metric import get_candidate_labels
from tsplat_readers.models.kind import ScorerKind
from tsplat_readers.scorer import PlannedRead, map_batches, split_into_batches
from tsplat_readers.training.statistics import require_both_labels

_MIN_RELATIVE_VARIANCE = 1e-12
"""A dimension whose variance is below this fraction of its mean square is constant up to rounding, and is ignored."""


@dataclass(frozen=True, kw_only=True)
class AttentionProbeConfig:
    depth: float = 0.5
    """The layer that it reads, as a fraction of the model's layer count."""
    head_count: int = 8


class AttentionProbe(Learner):
    """Each head has a learned query, a position bias and a scalar value. The logit is the mean over heads, plus a bias.

    States are standardized with their training statistics, and the loss is binary cross-entropy.
    """

    is_pure = True

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, config: AttentionProbeConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config = config
        self.needs = Selection("answer", (min(int(config.depth * n_layers), n_layers - 1),))
        self.query = nn.Linear(width, config.head_count, bias=False)
        self.value = nn.Linear(width, config.head_count, bias=False)
        nn.init.zeros_(self.value.weight)
        self.position_slopes = nn.Parameter(torch.zeros(config.head_count))
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def _gather_answer_states(self, batch: Batch) -> tuple[torch.Tensor, list[int]]:
        """Return the [token, width] states of all answers in order, and each answer's token count."""
        spans = batch.trees.rows("answer")
        return batch.tokens(np.concatenate(spans), self.needs.layers)[:, 0], [len(rows) for rows in spans]

    def forward(self, batch: Batch) -> torch.Tensor:
        states, lengths = self._gather_answer_states(batch)
        states = (states - self.mean) * self.scale
        # Both are [candidate, token, head].
        attention_logits = nn.utils.rnn.pad_sequence(list(self.query(states).split(lengths)), True, -math.inf)
        values = nn.utils.rnn.pad_sequence(list(self.value(states).split(lengths)), True)
        positions = torch.arange(max(lengths), device=states.device)
        attention = (attention_logits + positions[:, None] * self.position_slopes).softmax(1)
        return (attention * values).sum(1).mean(1) + self.bias

    def begin_step(self, step: Step) -> None:
        """Before the first step, fit the standardization and set the bias to the log odds of a correct candidate."""
        if step.number:
            return
        require_both_labels(step.source.items)

        def sum_powers(batch: Batch) -> torch.Tensor:
            states = self._gather_answer_states(batch)[0].double()
            return torch.stack([torch.full_like(states[0], len(states)), states.sum(0), states.square().sum(0)])

        batches = split_into_batches(step.source, range(len(step.source.items)), self.needs, step.device)
        power_sums = torch.zeros(3, len(self.mean), dtype=torch.float64, device=step.device)
        for batch_power_sums in map_batches(sum_powers, step.source, batches, self.needs, step.device):
            power_sums += batch_power_sums
        mean, mean_square = power_sums[1:] / power_sums[0]
        variance = mean_square - mean.square()
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(variance > _MIN_RELATIVE_VARIANCE * mean_square, variance.rsqrt(), 0))
        correct_fraction = get_candidate_labels(step.source.items).mean()
        self.bias.fill_(math.log(correct_fraction / (1 - correct_fraction)))

    def loss(self, batch: Batch, step: Step) -> tuple[torch.Tensor, None]:
        loss = functional.binary_cross_entropy_with_logits(self(batch), batch.is_correct.float(), reduction="sum")
        return loss / step.n_candidates, None

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        return [PlannedRead("train", self.needs)] if 0 in epochs else []


KIND = ScorerKind(
    name="attention-probe",
    scorer_type=AttentionProbe,
    config_type=AttentionProbeConfig,
    methods={"attention-probe": {}},
)
