"""Samples answers with transformers' `generate`, without computing what a batch's rows share or have finished.

The prompts' common prefix runs once, and each prompt once for all of its samples. Finished rows leave the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from tsplat.errors import TsplatError
from tsplat.model.engine import Engine
from tsplat.model.engine.backends import exclude_cudnn_attention
from tsplat.model.silence import silence_transformers

_CPU_CACHE_BYTES = 2**31
_GPU_MEMORY_FRACTION = 0.4
"""Of free memory, for keys and values. Selecting rows of them makes a copy."""
_MAX_CPU_ROWS = 256
_MAX_GPU_ROWS = 2048
_MIN_SHARED_TOKENS = 8
_FINISHED_FRACTION = 0.2
"""Finished rows are removed once they are this fraction of the batch, since removal copies the keys and values."""


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """What determines a prompt's samples, given the model and the prompt's seed."""

    sample_count: int
    temperature: float
    """0 selects the most likely token."""
    max_new_tokens: int
    stop_texts: Sequence[str]


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    seed: int


@dataclass(frozen=True)
class Sample:
    text: str
    """Stripped, and without any stop text. It may be empty."""
    is_truncated: bool
    """Whether `max_new_tokens` ended it."""


def cut_at_stop(text: str, stop_texts: Sequence[str]) -> tuple[str, bool]:
    """Return `text` stripped and cut at the first of `stop_texts` after its start, and whether there is one."""
    text = text.lstrip()
    end = min((index for stop_text in stop_texts if (index := text.find(stop_text)) >= 0), default=None)
    return text[:end].rstrip(), end is not None


class _Rows:
    """The samples of one batch. It draws each row's tokens and decides when a row is finished."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        settings: SamplingSettings,
        tokenizer: Any,
        end_ids: Sequence[int],
        finished_fraction: float,
    ) -> None:
        self._finished_fraction = finished_fraction
        self._settings, self._tokenizer, self._end_ids = settings, tokenizer, list(end_ids)
        # Each sample has its own random numbers, so that it does not depend on the batch or on the sample count.
        seeds = [(prompt.seed, index) for prompt in prompts for index in range(settings.sample_count)]
        self._uniforms = np.stack([np.random.default_rng(seed).random(settings.max_new_tokens) for seed in seeds])
        self._token_ids: list[list[int]] = [[] for _ in seeds]
        self.samples: dict[int, Sample] = {}
        """The finished ones, by their index."""
        self.sample_indices = list(range(len(seeds)))
        """[row] the sample that each row of the running batch holds."""
        self.step = 0

    def draw_tokens(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A logits processor. Return [row, vocabulary] `logits` whose largest entry is the row's sampled token."""
        if self.step == 0:
            logits[:, self._end_ids] = -torch.inf
        if logits.amax(1).isnan().any():
            raise TsplatError("The model's logits are not finite. Try --dtype bfloat16 or float32.")
        if not self._settings.temperature:
            return logits
        cumulative_weights = (logits / self._settings.temperature).softmax(1).cumsum(1)
        uniforms = torch.from_numpy(self._uniforms[self.sample_indices, self.step]).to(logits)
        # A uniform value in (0, 1] selects a token of positive weight.
        token_ids = torch.searchsorted(cumulative_weights, (1 - uniforms[:, None]) * cumulative_weights[:, -1:])
        return logits.scatter_(1, token_ids, torch.inf)

    def record_tokens(self, input_ids: torch.Tensor, logits: object, **options: object) -> torch.Tensor:
        """A stopping criterion. Return [row] flags, which are all true once enough rows are finished."""
        self.step += 1
        is_last_step = self.step == self._settings.max_new_tokens
        for index, token_id in zip(self.sample_indices, input_ids[:, -1].tolist(), strict=True):
            if index in self.samples:
                continue
            has_ended = token_id in self._end_ids
            if not has_ended:
                self._token_ids[index].append(token_id)
            if has_ended or is_last_step or self._settings.stop_texts:
                decoded_text = self._tokenizer.decode(self._token_ids[index], skip_special_tokens=True)
                text, has_stop = cut_at_stop(decoded_text, self._settings.stop_texts)
                if has_ended or has_stop or is_last_step:
                    self.samples[index] = Sample(text, is_truncated=not (has_ended or has_stop))
        finished_count = sum(index in self.samples for index in self.sample_indices)
        return torch.full_like(
            input_ids[:, 0], finished_count >= self._finished_fraction * len(input_ids), dtype=torch.bool
        )

    def remove_finished(self) -> list[int]:
        """Remove the finished rows, and return the previous row index of each remaining one."""
        rows = [row for row, index in enumerate(self.sample_indices) if index not in self.samples]
        self.sample_indices = [self.sample_indices[row] for row in rows]
        return rows


class Sampler:
    """Samples from the model's own distribution: its stored top-k, top-p and penalties are not applied."""

    def __init__(self, engine: Engine, tokenizer: Any, settings: SamplingSettings) -> None:
        self._engine = engine.clone_with_shared_weights()
        self._model, self._tokenizer, self._settings = self._engine.model, tokenizer, settings
        end_ids = [*np.ravel([self._model.generation_config.eos_token_id]).tolist(), tokenizer.eos_token_id]
        self._end_ids: list[int] = sorted(set(end_ids) - {None})
        # Other architectures run one call for each batch, since `generate` cannot continue from Mamba's cache.
        self._can_resume = engine.longest_tree_path > 0
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def count_batch_prompts(self, prompt_length: int) -> int:
        """Return how many prompts of `prompt_length` tokens, each with all of its samples, fit one batch."""
        engine, config = self._engine, self._model.config.get_text_config()
        key_width = engine.width
        if head_count := getattr(config, "num_key_value_heads", None):
            key_width = head_count * (getattr(config, "head_dim", None) or engine.width // config.num_attention_heads)
        token_bytes = 2 * engine.n_layers * key_width * self._model.dtype.itemsize
        row_bytes = token_bytes * (prompt_length + self._settings.max_new_tokens)
        row_count = min(_MAX_CPU_ROWS, _CPU_CACHE_BYTES / row_bytes)
        if engine.device.type == "cuda":
            torch.cuda.empty_cache()
            free_bytes, _ = torch.cuda.mem_get_info(engine.device)
            row_count = min(_MAX_GPU_ROWS, _GPU_MEMORY_FRACTION * free_bytes / row_bytes)
        return max(1, int(row_count) // self._settings.sample_count)

    def sample_answers(self, prompts: Sequence[Prompt]) -> list[list[Sample]]:
        """Return [prompt][sample] answers. Sorting `prompts` by length minimizes padding.

        Raises:
            TsplatError: The model's logits are not finite.
        """
        batch_count = math.ceil(
            len(prompts) / self.count_batch_prompts(max(len(prompt.token_ids) for prompt in prompts))
        )
        batch_size = math.ceil(len(prompts) / batch_count)
        with silence_transformers(), exclude_cudnn_attention(), torch.inference_mode():
            return [
                samples
                for start in range(0, len(prompts), batch_size)
                for samples in self._sample_batch(prompts[start : start + batch_size])
            ]

    def _sample_batch(self, prompts: Sequence[Prompt]) -> list[list[Sample]]:
        sample_count = self._settings.sample_count
        input_ids, attention_mask, cache = self._prefill_prompts([prompt.token_ids for prompt in prompts])
        rows = _Rows(
            prompts, self._settings, self._tokenizer, self._end_ids, _FINISHED_FRACTION if self._can_resume else 1
        )
        source_rows = [index for index in range(len(prompts)) for _ in range(sample_count)]
        while source_rows:
            indices = torch.tensor(source_rows, device=input_ids.device)
            if cache is not None:
                cache.reorder_cache(indices)
            attention_mask = attention_mask[indices]
            outputs = self._call_generate(
                input_ids[indices],
                attention_mask,
                cache,
                max_new_tokens=self._settings.max_new_tokens - rows.step,
                logits_processor=[rows.draw_tokens],
                stopping_criteria=[rows.record_tokens],
            )
            input_ids, cache = outputs.sequences, outputs.cache
            new_token_count = input_ids.shape[1] - attention_mask.shape[1]
            attention_mask = torch.nn.functional.pad(attention_mask, (0, new_token_count), value=1)
            source_rows = rows.remove_finished()
        samples = [rows.samples[index] for index in range(len(rows.samples))]
        return [samples[start : start + sample_count] for start in range(0, len(samples), sample_count)]

    def _prefill_prompts(self, sequences: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Return [prompt, token] ids and attention mask, and the model's cache for all but the last token, or None."""
        length = max(map(len, sequences))
        shared_length = self._count_shared_tokens(sequences)
        input_ids, attention_mask = torch.zeros(2, len(sequences), length, dtype=torch.long)
        for index, sequence in enumerate(sequences):
            # The padding follows the shared prefix.
            positions = [*range(shared_length), *range(length - len(sequence) + shared_length, length)]
            input_ids[index, positions] = torch.tensor(sequence)
            attention_mask[index, positions] = 1
        input_ids, attention_mask = input_ids.to(self._engine.device), attention_mask.to(self._engine.device)
        cache = None
        if shared_length:
            cache = self._extend_cache(input_ids[:1, :shared_length], attention_mask[:1, :shared_length], None)
            cache.reorder_cache(input_ids.new_zeros(len(sequences)))
        if self._can_resume and length - 1 > shared_length:
            cache = self._extend_cache(input_ids[:, :-1], attention_mask[:, :-1], cache)
        return input_ids, attention_mask, cache

    def _count_shared_tokens(self, sequences: Sequence[Sequence[int]]) -> int:
        """Return the length of the prefix to compute once. Padding after it is exact where the token tree is."""
        if max(map(len, sequences)) + self._settings.max_new_tokens > self._engine.longest_tree_path:
            return 0
        columns = list(zip(*sequences, strict=False))[:-1]
        shared_length = next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
        return shared_length if shared_length >= _MIN_SHARED_TOKENS else 0

    def _extend_cache(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, cache: Any) -> Any:
        return self._call_generate(input_ids, attention_mask, cache, max_new_tokens=1).cache

    def _call_generate(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, cache: Any, **options: Any) -> Any:
        return self._model.generate(
            input_ids, attention_mask=attention_mask, cache=cache, return_dict_in_generate=True, **options
        )
