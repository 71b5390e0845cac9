"""`ensemble`: a sum of ridge regressions on the states of several layers, plus the model's own likelihood.

Both components exclude what an answer's wording predicts, since that relation does not transfer between datasets.
A model's own answers are the exception: their wording and their likelihood are the model's, and not a dataset's.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tsplat.cache.batch import Batch, BatchSource
from tsplat.data.items import Item
from tsplat_readers.metric import compute_validation_metric, count_candidates, expand_samples, get_candidate_labels
from tsplat_readers.models.kind import ScorerKind
from tsplat_readers.models.pooling import (
    PooledBatch,
    PooledChunks,
    PooledSelection,
    Pooling,
    hold_chunks,
    pool_states,
)
from tsplat_readers.models.wording import build_wording, compute_likelihoods, select_wording_layer, solve_expectation
from tsplat_readers.scorer import LinearScorer, PlannedRead, TrainingSummary, collect_outputs
from tsplat_readers.training.calibration import Calibration
from tsplat_readers.training.ridge import RidgeRegression
from tsplat_readers.training.statistics import center_by_question, require_both_labels

_COMPONENTS = ("direction", "likelihood")
_POOLINGS: tuple[Pooling, ...] = ("unit-mean", "unit-last")
_LAYER_COUNT = 6
_PENALTIES = (1.0, 10.0, 100.0)
"""The ridge penalties that validation chooses from, as multiples of the mean eigenvalue of a correlation matrix."""
_MIN_DEVIATION = 1e-9
"""A component with a smaller standard deviation is constant up to rounding, and gets a weight of 0."""


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig:
    wording_penalty: float = 1.0
    """The ridge penalty of the label's regression on wording, as a multiple of width over degrees of freedom."""
    expectation_penalty: float = 0.1
    """The ridge penalty of the likelihood's regression on wording."""
    length_power: float = 0.5
    """The likelihood component is multiplied by the answer's token count to this power."""


class Ensemble(LinearScorer):
    """Fitted in closed form, one layer at a time. A candidate's score does not depend on the others."""

    direction_weights: torch.Tensor
    direction_bias: torch.Tensor
    expectation: torch.Tensor
    length_power: torch.Tensor
    component_weights: torch.Tensor

    def __init__(self, config: EnsembleConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config = config
        depths = np.linspace(n_layers // 3, n_layers * 5 // 6, _LAYER_COUNT)
        self._direction_selection = PooledSelection(_POOLINGS, tuple(sorted(set(map(round, depths)))), width)
        self._wording_selection = PooledSelection(("unit-mean",), (select_wording_layer(n_layers),), width)
        self.needs = self._direction_selection.needs | self._wording_selection.needs
        self.register_buffer("direction_weights", torch.zeros(len(_POOLINGS), len(self.layers), width))
        self.register_buffer("direction_bias", torch.zeros(()))
        self.register_buffer("expectation", torch.zeros(width + 2))
        self.register_buffer("length_power", torch.tensor(config.length_power))
        self.register_buffer("component_weights", torch.ones(len(_COMPONENTS)))
        self.calibration = Calibration(1)
        self._summary = TrainingSummary()

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that the `direction` component reads, in ascending order."""
        return self._direction_selection.layers

    @property
    def directions(self) -> torch.Tensor:
        """[layer, width] in float32 on the CPU.

        It is the gradient of the `direction` component for a shift of all of the answer's unit-length states.
        """
        return (self.direction_weights.sum(0) * self.component_weights[0]).cpu()

    def _extract_wording(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return [candidate, width + 2] wording regressors, [candidate] mean likelihoods and token counts."""
        likelihoods, lengths = compute_likelihoods(batch)
        return build_wording(pool_states(batch, self._wording_selection)[:, 0, 0], lengths), likelihoods, lengths

    def _score_likelihood(
        self, wording: torch.Tensor, likelihoods: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        return (likelihoods - wording @ self.expectation) * lengths**self.length_power

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.explain(batch)["score"]

    def explain(self, batch: Batch) -> dict[str, torch.Tensor]:
        pooled_states = pool_states(batch, self._direction_selection)
        direction_scores = pooled_states.flatten(1) @ self.direction_weights.flatten() + self.direction_bias
        likelihood_scores = self._score_likelihood(*self._extract_wording(batch))
        components = torch.stack([direction_scores, likelihood_scores], 1) * self.component_weights
        scores = components.sum(1)
        outputs = {"score": scores, "p_correct": self.calibration(scores[:, None])}
        return outputs | dict(zip(_COMPONENTS, components.T, strict=True))

    def fit(self, train: BatchSource, val: BatchSource, device: torch.device) -> Iterator[float]:
        """Fit the regressions on `train`, and the penalty, weights and probabilities on `val`.

        Raises:
            TsplatError: A split's candidates all have one label.
        """
        require_both_labels(train.items)
        require_both_labels(val.items, "validation")
        self.to(device)
        if train.items[0].samples:
            self.length_power.zero_()
            label_coefficients = torch.zeros_like(self.expectation)
            residuals = torch.from_numpy(get_candidate_labels(train.items)).to(self.expectation)
        else:
            with hold_chunks(train, self._wording_selection, device) as chunks:
                label_coefficients = self._fit_wording(chunks, _count_degrees_of_freedom(train.items))
                residuals = torch.cat([self._compute_label_residuals(chunk, label_coefficients) for chunk in chunks])
        yield 1 / (len(self.layers) + 1)

        layer_weights, biases = [], torch.zeros(len(_PENALTIES), device=device)
        for layer in self.layers:
            selection = replace(self._direction_selection, layers=(layer,))
            weights, layer_biases = _fit_layer(PooledChunks(train, selection, device), residuals)
            layer_weights.append(weights)
            biases += layer_biases
            yield 1 / (len(self.layers) + 1)
        self._fit_combination(val, torch.stack(layer_weights, 1), biases, label_coefficients, device)

    def _fit_wording(self, chunks: Iterable[PooledBatch], degrees_of_freedom: int) -> torch.Tensor:
        """Set `expectation`, and return the [width + 2] coefficients of the label's regression on wording."""
        regression = RidgeRegression()
        cross_product_sum = torch.zeros_like(self.expectation, dtype=torch.float64)
        outer_product_sum = cross_product_sum.outer(cross_product_sum)
        for chunk in chunks:
            wording, likelihoods, _ = self._extract_wording(chunk)
            regression.add_rows(center_by_question(wording, chunk), center_by_question(chunk.is_correct.float(), chunk))
            outer_product_sum.addmm_(wording.T.double(), wording.double())
            cross_product_sum += likelihoods.double() @ wording.double()
        self.expectation.copy_(solve_expectation(outer_product_sum, cross_product_sum, self.config.expectation_penalty))
        # With a fixed penalty, a wider model's wording would fit more of the labels' noise.
        penalty = self.config.wording_penalty * self._wording_selection.width / degrees_of_freedom
        return regression.solve_coefficients([penalty])[:, 0]

    def _compute_label_residuals(self, batch: Batch, label_coefficients: torch.Tensor) -> torch.Tensor:
        """Return [candidate] labels less their prediction from wording, centered within each question."""
        wording, _, _ = self._extract_wording(batch)
        return center_by_question(batch.is_correct.float() - wording @ label_coefficients, batch)

    def _fit_combination(
        self,
        val: BatchSource,
        weights: torch.Tensor,
        biases: torch.Tensor,
        label_coefficients: torch.Tensor,
        device: torch.device,
    ) -> None:
        """Choose among the [pooling, layer, width, penalty] `weights`, then weight and calibrate the components."""

        def compute_components(batch: Batch) -> dict[str, torch.Tensor]:
            direction_scores = pool_states(batch, self._direction_selection).flatten(1) @ weights.flatten(0, 2) + biases
            components = torch.column_stack([direction_scores, self._score_likelihood(*self._extract_wording(batch))])
            return {
                "components": components,
                "deviations": center_by_question(components, batch),
                "residuals": self._compute_label_residuals(batch, label_coefficients),
            }

        (outputs,) = collect_outputs([compute_components], val, self.needs, device)
        standardized_components, scales = _standardize_columns(outputs["deviations"])
        standardized_residuals, _ = _standardize_columns(outputs["residuals"])
        correlations = standardized_residuals @ standardized_components / len(standardized_residuals)
        standard_error = _count_degrees_of_freedom(val.items) ** -0.5
        # The one-standard-error rule. Stronger penalties transfer better than the donor's own items suggest.
        penalty_index = np.flatnonzero(correlations[:-1] >= correlations[:-1].max() - standard_error)[-1]
        columns = [penalty_index, -1]
        relative_weights = _fit_positive_weights(
            standardized_components[:, columns], correlations[columns], standard_error
        )
        component_weights = relative_weights * scales[columns]

        self.direction_weights.copy_(weights[..., penalty_index])
        self.direction_bias.copy_(biases[penalty_index])
        self.component_weights.copy_(torch.from_numpy(component_weights))
        scores = outputs["components"][:, columns] @ component_weights
        self.calibration.fit_increasing(*expand_samples(val.items, scores))
        history_entry = {
            "penalty": _PENALTIES[penalty_index],
            "direction_correlation": float(correlations[penalty_index]),
            "likelihood_correlation": float(correlations[-1]),
            "likelihood_weight": float(relative_weights[1]),
        }
        self._summary = TrainingSummary(
            history=[history_entry],
            val_accuracy=compute_validation_metric(scores, val.items),
            n_parameters=sum(tensor.numel() for tensor in self.buffers()),
        )

    def summarize_fit(self) -> TrainingSummary:
        return self._summary

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        """Return one read of each layer. The wording layer is read twice if `hold_chunks` cannot keep it in memory."""
        return [
            PlannedRead("train", self._wording_selection.needs),
            PlannedRead("train", self._direction_selection.needs),
            PlannedRead("val", self.needs),
        ]


KIND = ScorerKind(
    name="ensemble", scorer_type=Ensemble, config_type=EnsembleConfig, methods={"ensemble": {}}, is_pooled=True
)


def _fit_layer(chunks: PooledChunks, residuals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Regress the [candidate] `residuals` on each of one layer's poolings separately, in one pass over `chunks`.

    Returns:
        [pooling, width, penalty] weights, and [penalty] biases that give their summed predictions a mean of 0.
    """
    selection = chunks.selection
    regressions = [RidgeRegression() for _ in selection.poolings]
    offset = 0
    for chunk in chunks:
        features = chunk.pooled_states[:, :, 0]
        for index, regression in enumerate(regressions):
            regression.add_rows(features[:, index], residuals[offset : offset + len(features)])
        offset += len(features)
    weights = torch.cat([regression.solve_coefficients(_PENALTIES) for regression in regressions])
    means = torch.cat([regression.feature_mean for regression in regressions])
    return weights.view(len(selection.poolings), selection.width, -1), -means @ weights


def _count_degrees_of_freedom(items: Sequence[Item]) -> int:
    """Return the number of candidates, less the number of means that centering removes."""
    return int(count_candidates(items).sum()) - (len(items) if items[0].is_multiple_choice else 1)


def _standardize_columns(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return [row, ...] `values` at mean 0 and variance 1, and each column's scale, which is 0 if it is constant."""
    deviations = values.std(0)
    scales = (deviations > _MIN_DEVIATION) / np.maximum(deviations, _MIN_DEVIATION)
    return (values - values.mean(0)) * scales, scales


def _fit_positive_weights(components: np.ndarray, correlations: np.ndarray, standard_error: float) -> np.ndarray:
    """Return [component] weights that are positive and sum to 1, from a linear regression on the components.

    Each coefficient is replaced by its posterior mean given that it is positive. That leaves a precise positive
    estimate unchanged, and makes estimates that are mostly noise about equal.

    Args:
        components: [candidate, component] standardized scores.
        correlations: [component] their correlations with the regression's target.
        standard_error: The standard error of a correlation.
    """
    # The ridge term, a standard normal prior, keeps the matrix invertible for a validation split of one item.
    ridge_term = standard_error**2 * np.eye(len(correlations))
    inverse_matrix = np.linalg.inv(components.T @ components / len(components) + ridge_term)
    coefficients = inverse_matrix @ correlations
    coefficient_errors = standard_error * np.sqrt(inverse_matrix.diagonal())
    z_scores = torch.from_numpy(coefficients / coefficient_errors)
    inverse_mills_ratios = math.sqrt(2 / math.pi) / torch.special.erfcx(-z_scores / math.sqrt(2)).numpy()
    weights = coefficients + coefficient_errors * inverse_mills_ratios
    return weights / weights.sum()
