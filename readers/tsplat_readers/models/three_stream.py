"""The paper's detector: any of the three streams under one head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from tsplat.cache.batch import Batch
from tsplat.errors import TsplatError
from tsplat.tree import NO_STATES, Selection, Tokens
from tsplat_readers.learner import Learner, Step, pairwise_loss, require_pairs
from tsplat_readers.metric import count_candidates
from tsplat_readers.models.heads import HEADS, LateFusion
from tsplat_readers.models.kind import ScorerKind
from tsplat_readers.models.location import DirectionReader, RegionReader, select_layers
from tsplat_readers.models.motion import MotionReader
from tsplat_readers.scorer import PlannedRead, map_batches, prefetch_batches

STREAMS = ("motion", "direction", "region")


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    streams: Sequence[str] = STREAMS
    hidden: int = 128
    """The LSTM's and the head's size. The location streams' sizes scale with it."""
    window: str = "default"
    """The layers that the location streams read: "default", "early", "middle", "late" or "all"."""
    n_codes: int = 128
    unit_displacements: bool = False
    unit_states: bool = True
    fusion: str = "concatenation"
    """One of `HEADS`. With "injection", the LSTM also gets the location embeddings at every step."""
    displacement_norm: float | None = 4.0
    """The root mean square norm of each layer's displacements after standardization. None leaves them unscaled."""


class _Encoding(NamedTuple):
    embeddings: dict[str, torch.Tensor]
    """[candidate, size] for each stream."""
    codes: torch.Tensor | None
    """The region reader's unquantized [candidate, size] codes."""
    gate_saturation: torch.Tensor | None
    """The fraction of the motion reader's gates that its input saturates."""


class Detector(Learner):
    """Embeds each candidate with the configured streams, and maps the embeddings to a logit."""

    is_pure = True

    def __init__(self, config: DetectorConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config = config
        streams, hidden, unit_states = config.streams, config.hidden, config.unit_states
        depths = select_layers(config.window, n_layers)
        if "motion" in streams and n_layers < 2:
            raise TsplatError("The motion reader needs a model with at least 2 layers.")
        self.motion = MotionReader(n_layers, width, hidden, config.unit_displacements) if "motion" in streams else None
        self.direction = DirectionReader(width, depths, hidden, unit_states) if "direction" in streams else None
        self.region = RegionReader(width, depths, hidden, unit_states, config.n_codes) if "region" in streams else None
        sizes = [reader.size for reader in (self.motion, self.direction, self.region) if reader]
        self.head = HEADS[config.fusion](sizes, hidden)
        self.injection = nn.Linear(sum(sizes[1:]), 8 * hidden, bias=False) if config.fusion == "injection" else None
        tokens: Tokens = "all" if self.motion else "answer" if self.direction else "last"
        self.needs = Selection(tokens, tuple(range(n_layers) if self.motion else sorted(set(depths))))

    def embed(self, batch: Batch) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
        """Return each stream's embedding and the region reader's unquantized codes, all [candidate, size]."""
        encoding = self._encode_batch(batch)
        return encoding.embeddings, encoding.codes

    def _encode_batch(self, batch: Batch) -> _Encoding:
        embeddings, codes, gate_saturation = {}, None, None
        if self.direction:
            embeddings["direction"] = self.direction(batch)
        if self.region:
            embeddings["region"], codes = self.region(batch)
        if self.motion:
            injected_gates = self.injection(torch.cat(list(embeddings.values()), 1)) if self.injection else None
            motion_embedding, gate_saturation = self.motion(batch, injected_gates)
            embeddings = {"motion": motion_embedding} | embeddings
        return _Encoding(embeddings, codes, gate_saturation)

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.explain(batch)["score"]

    def explain(self, batch: Batch) -> dict[str, torch.Tensor]:
        embeddings, codes = self.embed(batch)
        outputs = {"score": self.head(list(embeddings.values()))}
        if self.region and codes is not None:
            outputs["code"] = self.region.codebook.find_nearest(codes)
        if isinstance(self.head, LateFusion):
            outputs |= dict(zip(embeddings, self.head.compute_stream_logits(list(embeddings.values())).T, strict=True))
        return outputs

    def begin_step(self, step: Step) -> None:
        if self.motion and self.config.displacement_norm and step.number == 0:
            # Answer tokens exclude a sequence's first token, whose displacements would dominate the variance.
            selection = Selection("answer", self.needs.layers)
            batches = prefetch_batches(step.source, step.batches(selection), selection, step.device)
            self.motion.fit_standardizer(batches, self.config.displacement_norm)
        if self.region and step.number == 0:
            first_codes = self.region.compute_codes(step.read(Selection("last", self.needs.layers)))
            self.region.codebook.initialize_entries(first_codes, step.rng)
        if isinstance(self.head, LateFusion):
            self._compute_step_statistics(step, self.head)

    def _compute_step_statistics(self, step: Step, head: LateFusion) -> None:
        """Compute the stream logits' mean and variance over the step, and the loss's gradient in that variance.

        This takes a separate pass, since a whole step's activations do not fit in memory.
        """

        @torch.no_grad()
        def compute_logits(batch: Batch) -> torch.Tensor:
            embeddings, _ = self.embed(batch)
            return head.compute_stream_logits(list(embeddings.values()))

        batches = step.batches(self.needs)
        logits = torch.cat(list(map_batches(compute_logits, step.source, batches, self.needs, step.device)))
        variance, mean = torch.var_mean(logits, 0, correction=0)
        head.update_statistics(mean, variance, step.number)
        with torch.enable_grad():
            loss = pairwise_loss(head.fuse_logits(logits, mean, variance.requires_grad_()), step.read(NO_STATES))
            (variance_gradient,) = torch.autograd.grad(loss / len(step.indices), variance)
        self._step_statistics = (mean, variance.detach(), variance_gradient)

    def loss(self, batch: Batch, step: Step) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        require_pairs(step.source.items)
        embeddings, codes, gate_saturation = self._encode_batch(batch)
        if isinstance(self.head, LateFusion):
            mean, variance, variance_gradient = self._step_statistics
            stream_logits = self.head.compute_stream_logits(list(embeddings.values()))
            logits = self.head.fuse_logits(stream_logits, mean, variance)
            # This term has the value 0, and supplies the gradient that flows through the variance.
            variance_term = (stream_logits - mean).square().sum(0) @ variance_gradient / step.n_candidates
            loss = pairwise_loss(logits, batch) / len(step.indices) + variance_term - variance_term.detach()
        else:
            logits = self.head(list(embeddings.values()))
            loss = pairwise_loss(logits, batch) / len(step.indices)
        # The metrics are this batch's terms of means over the step's items.
        outputs = {"train_accuracy": _count_correct_items(logits.detach(), batch) / len(step.indices)}
        if gate_saturation is not None:
            outputs["gate_saturation"] = gate_saturation * len(batch) / len(step.indices)
        if self.region and codes is not None:
            codebook = self.region.codebook
            distances = (codes - codebook.entries[codebook.find_nearest(codes)]).square().mean(1)
            loss = loss + step.recipe.commitment * distances.sum() / step.n_candidates
            outputs["codes"] = codes.detach()
        return loss, outputs

    def end_step(self, step: Step, auxiliary_outputs: list[dict[str, torch.Tensor]]) -> dict[str, float]:
        metrics = {
            name: torch.stack([outputs[name] for outputs in auxiliary_outputs]).sum().item()
            for name in auxiliary_outputs[0]
            if name != "codes"
        }
        if self.region:
            codes = torch.cat([outputs["codes"] for outputs in auxiliary_outputs])
            metrics["perplexity"] = self.region.codebook.compute_perplexity(codes)
            self.region.codebook.update_entries(codes, step.recipe.codebook_decay, step.rng)
        return metrics

    def plan_reads(self, step_count: int, epochs: range) -> list[PlannedRead]:
        reads = []
        if self.motion and self.config.displacement_norm and 0 in epochs:
            reads.append(PlannedRead("train", Selection("answer", self.needs.layers), 1 / step_count))
        if self.region and 0 in epochs:
            reads.append(PlannedRead("train", Selection("last", self.needs.layers), 1 / step_count))
        if isinstance(self.head, LateFusion):
            reads.append(PlannedRead("train", self.needs, len(epochs)))
        return reads


def _count_correct_items(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the number of items in which a correct candidate's logit exceeds every incorrect one's."""
    candidate_counts = batch.tensor(count_candidates(batch.items))
    # `unsafe` skips the validation of `lengths`, which would synchronize the host with a GPU.
    correct_logits, best_incorrect_logits = (
        torch.segment_reduce(logits.masked_fill(mask, -torch.inf), "max", lengths=candidate_counts, unsafe=True)
        for mask in (~batch.is_correct, batch.is_correct)
    )
    return (correct_logits > best_incorrect_logits).sum()


KIND = ScorerKind(
    name="detector",
    scorer_type=Detector,
    config_type=DetectorConfig,
    methods={
        "motion": {"streams": ("motion",)},
        "direction": {"streams": ("direction",)},
        "region": {"streams": ("region",)},
        "motion+direction": {"streams": ("motion", "direction")},
        "motion+region": {"streams": ("motion", "region")},
        "three-stream": {"streams": STREAMS},
        "late-fusion": {"fusion": "late"},
    },
    algorithm_version=2,
    needs_pairs=True,
)
