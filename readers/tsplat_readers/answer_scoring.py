"""Scores whole answers, their steps and their tokens from one forward pass. No score reads a later token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Literal

import numpy as np
import torch

from tsplat.cache.batch import Batch
from tsplat.data.items import NO_ERROR, Item
from tsplat.data.steps import StepItem, split_into_line_steps
from tsplat.errors import TsplatError
from tsplat.spans import Span, list_step_spans, select_spans
from tsplat.tree import TreeStates
from tsplat_readers.metric import count_candidates
from tsplat_readers.scorer import Outputs, Scorer
from tsplat_readers.steps import combine_steps

Unit = Literal["step", "token"]

_SPANS_PER_CALL = 64
"""Bounds memory, since spans overlap and a reader may copy the states of each."""


@dataclass(frozen=True)
class AnswerScoring:
    """How a detector scores new items."""

    scorer: Scorer
    reads_steps: bool
    """Whether `scorer` was trained on steps. Then an answer's score combines those of its steps."""
    per: Unit | None
    tokenizer: Any

    def prepare_item(self, item: Item) -> Item:
        """Return the item for the model. If steps are scored, its last candidates are those of `item`, with steps."""
        if item.step_ends or not (self.reads_steps or self.per):
            return item
        answers = split_into_line_steps(item) if self.reads_steps or self.per == "step" else []
        # Whole answers keep their text, so that `per` does not change their scores. The tree shares their tokens.
        whole_texts = () if self.reads_steps else item.candidates
        candidates = (*whole_texts, *(answer.text for answer in answers))
        return replace(
            item,
            candidates=candidates,
            labels=(True,) * len(candidates),
            samples=tuple(range(len(candidates))),
            step_ends=(*((len(text),) for text in whole_texts), *(answer.step_ends for answer in answers)),
            first_errors=(NO_ERROR,) * len(candidates),
        )

    @torch.no_grad()
    def score_batch(self, batch: Batch, input_items: Sequence[Item]) -> list[dict[str, Any]]:
        """Return the outputs of each of `input_items`, whose results of `prepare_item` are the items of `batch`.

        They are the scorer's [candidate] arrays and, by `per`, the [candidate] lists "step_scores", or "token_scores"
        and "tokens".

        Raises:
            TsplatError: A score is NaN.
        """
        all_outputs: list[dict[str, Any]] = [{} for _ in input_items]
        if not self.reads_steps:
            offsets = np.cumsum([0, *count_candidates(batch.items)])
            for name, values in self._explain_batch(batch).items():
                for outputs, item, offset in zip(all_outputs, input_items, offsets, strict=False):
                    outputs[name] = values[offset : offset + len(item.candidates)]
        for index, (outputs, item) in enumerate(zip(all_outputs, input_items, strict=True)):
            candidates = range(len(batch.items[index].candidates))[-len(item.candidates) :]
            if self.reads_steps or self.per == "step":
                outputs |= self._score_steps(batch, index, candidates)
            if self.per == "token":
                outputs |= self._score_tokens(batch, index, candidates)
        return all_outputs

    def _explain_batch(self, batch: Batch) -> Outputs:
        outputs = {name: values.cpu().numpy() for name, values in self.scorer.explain(batch).items()}
        if np.isnan(outputs["score"]).any():
            raise TsplatError("The detector returned NaN scores for one or more answers.")
        return outputs

    def _score_steps(self, batch: Batch, item_index: int, candidates: Sequence[int]) -> dict[str, Any]:
        spans = [list_step_spans(batch.trees.trees[item_index], candidate) for candidate in candidates]
        step_outputs, step_scores = self._score_spans(batch, item_index, spans)
        outputs = combine_steps(step_outputs, np.array(list(map(len, spans)))) if self.reads_steps else {}
        return {**outputs, "step_scores": step_scores} if self.per == "step" else outputs

    def _score_tokens(self, batch: Batch, item_index: int, candidates: Sequence[int]) -> dict[str, Any]:
        """Score the text up to each token, from the start of its step if `reads_steps`, or else of the answer."""
        tree = batch.trees.trees[item_index]
        spans = [
            [
                (candidate, start if self.reads_steps else 0, end)
                for _, start, step_end in list_step_spans(tree, candidate)
                for end in range(start + 1, step_end + 1)
            ]
            for candidate in candidates
        ]
        tokens = [self.tokenizer.batch_decode(tree.get_answer_ids(candidate)[:, None]) for candidate in candidates]
        return {"token_scores": self._score_spans(batch, item_index, spans)[1], "tokens": tokens}

    def _score_spans(
        self, batch: Batch, item_index: int, candidate_spans: Sequence[Sequence[Span]]
    ) -> tuple[Outputs, list[list[float]]]:
        """Return the [span] outputs for one item's spans, and their scores as a list for each candidate."""
        all_spans = [span for spans in candidate_spans for span in spans]
        chunks = [
            self._explain_batch(self._build_span_batch(batch, item_index, spans))
            for spans in batched(all_spans, _SPANS_PER_CALL)
        ]
        outputs = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        ends = np.cumsum(list(map(len, candidate_spans)))
        return outputs, [scores.tolist() for scores in np.split(outputs["score"], ends[:-1])]

    def _build_span_batch(self, batch: Batch, item_index: int, spans: Sequence[Span]) -> Batch:
        """Return a batch of one item whose candidates are `spans`."""
        item, states = batch.items[item_index], batch.trees
        tree = states.trees[item_index]
        texts = [self.tokenizer.decode(tree.get_answer_ids(index)[start:end]) for index, start, end in spans]
        step_indices = [np.searchsorted(np.cumsum(tree.get_step_lengths(index)), end) for index, _, end in spans]
        span_item = StepItem(
            item.id,
            item.context,
            tuple(text.strip() or text for text in texts),
            (True,) * len(spans),
            item.completion,
            samples=tuple(range(len(spans))),
            step_indices=tuple(map(int, step_indices)),
        )
        by_layer = states.by_layer[:, slice(*states.starts[item_index : item_index + 2])]
        span_states = TreeStates(
            [select_spans(tree, spans)], states.selection, by_layer, [states.logprobs[item_index]], states.n_layers
        )
        return Batch([span_item], span_states, batch.device)
