"""Scores new answers directly from the forward pass, with no cache and no Ray."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, Self

import numpy as np
import torch

from tsplat.cache import quantization
from tsplat.cache.batch import Batch
from tsplat.cache.settings import CacheSettings
from tsplat.data.items import (
    NO_ERROR,
    Item,
    LabelledAnswer,
    has_newline_at_boundary,
    make_answer_item,
    make_item,
    make_statement,
)
from tsplat.errors import TsplatError
from tsplat.model.engine import Engine, load_engine
from tsplat.model.prompts import TreeBuilder, require_max_length
from tsplat.tree import Tokens, TokenTree
from tsplat_readers.answer_scoring import AnswerScoring, Unit
from tsplat_readers.detector_format import decode_description, make_completion_error, read_detector, resolve_completion
from tsplat_readers.scorer import LinearScorer
from tsplat_readers.serialization import unpack_scorer

_CHUNK_ITEMS = 256
_BATCH_STATES = 49_152
"""Tokens times layers."""
_LOADING_LOCK = threading.Lock()
"""transformers changes process-wide state, such as the default dtype, while it loads a model."""


def _trim_texts(question: str, choices: Sequence[str], completion: bool) -> tuple[str, list[str]]:
    """Strip whitespace as `tsplat ingest` does: a completion keeps the whitespace at a join that has a newline."""
    for text in (question, *choices):
        if not isinstance(text, str):
            raise TsplatError(f"A question and each answer must be one string, not {text!r}.")
    if completion and has_newline_at_boundary(question, choices):
        return question.lstrip(), [choice.rstrip() for choice in choices]
    return question.strip(), [choice.strip() for choice in choices]


class LiveDetector:
    """A trained detector with its model and prompt. The weights load on first use. Threads may share one.

    `model` overrides the stored model's location. With `other_model`, it may be any model of the same shape.
    """

    def __init__(
        self, files: Mapping[str, bytes], model: str | None = None, other_model: bool = False, trust_code: bool = False
    ) -> None:
        self._scorer = unpack_scorer(files, trust_code)
        self._description = decode_description(files)
        self.settings = settings = CacheSettings.from_row(self._description["cache"])
        if settings.control:
            raise TsplatError(f"This detector is a study's {settings.control} control, and cannot score new items.")
        self.model = settings.find_model(model, any_weights=other_model)
        self._builder = TreeBuilder(self.model.tokenizer, settings.template, settings.max_tokens)
        self._shuffle_choices: bool = self._description["cache"].get("shuffle_choices", False)
        self._layers = settings.layers if settings.bits == 8 else self._scorer.needs.layers
        self._tokens: Tokens = "all" if self._scorer.needs.tokens == "all" else "answer"
        self.step_threshold: float | None = self._description.get("step_threshold")
        """For a detector that was trained on steps, the score below which a step counts as an error."""
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        """The language model, loaded once on first access."""
        with self._lock:
            if self._engine is None:
                with _LOADING_LOCK:
                    engine = load_engine(self.model.source, self.model.revision, self.settings.dtype)
                self._scorer.to(engine.device)
                self._engine = engine
            return self._engine

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers of `directions`: block outputs, from 0. Raises `TsplatError` unless the detector is linear."""
        return self._get_linear_scorer().layers

    @property
    def directions(self) -> torch.Tensor:
        """[layer, width] in float32 on the CPU, in the model's own coordinates, pointing toward correct answers.

        Raises `TsplatError` unless the detector is linear.
        """
        return self._get_linear_scorer().directions

    def _get_linear_scorer(self) -> LinearScorer:
        if not isinstance(self._scorer, LinearScorer):
            raise TsplatError("Only a linear detector (such as ensemble or probe) has `layers` and `directions`.")
        return self._scorer

    @classmethod
    def load(cls, directory: str | os.PathLike[str], model: str | None = None, **options: bool) -> Self:
        """Load the directory that `tsplat export` wrote. Raises `TsplatError` if a file is missing or corrupt."""
        return cls(read_detector(directory), model, **options)

    def score(self, question: str, choices: Sequence[str], completion: bool | None = None) -> list[float]:
        """Return one score for each choice. They rank this question's choices, and are not probabilities.

        A prompt that lists the choices shows them in the given order or, if it shuffled the donor's, in a seeded one.

        `completion` specifies whether the choices continue the question's text, so that no prompt is applied. The
        default is the donor's setting. Raises `TsplatError` if the donor has none and the prompt would change the text.
        """
        if isinstance(choices, str):
            raise TsplatError(f"Expected a list of choices, got the string {choices!r}. `p_correct` scores one answer.")
        completion = self._resolve_completion(completion)
        question, choices = _trim_texts(question, list(choices), completion)
        stripped_choices = [choice.strip() for choice in choices]
        candidates = list(dict.fromkeys(stripped_choices))
        if len(candidates) == 1:
            item = make_statement(choices[0], True, question, completion)
        else:
            item = make_item(question, choices, 0, completion=completion)
        (outputs,) = self.score_items([item])
        return [float(outputs["score"][candidates.index(choice)]) for choice in stripped_choices]

    def p_correct(self, question: str, answer: str, completion: bool | None = None) -> float:
        """Return the probability that one answer is correct or, with an empty question, that a statement is true.

        `completion` is as in `score`. Raises `TsplatError` if the detector is not calibrated.
        """
        has_no_question = isinstance(question, str) and not question.strip()
        completion = has_no_question or self._resolve_completion(completion)
        question, (answer,) = _trim_texts(question, [answer], completion)
        (outputs,) = self.score_items([make_statement(answer, True, question, completion)])
        if "p_correct" not in outputs:
            raise TsplatError("This detector only ranks answers. ensemble and three-stream-plus give probabilities.")
        return float(outputs["p_correct"][0])

    def score_steps(self, question: str, steps: Sequence[str], completion: bool | None = None) -> list[float]:
        """Return a score for each step of one solution, given the earlier steps. `completion` is as in `score`."""
        if isinstance(steps, str):
            raise TsplatError(f"Expected a list of steps, got the string {steps!r}.")
        completion = self._resolve_completion(completion)
        question, steps = _trim_texts(question, list(steps), completion=False)
        item = make_answer_item(question, [LabelledAnswer.from_steps(steps, NO_ERROR)], completion=completion)
        (outputs,) = self.score_items([item], per="step")
        return outputs["step_scores"][0]

    def _resolve_completion(self, completion: bool | None) -> bool:
        is_completion = resolve_completion(self._description, completion)
        if is_completion is None:
            raise make_completion_error(self._description)
        return is_completion

    def require_unit(self, per: Unit | None) -> None:
        """Raise `TsplatError` if the detector cannot score each `per` of an answer."""
        template = self.settings.parsed_template
        if per and (template.suffix or template.lists_choices):
            raise TsplatError(
                f"This detector's prompt has choices or text after the answer, so it cannot score each {per}."
            )

    def score_items(self, items: Iterable[Item], per: Unit | None = None) -> Iterator[dict[str, Any]]:
        """Yield each item's [candidate] "score" and any "p_correct", in order and in bounded memory.

        `per` adds the lists of `AnswerScoring.score_batch`, from the same forward pass.
        """
        self.require_unit(per)
        scoring = AnswerScoring(self._scorer, self.step_threshold is not None, per, self.model.tokenizer)
        for input_chunk in batched(items, _CHUNK_ITEMS):
            self._require_choices(input_chunk)
            chunk = list(map(scoring.prepare_item, input_chunk))
            # Each call sets options on the fast tokenizer's shared backend.
            with self._lock:
                trees = self._builder.build(chunk, self._shuffle_choices)
                require_max_length(chunk, trees, self.model.max_sequence_length, f"items for {self.model.name}")
            # Batching items of similar size reduces padding.
            order = np.lexsort(([len(tree) for tree in trees], [tree.shared_length for tree in trees]))
            batch_ids = np.cumsum([self._count_states(trees[index]) for index in order]) // _BATCH_STATES
            scores: dict[int, dict[str, Any]] = {}
            for indices in (order[batch_ids == batch_id].tolist() for batch_id in np.unique(batch_ids)):
                batch = self._run_model([chunk[index] for index in indices], [trees[index] for index in indices])
                outputs = scoring.score_batch(batch, [input_chunk[index] for index in indices])
                scores.update(zip(indices, outputs, strict=True))
            yield from (scores[index] for index in range(len(chunk)))

    def _require_choices(self, items: Sequence[Item]) -> None:
        if self.settings.parsed_template.lists_choices and not all(item.is_multiple_choice for item in items):
            raise TsplatError(
                "This detector's prompt lists a question's choices, so it cannot score a statement or a single "
                "answer. Expected at least 2 distinct choices."
            )

    def _count_states(self, tree: TokenTree) -> int:
        """Return the size of an item in a batch, in tokens times layers."""
        shared_length = 0 if self._tokens == "all" else tree.shared_length
        return (len(tree) - shared_length) * len(self._layers)

    def _run_model(self, items: list[Item], trees: list[TokenTree]) -> Batch:
        settings = self.settings
        states = self.engine.run(trees, self._layers, self._tokens)
        if settings.bits == 8:
            # Apply the quantization that the detector was trained on.
            quantized_states = np.stack(list(quantization.encode(states.by_layer)))
            states = replace(
                states,
                by_layer=quantization.decode(quantized_states, settings.width, list(range(len(quantized_states)))),
            )
        return Batch(items, states, self.engine.device)
