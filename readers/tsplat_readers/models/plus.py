"""`three-stream-plus`: the sum of a linear reader of the answer's direction and the model's own likelihood.

The two components are fitted separately and weighted equally. Joint fitting learns how well likelihood predicts the
donor's labels, which does not transfer to other datasets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tsplat.cache.batch import Batch, BatchSource
from tsplat_readers.learner import Step, pairwise_loss
from tsplat_readers.metric import expand_samples, get_candidate_labels
from tsplat_readers.models.kind import ScorerKind
from tsplat_readers.models.location import select_layers
from tsplat_readers.models.pooling import PooledSelection, pool_states
from tsplat_readers.models.wording import build_wording, compute_likelihoods, select_wording_layer, solve_expectation
from tsplat_readers.scorer import LinearScorer, PlannedRead
from tsplat_readers.training.calibration import Calibration
from tsplat_readers.training.pooled_memory import PooledLearner, map_pooled_batches
from tsplat_readers.training.statistics import center_by_question

_COMPONENTS = ("direction", "likelihood")
_VARIANCE_WINDOW_ITEMS = 256
"""The approximate number of recent items in a component's running variance."""
_SHORT_EPOCH_STEPS = 15
"""With at most this many steps an epoch, the running variance lags the weights, so each epoch recomputes it."""
_EPSILON = 1e-12


@dataclass(frozen=True, kw_only=True)
class PlusConfig:
    window: str = "middle"
    penalty: float = 10.0
    """The L2 coefficient of the direction's weights. It is divided by the number of training items."""
    expectation_penalty: float = 0.1
    length_power: float = 0.5
    """The likelihood component is multiplied by the answer's token count to this power."""


class Plus(PooledLearner, LinearScorer):
    """Sums two component scores, each scaled to unit variance among a training question's answers."""

    is_pure = True

    centre: torch.Tensor
    scale: torch.Tensor
    expectation: torch.Tensor
    variances: torch.Tensor

    def __init__(self, config: PlusConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config, self.width = config, width
        self._direction_layers = select_layers(config.window, n_layers)
        layers = (select_wording_layer(n_layers), *self._direction_layers)
        self.pooled_needs = PooledSelection(("unit-mean",), layers, width)
        self.needs = self.pooled_needs.needs
        feature_count = len(self._direction_layers) * width
        self.direction = nn.Linear(feature_count, 1)
        nn.init.zeros_(self.direction.weight)
        self.calibration = Calibration(len(_COMPONENTS))
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("expectation", torch.zeros(width + 2))
        self.register_buffer("variances", torch.ones(len(_COMPONENTS)))

    @property
    def layers(self) -> tuple[int, ...]:
        """The distinct layers that the `direction` component reads, in ascending order."""
        return tuple(sorted(set(self._direction_layers)))

    @property
    def directions(self) -> torch.Tensor:
        """[layer, width] in float32 on the CPU, with standardization folded in.

        Up to a constant, the `direction` component is the sum over `layers` of the dot product of this vector with
        the mean of the answer's unit-length states.
        """
        weights = self.direction.weight[0].detach() * self.scale * (self.variances[0] + _EPSILON).rsqrt()
        # A shallow model repeats layers among the six depths.
        rows = torch.tensor([self.layers.index(layer) for layer in self._direction_layers])
        return torch.zeros(len(self.layers), self.width).index_add(0, rows, weights.view(-1, self.width).cpu())

    def _extract_features(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return [candidate, 6 width] directions, [candidate, width + 2] wording, mean likelihoods and token counts."""
        pooled_states = pool_states(batch, self.pooled_needs)[:, 0]
        likelihoods, lengths = compute_likelihoods(batch)
        return pooled_states[:, 1:].flatten(1), build_wording(pooled_states[:, 0], lengths), likelihoods, lengths

    def _compute_components(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return [candidate, component] scores, without and with the likelihood's length weighting."""
        directions, wording, likelihoods, lengths = self._extract_features(batch)
        direction_scores = self.direction((directions - self.centre) * self.scale)[:, 0]
        likelihood_residuals = likelihoods - wording @ self.expectation
        weighted_residuals = likelihood_residuals * lengths**self.config.length_power
        return torch.stack([direction_scores, likelihood_residuals], 1), torch.stack(
            [direction_scores, weighted_residuals], 1
        )

    def embed(self, batch: Batch) -> tuple[dict[str, torch.Tensor], None]:
        """Return the [candidate, component] scores before scaling."""
        return {"three-stream-plus": self._compute_components(batch)[1]}, None

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.explain(batch)["score"]

    def explain(self, batch: Batch) -> dict[str, torch.Tensor]:
        unweighted_components, weighted_components = self._compute_components(batch)
        components = weighted_components * (self.variances + _EPSILON).rsqrt()
        outputs = {"score": components.sum(1), "p_correct": self.calibration(unweighted_components)}
        return outputs | dict(zip(_COMPONENTS, components.T, strict=True))

    def begin_step(self, step: Step) -> None:
        """Before the first step, fit the feature standardization and the regression of likelihood on wording."""
        if step.number:
            return

        def sum_statistics(batch: Batch) -> list[torch.Tensor]:
            directions, wording, likelihoods, _ = (tensor.double() for tensor in self._extract_features(batch))
            return [directions.sum(0), directions.square().sum(0), wording.T @ wording, likelihoods @ wording]

        batch_statistics = map_pooled_batches(sum_statistics, step.source, self.pooled_needs, step.device)
        direction_sum, squared_direction_sum, outer_product_sum, cross_product_sum = accumulators = next(
            batch_statistics
        )
        for statistics in batch_statistics:
            for accumulator, tensor in zip(accumulators, statistics, strict=True):
                accumulator += tensor
        candidate_count = outer_product_sum[-1, -1].item()
        variance = squared_direction_sum / candidate_count - (direction_sum / candidate_count).square()
        self.centre.copy_(direction_sum / candidate_count)
        self.scale.copy_(torch.where(variance > _EPSILON, (variance * len(variance)).rsqrt(), 0))
        self.expectation.copy_(solve_expectation(outer_product_sum, cross_product_sum, self.config.expectation_penalty))
        correct_count = get_candidate_labels(step.source.items).sum()
        self.direction.bias.fill_(np.log(correct_count / (candidate_count - correct_count)))

    def loss(self, batch: Batch, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        _, components = self._compute_components(batch)
        logits = components[:, 0]
        # The pointwise term determines each question's offset, which a pairwise loss does not constrain.
        loss = functional.binary_cross_entropy_with_logits(logits, batch.is_correct.float(), reduction="sum")
        penalty = self.config.penalty / len(step.source.items) * self.direction.weight.square().sum()
        loss = loss / step.n_candidates + penalty * len(batch) / len(step.indices)
        loss = loss + pairwise_loss(logits, batch) / len(step.indices)
        return loss, center_by_question(components.detach(), batch)

    def end_step(self, step: Step, auxiliary_outputs: list[torch.Tensor]) -> dict[str, float]:
        """Update each component's variance among a multiple-choice question's answers, or else among all."""
        window_items = min(_VARIANCE_WINDOW_ITEMS, len(step.indices) + step.number * step.recipe.step_items)
        self.variances.lerp_(
            torch.cat(auxiliary_outputs).var(0, correction=0), min(1, len(step.indices) / window_items)
        )
        n_steps = math.ceil(len(step.source.items) / step.recipe.step_items)
        if n_steps <= _SHORT_EPOCH_STEPS and (step.number + 1) % n_steps == 0:
            deviations = self._collect_components(self._compute_deviations, step.source, step.device)
            self.variances.copy_(torch.from_numpy(deviations.var(0)))
        return {}

    def _compute_deviations(self, batch: Batch) -> torch.Tensor:
        return center_by_question(self._compute_components(batch)[1], batch)

    def _collect_components(
        self, function: Callable[[Batch], torch.Tensor], source: BatchSource, device: torch.device
    ) -> np.ndarray:
        """Return the [candidate, component] results of `function` over all of `source`, in float64."""
        batch_components = map_pooled_batches(torch.no_grad()(function), source, self.pooled_needs, device)
        return torch.cat(list(batch_components)).cpu().double().numpy()

    def calibrate(self, val: BatchSource, device: torch.device) -> None:
        """Center the `direction` component on the training split, then fit `p_correct` on `val`."""
        # The features are centered, so the bias is the component's training mean. Only the pointwise loss needs it.
        nn.init.zeros_(self.direction.bias)
        components = self._collect_components(lambda batch: self._compute_components(batch)[0], val, device)
        self.calibration.fit(*expand_samples(val.items, components))

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        """Return the reads that it makes of a split whose pooled states exceed the memory budget."""
        reads = [PlannedRead("val", self.needs)]
        if 0 in epochs:
            reads.append(PlannedRead("train", self.needs))
        if step_count <= _SHORT_EPOCH_STEPS:
            reads.append(PlannedRead("train", self.needs, len(epochs)))
        return reads


KIND = ScorerKind(
    name="plus",
    scorer_type=Plus,
    config_type=PlusConfig,
    methods={"three-stream-plus": {}},
    algorithm_version=2,
    is_pooled=True,
)
