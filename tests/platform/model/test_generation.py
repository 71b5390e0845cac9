"""The sampler, against one plain forward pass for each generated token."""

import numpy as np
import pytest
import torch

from tiny import build_model, tokenizer
from tsplat.model import generation
from tsplat.model.engine import Engine
from tsplat.model.generation import Prompt, Sample, Sampler, SamplingSettings, cut_at_stop

PREFIX = list(range(20, 32))
PROMPTS = [Prompt([*PREFIX, *range(40 + index, 41 + 3 * index)], seed=index) for index in range(5)]
SHORT_PROMPTS = [Prompt([50], seed=7), Prompt([60, 61, 62], seed=8)]
END_IDS = list(range(260, 290))


def build_sampler(model, **options):
    model.generation_config.update(eos_token_id=END_IDS, do_sample=True, top_k=1, repetition_penalty=5.0)
    defaults = {"sample_count": 3, "temperature": 0.9, "max_new_tokens": 9, "stop_texts": ["e"]}
    return Sampler(Engine(model), tokenizer(), SamplingSettings(**defaults | options))


@torch.no_grad()
def sample_plainly(model, prompt, sample_index, temperature):
    end_ids, token_ids = [*END_IDS, tokenizer().eos_token_id], []
    for uniform in np.random.default_rng((prompt.seed, sample_index)).random(9):
        logits = model(torch.tensor([[*prompt.token_ids, *token_ids]]), use_cache=False).logits[0, -1].double()
        if not token_ids:
            logits[end_ids] = -torch.inf
        token_id = ((logits / temperature).softmax(0).cumsum(0) < 1 - uniform).sum() if temperature else logits.argmax()
        if token_id not in end_ids:
            token_ids.append(int(token_id))
        text, stop_text, _ = tokenizer().decode(token_ids, skip_special_tokens=True).lstrip().partition("e")
        if stop_text or token_id in end_ids:
            return Sample(text.strip(), is_truncated=False)
    return Sample(text.strip(), is_truncated=True)


@pytest.mark.parametrize(
    ("architecture", "temperature"),
    [
        ("llama", 0),
        *((name, 0.9) for name in ("llama", "gpt2", "qwen2-window", "gemma2-window", "mamba", "lfm2-hybrid")),
    ],
)
def test_batched_samples_equal_those_of_plain_passes(architecture, temperature):
    model = build_model(architecture)
    sampler = build_sampler(model, temperature=temperature)
    for prompts in (PROMPTS, SHORT_PROMPTS, SHORT_PROMPTS[:1]):
        expected = [[sample_plainly(model, prompt, index, temperature) for index in range(3)] for prompt in prompts]
        assert sampler.sample_answers(prompts) == expected


def test_samples_depend_neither_on_the_batch_nor_on_the_sample_count(monkeypatch):
    model = build_model("llama")
    expected = build_sampler(model).sample_answers(PROMPTS)
    assert {sample.is_truncated for samples in expected for sample in samples} == {False, True}
    monkeypatch.setattr(generation, "_MAX_CPU_ROWS", 4)
    actual = build_sampler(model, sample_count=2).sample_answers(PROMPTS[::-1])
    assert actual[::-1] == [samples[:2] for samples in expected]


def test_first_tokens_follow_the_distribution_at_the_temperature():
    model = build_model("llama")
    sampler = build_sampler(model, sample_count=4000, temperature=0.4, max_new_tokens=1, stop_texts=[])
    (samples,) = sampler.sample_answers(PROMPTS[:1])
    logits = model(torch.tensor([PROMPTS[0].token_ids])).logits[0, -1].detach()
    logits[[*END_IDS, tokenizer().eos_token_id]] = -torch.inf
    texts = np.array([tokenizer().decode([index], skip_special_tokens=True).strip() for index in range(len(logits))])
    for token_id in logits.topk(5).indices.tolist():
        probability = float((logits / 0.4).softmax(0)[texts == texts[token_id]].sum())
        frequency = np.mean([sample.text == texts[token_id] for sample in samples])
        assert frequency == pytest.approx(probability, abs=4 * (probability / len(samples)) ** 0.5)


def test_a_stop_text_before_the_answer_does_not_end_it():
    assert cut_at_stop("\n\n Paris", ["\n"]) == ("Paris", False)
    assert cut_at_stop("\n Paris \nQuestion: x\n", ["Question:", "\n"]) == ("Paris", True)
