"""Tiny random models, a tokenizer and items that need no download, and the plain references to test against."""

import json
import random
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import tsplat
from tsplat.cache.index import list_caches
from tsplat.data.datasets import save_dataset
from tsplat.data.items import make_item
from tsplat.data.splits import Source, Split, assemble_splits
from tsplat_jobs.extract import worker
from tsplat_jobs.extract.plan import ModelPlan, ShardWork

REPOSITORY_ROOT = Path(__file__).parents[1]
FORMAT_1_ARCHIVE = REPOSITORY_ROOT / "tests/fixtures/format-1.tar.xz"
SENTENCE = "the quick brown fox and a lazy dog went to Paris for an Answer while seven old cats ate green fish at sea"
WORDS = SENTENCE.split()

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 400}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": 256}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ARCHITECTURES = {
    "llama": ("llama", _GROUPED | {"rope_parameters": _LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", _GROUPED | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", _SHAPE | {"max_position_embeddings": 64}),
    "gpt_neox": ("gpt_neox", _SHAPE | {"intermediate_size": 48}),
    "mistral-window": ("mistral", _GROUPED | {"sliding_window": 12}),
    "qwen2-window": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}),
    "gemma2-window": ("gemma2", _GROUPED | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0}),
    "bloom-alibi": ("bloom", _SHAPE),
    "mpt-alibi": ("mpt", _SHAPE),
    "falcon-alibi": ("falcon", _SHAPE | {"alibi": True}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 4, "vocab_size": 400, "state_size": 4}),
    "lfm2-hybrid": ("lfm2", _GROUPED | {"full_attn_idxs": [1, 3]}),
    "bert": ("bert", _SHAPE | {"intermediate_size": 48}),
}


@cache
def tokenizer(special_token_template="$A"):
    """Return a byte-level BPE tokenizer that applies `special_token_template`, such as `<s> $A`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([SENTENCE, "Answer"], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=special_token_template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def build_model(architecture, seed=0):
    model_type, settings = ARCHITECTURES[architecture]
    # Large weights, so that an incorrect mask or position id changes the states measurably.
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.15, **settings)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(architecture, directory, seed=0):
    build_model(architecture, seed).save_pretrained(directory)
    tokenizer().save_pretrained(directory)
    return str(directory)


def make_random_rows(row_count, seed=0):
    rng = random.Random(seed)

    def make_phrase(min_words, max_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(min_words, max_words)))

    rows = []
    while len(rows) < row_count:
        choices = list(dict.fromkeys(make_phrase(1, 4) for _ in range(rng.randint(2, 5))))
        if len(choices) > 1:
            rows.append(
                {"question": make_phrase(3, 14), "choices": choices, "answer": "ABCDE"[rng.randrange(len(choices))]}
            )
    return rows


def make_random_items(item_count, seed=0):
    return [
        make_item(row["question"], row["choices"], "ABCDE".index(row["answer"]))
        for row in make_random_rows(item_count, seed)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def add_dataset(workspace, name, family="own", **items):
    source = Source(location="made up", sha256="", n_rows=0)
    splits = assemble_splits({split: Split(items=split_items, source=source) for split, split_items in items.items()})
    save_dataset(workspace.catalog, name, splits, family)


def fill_cache(workspace, model, dataset, engine=None, shard_items=16, **options):
    """Extract `dataset` in this process, with no audit and in shards of `shard_items`. Returns the cache's settings.

    If `engine` is given, it is used instead of loading `model`.
    """

    def split_into_shards(plan, slot_count):
        batches = batched(plan.trees, shard_items, strict=False)
        return [ShardWork(item_ids, [plan.trees[item_id] for item_id in item_ids]) for item_ids in batches]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tsplat_jobs.extract.job.run_audits", lambda *arguments: None)
        patch.setattr(ModelPlan, "split_into_shards", split_into_shards)
        if engine:
            patch.setattr(worker, "get_engine", lambda *arguments: engine)
        result = tsplat.extract(
            workspace, models=[model], datasets=[dataset], executor="local", progress=False, **options
        )
    (first_split, *_) = result.splits
    identity = (first_split.model, first_split.cache_id)
    return next(settings for settings in list_caches(workspace.catalog) if (settings.model, settings.id) == identity)


@torch.no_grad()
def run_plain_pass(model, token_ids):
    """Return one sequence's [token, layer, width] block outputs and [token - 1] log-probabilities."""
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    outputs = []
    hooks = [
        block.register_forward_hook(
            lambda _, __, output: outputs.append(output[0] if isinstance(output, tuple) else output)
        )
        for block in blocks
    ]
    input_ids = torch.tensor(np.asarray(token_ids))[None].long()
    logprobs = model(input_ids).logits[0, :-1].log_softmax(-1).gather(1, input_ids[0, 1:, None])[:, 0]
    for hook in hooks:
        hook.remove()
    return torch.stack([output[0] for output in outputs], 1).numpy(), logprobs.numpy()


def assert_float16_close(actual, expected, step_count=1):
    """Assert equality within `step_count` float16 rounding errors, plus float32 error relative to the norm."""
    assert actual.shape == expected.shape
    tolerance = step_count * 2**-11 * np.abs(expected) + 2e-5 * np.linalg.norm(expected, axis=-1, keepdims=True)
    assert (np.abs(actual - expected) <= tolerance).all()


def assert_equals_plain_passes(engine, reference, trees):
    states = engine.run(trees)
    paths = [
        (tree.token_ids[path], start)
        for tree in trees
        for path, start in zip(tree.paths, tree.answer_starts, strict=True)
    ]
    for (token_ids, start), rows, logprobs in zip(paths, states.rows("all"), states.answer_logprobs(), strict=True):
        exact_states, exact_logprobs = run_plain_pass(reference, token_ids)
        assert_float16_close(states.by_layer[:, rows].swapaxes(0, 1), exact_states)
        np.testing.assert_allclose(logprobs, exact_logprobs[start - 1 :], atol=2e-3)
    return states


def assert_same_cache(workspace, reference, model, dataset):
    """Assert that both caches have the same items and tokens, and equal values within rounding error."""
    for split in ("train", "val", "test"):
        actual, expected = (source.activations(model, dataset, split) for source in (workspace, reference))
        assert actual.items == expected.items
        assert_float16_close(actual.array("all").states, expected.array("all").states, step_count=2)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            for actual_candidate, expected_candidate in zip(
                actual_item.candidates, expected_item.candidates, strict=True
            ):
                np.testing.assert_array_equal(actual_candidate.token_ids, expected_candidate.token_ids)
                np.testing.assert_allclose(actual_candidate.logprobs, expected_candidate.logprobs, atol=1e-4)
