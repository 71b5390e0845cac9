"""The linear probe: regularized logistic regression on the last token's state, at the best layer on validation data."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from tsplat.cache.batch import Batch, BatchSource
from tsplat.errors import TsplatError
from tsplat.tree import Selection
from tsplat_readers.metric import compute_validation_metric
from tsplat_readers.models.kind import ScorerKind
from tsplat_readers.models.pooling import PooledBatch, PooledChunks, PooledSelection, hold_chunks, split_layers
from tsplat_readers.scorer import LinearScorer, PlannedRead, TrainingSummary
from tsplat_readers.training.statistics import Moments, require_both_labels

_MAX_PASSES = 500
_LBFGS_HISTORY_SIZE = 10
_MIN_CURVATURE = 1e-3

Chunk = tuple[torch.Tensor, torch.Tensor]
"""[candidate, width] states, and [candidate] labels of 0 or 1."""


@dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    inverse_strength: float = 0.01
    """scikit-learn's `C`, on states scaled to unit variance."""


class Probe(LinearScorer):
    """`trainer.fit` fits one logistic regression for each layer, and keeps the best on the validation split."""

    layer: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    def __init__(self, config: ProbeConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config, self.n_layers = config, n_layers
        self.register_buffer("layer", torch.tensor(-1))
        self.register_buffer("weight", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("bias", torch.zeros((), dtype=torch.float64))
        self.val_accuracies: list[float] = []
        """Each layer's validation metric, set by `fit`."""

    @property
    def needs(self) -> Selection:  # type: ignore[override]
        """Every layer until it is fitted, and then the chosen one."""
        return Selection("last", tuple(range(self.n_layers)) if self.layer < 0 else (int(self.layer),))

    @property
    def layers(self) -> tuple[int, ...]:
        """The one layer that the fitted probe reads. Raises `TsplatError` before `fit`."""
        if self.layer < 0:
            raise TsplatError("This probe has no layer yet. Call `fit` first.")
        return (int(self.layer),)

    @property
    def directions(self) -> torch.Tensor:
        """[layer, width] in float32 on the CPU: the gradient of the score with respect to the last token's state."""
        return self.weight.to("cpu", torch.float32).expand(len(self.layers), -1)

    def forward(self, batch: Batch) -> torch.Tensor:
        return batch.last([int(self.layer)])[:, 0].double() @ self.weight + self.bias

    def fit(self, train: BatchSource, val: BatchSource, device: torch.device) -> Iterator[float]:
        """Fit every layer and keep the first with the best validation metric. Yield 1 / `n_layers` after each."""
        self.val_accuracies = []
        require_both_labels(train.items)
        for selection in split_layers(train, PooledSelection(("last",), tuple(range(self.n_layers)), len(self.weight))):
            with hold_chunks(train, selection, device) as chunks:
                layer_parameters = [self.fit_layer(_OneLayer(chunks, index)) for index in range(len(selection.layers))]
            weights = torch.stack([weight for weight, _ in layer_parameters])[..., None]
            chunk_scores = [
                chunk.pooled_states[:, 0].transpose(0, 1).double() @ weights
                for chunk in PooledChunks(val, selection, device)
            ]
            for layer, (weight, bias), layer_scores in zip(
                selection.layers, layer_parameters, torch.cat(chunk_scores, 1)[..., 0].cpu().numpy(), strict=True
            ):
                accuracy = compute_validation_metric(layer_scores, val.items)
                if accuracy > max(self.val_accuracies, default=-1):
                    self.layer, self.weight, self.bias = torch.tensor(layer), weight, bias
                self.val_accuracies.append(accuracy)
                yield 1 / self.n_layers

    def fit_layer(self, chunks: Iterable[Chunk]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one layer's [width] weight and scalar bias in float64. It may pass over `chunks` many times."""
        return fit_logistic(chunks, self.config.inverse_strength)

    def summarize_fit(self) -> TrainingSummary:
        history = [{"layer": layer, "val_accuracy": accuracy} for layer, accuracy in enumerate(self.val_accuracies)]
        layer = int(self.layer)
        return TrainingSummary(history, self.val_accuracies[layer], n_parameters=len(self.weight) + 1, layer=layer)

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        """Return one read of each split.

        This is a lower bound if `hold_chunks` cannot keep one layer in memory, since the solver then makes more passes.
        """
        return [PlannedRead("train", self.needs), PlannedRead("val", self.needs)]

    def estimate_trained_needs(self) -> Selection:
        return Selection("last", (self.n_layers // 2,))


KIND = ScorerKind(name="probe", scorer_type=Probe, config_type=ProbeConfig, methods={"probe": {}})


@dataclass(frozen=True)
class _OneLayer:
    batches: Iterable[PooledBatch]
    layer_index: int

    def __iter__(self) -> Iterator[Chunk]:
        return ((batch.pooled_states[:, 0, self.layer_index], batch.is_correct.float()) for batch in self.batches)


def fit_logistic(chunks: Iterable[Chunk], inverse_strength: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Minimize scikit-learn's objective on standardized states, and return the weight and bias for the raw ones.

    It passes over `chunks` many times, and holds one at a time.
    """
    moments, correct_count = Moments(), 0.0
    for states, labels in chunks:
        moments.add_rows(states)
        correct_count += float(labels.sum())
    candidate_count, mean, covariance = moments.row_count, moments.mean, moments.compute_covariance()
    correct_fraction = correct_count / candidate_count
    variance = covariance.diagonal()
    scale = torch.where(variance > 0, variance.rsqrt(), 0)
    penalty = 1 / (inverse_strength * candidate_count)
    label_variance = correct_fraction * (1 - correct_fraction)
    # Preconditioning by the initial Hessian reduces the number of passes about tenfold.
    hessian = label_variance * covariance * scale.outer(scale)
    hessian.diagonal().add_(max(penalty, _MIN_CURVATURE))
    cholesky_factor = torch.linalg.cholesky(hessian)
    prior_logit = math.log(correct_fraction / (1 - correct_fraction))

    def solve_triangular_system(triangular_matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(
            triangular_matrix, vector[:, None], upper=triangular_matrix is not cholesky_factor
        )[:, 0]

    def decode_parameters(point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the weight for standardized states, and the weight and bias for raw ones."""
        standardized_weight = solve_triangular_system(cholesky_factor.T, point[:-1])
        return (
            standardized_weight,
            standardized_weight * scale,
            prior_logit + point[-1] / label_variance**0.5 - (standardized_weight * scale) @ mean,
        )

    def compute_objective(point: torch.Tensor) -> tuple[float, torch.Tensor]:
        standardized_weight, weight, bias = decode_parameters(point)
        loss, d_weight, d_bias = 0.0, torch.zeros_like(weight), torch.zeros_like(bias)
        for states, labels in chunks:
            logits = (states @ weight.float()).double() + bias
            loss += float(functional.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum"))
            errors = (logits.sigmoid() - labels) / candidate_count
            d_weight += errors.float() @ states
            d_bias += errors.sum()
        d_standardized_weight = (d_weight - d_bias * mean) * scale + penalty * standardized_weight
        gradient = torch.cat(
            [solve_triangular_system(cholesky_factor, d_standardized_weight), d_bias[None] / label_variance**0.5]
        )
        return loss / candidate_count + penalty * float(standardized_weight @ standardized_weight) / 2, gradient

    solution = _minimize_objective(compute_objective, mean.new_zeros(len(mean) + 1))
    _, weight, bias = decode_parameters(solution)
    return weight, bias


def _minimize_objective(
    objective: Callable[[torch.Tensor], tuple[float, torch.Tensor]], initial_point: torch.Tensor
) -> torch.Tensor:
    from scipy.optimize import minimize

    def evaluate_point(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(torch.from_numpy(point).to(initial_point))
        return loss, gradient.cpu().numpy()

    options = {"maxfun": _MAX_PASSES, "maxcor": _LBFGS_HISTORY_SIZE, "gtol": 1e-4, "ftol": 0}
    result = minimize(evaluate_point, initial_point.cpu().numpy(), jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(result.x).to(initial_point)
