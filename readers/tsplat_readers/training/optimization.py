"""One learner's state during gradient descent: its optimizer, history, best weights and checkpoint."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.optim.adam import adam

from tsplat.cache.batch import Batch
from tsplat.errors import TsplatError
from tsplat_readers.learner import Learner, Step, TrainingConfig
from tsplat_readers.scorer import TrainingSummary

Checkpoint = Mapping[str, torch.Tensor]


class BatchGradients(NamedTuple):
    loss: torch.Tensor
    """A scalar on the device. Reading it for each batch would synchronize the host with a GPU."""
    gradients: tuple[torch.Tensor, ...]
    """One for each trainable parameter."""
    auxiliary_output: Any
    """The value that `Learner.loss` returned for `end_step`."""


class Optimization:
    """Adam on a cosine schedule. It reads no data: `RunGroup` supplies the steps and the batches."""

    def __init__(self, learner: Learner, config: TrainingConfig, device: torch.device) -> None:
        self.learner = learner.to(device)
        self.config = config
        self.history: list[dict[str, float]] = []
        """For each finished epoch: its loss, its validation metric and the means of the metrics of `end_step`."""
        self._parameters = [parameter for parameter in learner.parameters() if parameter.requires_grad]
        self._adam_states = [
            {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self._parameters
        ]
        self._best_weights: dict[str, torch.Tensor] = {}
        self._batch_losses: list[torch.Tensor] = []
        self._auxiliary_outputs: list[Any] = []
        self._epoch_loss = 0.0
        self._step_metrics: list[dict[str, float]] = []

    @property
    def best_epoch(self) -> int:
        """The index of the first epoch with the highest validation metric."""
        return int(np.argmax([epoch["val_accuracy"] for epoch in self.history]))

    @property
    def step_loss(self) -> float:
        """The sum over the current step's batches so far. It waits for a GPU."""
        return sum(loss.item() for loss in self._batch_losses)

    def begin_step(self, step: Step) -> None:
        """Run the learner's hook, and clear the gradients."""
        with torch.no_grad():
            self.learner.begin_step(step)
        for parameter in self._parameters:
            parameter.grad = None
        self._batch_losses = []
        self._auxiliary_outputs = []

    def compute_gradients(self, step: Step, batch: Batch) -> BatchGradients:
        """Return one batch's loss and gradients without storing them, so that threads may call it concurrently."""
        loss, auxiliary_output = self.learner.loss(batch, step)
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return BatchGradients(loss.detach(), gradients, auxiliary_output)

    def accumulate_gradients(self, result: BatchGradients) -> None:
        """Add one batch's gradients to the parameters'. Call it in batch order, since order affects rounding."""
        for parameter, gradient in zip(self._parameters, result.gradients, strict=True):
            if parameter.grad is None:
                # Autograd returns one tensor for both of the LSTM's biases, so it must be copied.
                parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
            else:
                parameter.grad += gradient
        self._batch_losses.append(result.loss)
        if result.auxiliary_output is not None:
            self._auxiliary_outputs.append(result.auxiliary_output)

    def end_step(self, step: Step, steps_per_epoch: int) -> None:
        """Update the weights, and run the learner's hook. Raises `TsplatError` if the loss is not finite."""
        step_loss = self.step_loss
        if not math.isfinite(step_loss):
            raise TsplatError(f"Training diverged: the loss is {step_loss} at step {step.number}.")
        torch.nn.utils.clip_grad_norm_(self._parameters, self.config.max_gradient_norm)
        cosine_factor = (1 + math.cos(math.pi * step.number / (self.config.epochs * steps_per_epoch))) / 2
        self._update_weights(self.config.learning_rate * cosine_factor)
        self._step_metrics.append(self.learner.end_step(step, self._auxiliary_outputs))
        self._epoch_loss += step_loss * len(step.indices)

    @torch.no_grad()
    def _update_weights(self, learning_rate: float) -> None:
        """Take one step of `torch.optim.Adam` with its defaults. That class imports TorchDynamo, which takes 1.5 s."""
        adam(
            params=list(self._parameters),
            grads=[cast(torch.Tensor, parameter.grad) for parameter in self._parameters],
            exp_avgs=[state["exp_avg"] for state in self._adam_states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in self._adam_states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in self._adam_states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def end_epoch(self, item_count: int, val_accuracy: float) -> None:
        """Append the epoch to `history`, and copy the weights if it is the best so far."""
        entry = {"loss": self._epoch_loss / item_count, "val_accuracy": val_accuracy}
        # The last step may have too few candidates for a representative codebook perplexity.
        full_step_metrics = self._step_metrics[:-1] or self._step_metrics
        for name in full_step_metrics[0]:
            entry[name] = float(np.mean([metrics[name] for metrics in full_step_metrics]))
        self.history.append(entry)
        self._epoch_loss = 0.0
        self._step_metrics = []
        if self.best_epoch == len(self.history) - 1:
            self._best_weights = {name: value.clone() for name, value in self.learner.state_dict().items()}

    def restore_best_epoch(self) -> TrainingSummary:
        """Load the best epoch's weights into the learner, and return the summary of training."""
        self.learner.load_state_dict(self._best_weights)
        best_entry = self.history[self.best_epoch]
        return TrainingSummary(
            history=self.history,
            val_accuracy=best_entry["val_accuracy"],
            n_parameters=sum(parameter.numel() for parameter in self.learner.parameters()),
            best_epoch=self.best_epoch + 1,
            perplexity=best_entry.get("perplexity"),
        )

    def create_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume training. The tensors are not copies, and the keys are a stored format."""
        return {
            "history": torch.tensor(list(json.dumps(self.history).encode()), dtype=torch.uint8),
            **{f"now/{name}": value for name, value in self.learner.state_dict().items()},
            **{f"best/{name}": value for name, value in self._best_weights.items()},
            **{
                f"adam{index}/{name}": value
                for index, state in enumerate(self._adam_states)
                for name, value in state.items()
            },
        }

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the training state from the result of `create_checkpoint`."""
        self.history = decode_history(checkpoint)
        self.learner.load_state_dict(_select_prefix(checkpoint, "now/"))
        self._best_weights = _select_prefix(checkpoint, "best/")
        for index, state in enumerate(self._adam_states):
            for name, value in state.items():
                value.copy_(checkpoint[f"adam{index}/{name}"])


def decode_history(checkpoint: Checkpoint) -> list[dict[str, float]]:
    """Return the metrics of each epoch that `checkpoint` has finished."""
    return json.loads(bytes(checkpoint["history"].tolist()))


def _select_prefix(checkpoint: Checkpoint, prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): value for name, value in checkpoint.items() if name.startswith(prefix)}
