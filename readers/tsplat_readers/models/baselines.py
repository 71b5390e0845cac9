"""The methods that read no states."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from tsplat.cache.batch import Batch, BatchSource
from tsplat.cache.settings import ENTROPY, P_TRUE, PMI
from tsplat.data.steps import StepItem
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.tree import NO_STATES
from tsplat_readers.analysis.best_of_n import count_votes, list_vote_groups
from tsplat_readers.metric import expand_samples
from tsplat_readers.models.kind import EmptyConfig, ScorerKind
from tsplat_readers.scorer import Scorer, score_all
from tsplat_readers.training.calibration import Calibration

_TIE_BREAK_SCALE = 1e-9
"""Below the rounding error of an entropy, which is stored in float32."""


@dataclass(frozen=True, kw_only=True)
class LikelihoodConfig:
    per: str = "token"
    """The unit that normalizes the answer's log-probability: "token", "character" or "answer" (no normalization)."""


class Likelihood(Scorer):
    """Scores an answer by the model's own log-probability."""

    needs = NO_STATES

    def __init__(self, config: LikelihoodConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config = config

    def forward(self, batch: Batch) -> torch.Tensor:
        answer_logprobs = batch.trees.answer_logprobs()
        divisors = {
            "token": [len(logprobs) for logprobs in answer_logprobs],
            "character": [len(text.strip()) for item in batch.items for text in item.candidates],
            "answer": [1] * len(answer_logprobs),
        }
        return batch.tensor(
            np.array([logprobs.sum(dtype=float) for logprobs in answer_logprobs]) / divisors[self.config.per]
        )


class StepLikelihood(Likelihood):
    """Scores each step by the log-probability of its own tokens."""


class CalibratedLikelihood(Likelihood):
    """Adds a probability, fitted on the donor's validation split."""

    def __init__(self, config: LikelihoodConfig, n_layers: int, width: int) -> None:
        super().__init__(config, n_layers, width)
        self.calibration = Calibration(1)

    def explain(self, batch: Batch) -> dict[str, torch.Tensor]:
        scores = self(batch)
        return {"score": scores, "p_correct": self.calibration(scores[:, None])}

    def calibrate(self, val: BatchSource, device: torch.device) -> None:
        self.calibration.fit(*expand_samples(val.items, score_all([self], val, device).T))


class FixedRule(Scorer):
    """A scorer without settings or parameters."""

    needs = NO_STATES

    def __init__(self, config: EmptyConfig, n_layers: int, width: int) -> None:
        super().__init__()
        self.config = config


class Length(FixedRule):
    """The paper's rule: the candidate whose bare text has the fewest tokens."""

    def forward(self, batch: Batch) -> torch.Tensor:
        return -batch.tensor(np.concatenate([tree.bare_lengths for tree in batch.trees.trees])).float()


class StepLength(Length):
    """The step's negated token count: a longer step counts as less likely correct."""


class MajorityVote(FixedRule):
    """The share of the question's samples that have the candidate's final answer. One without any has no votes."""

    def forward(self, batch: Batch) -> torch.Tensor:
        shares = []
        for item in batch.items:
            votes = np.empty(len(item.candidates))
            votes[list(item.samples)] = count_votes(list_vote_groups(item)[list(item.samples)])
            shares.append(votes / len(item.samples))
        return batch.tensor(np.concatenate(shares))


class StepPosition(FixedRule):
    """The step's negated index: a later step counts as less likely correct."""

    def forward(self, batch: Batch) -> torch.Tensor:
        step_indices = [index for item in batch.items for index in cast(StepItem, item).step_indices]
        return -batch.tensor(step_indices).float()


def _get_statistic(batch: Batch, baseline: str) -> np.ndarray:
    if baseline not in batch.trees.statistics:
        raise TsplatError(f"This batch has no statistics for {baseline}. Score it with `tsplat train-grid`.")
    return batch.trees.statistics[baseline]


class PointwiseMutualInformation(FixedRule):
    """The answer's log-probability given its question, minus its log-probability after only a start token."""

    def forward(self, batch: Batch) -> torch.Tensor:
        conditional_logprobs = np.array([logprobs.sum(dtype=float) for logprobs in batch.trees.answer_logprobs()])
        # Without a context both terms are equal, and their rounding errors must not rank the candidates.
        has_context = [
            bool(item.context.strip()) or not item.completion for item in batch.items for _ in item.candidates
        ]
        return batch.tensor(np.where(has_context, conditional_logprobs - _get_statistic(batch, PMI), 0))


class Entropy(FixedRule):
    """The negated mean entropy of the distributions that predict the answer's tokens.

    One-token answers to a question have equal entropies. Accuracy counts a tie as an error, which would put this
    baseline below chance, so a hash of the texts breaks ties.
    """

    def forward(self, batch: Batch) -> torch.Tensor:
        digests = [compute_digest("tie", item.context, text) for item in batch.items for text in item.candidates]
        fractions = np.array([int(digest, 16) / 16 ** len(digest) for digest in digests])
        return batch.tensor(_TIE_BREAK_SCALE * fractions - _get_statistic(batch, ENTROPY))


class TruthProbability(FixedRule):
    """The log-odds with which the model replies Yes rather than No, when asked whether the answer is correct."""

    def forward(self, batch: Batch) -> torch.Tensor:
        return batch.tensor(_get_statistic(batch, P_TRUE))


def _declare_fixed_rule(name: str, scorer_type: type[FixedRule]) -> ScorerKind:
    return ScorerKind(name=name, scorer_type=scorer_type, config_type=EmptyConfig, methods={name: {}}, has_donor=False)


LIKELIHOOD_KIND = ScorerKind(
    name="likelihood",
    scorer_type=Likelihood,
    config_type=LikelihoodConfig,
    methods={"likelihood": {}},
    variants={"total": {"per": "answer"}, "per-character": {"per": "character"}},
    has_donor=False,
)
CALIBRATED_LIKELIHOOD_KIND = ScorerKind(
    name="calibrated-likelihood",
    scorer_type=CalibratedLikelihood,
    config_type=LikelihoodConfig,
    methods={"calibrated-likelihood": {}},
)
UNTRAINED_KINDS = (
    LIKELIHOOD_KIND,
    _declare_fixed_rule(PMI, PointwiseMutualInformation),
    _declare_fixed_rule(ENTROPY, Entropy),
    _declare_fixed_rule(P_TRUE, TruthProbability),
    _declare_fixed_rule("length", Length),
    replace(_declare_fixed_rule("majority-vote", MajorityVote), needs_samples=True),
)
# These have a donor, whose validation split gives their threshold.
STEP_BASELINE_KINDS = (
    ScorerKind(
        name="step-likelihood",
        scorer_type=StepLikelihood,
        config_type=LikelihoodConfig,
        methods={"step-likelihood": {}},
        needs_steps=True,
    ),
    replace(_declare_fixed_rule("step-position", StepPosition), has_donor=True, needs_steps=True),
    replace(_declare_fixed_rule("step-length", StepLength), has_donor=True, needs_steps=True),
)
