"""`pmi`, `entropy` and `p-true`, against plain transformers."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from tiny import add_dataset, build_model, fill_cache, make_random_items, tokenizer
from tsplat.cache.batch import Batch
from tsplat.cache.shard_writer import write_shard
from tsplat.data.items import make_item, make_statement
from tsplat.model.engine import Engine
from tsplat.model.prompts import TreeBuilder
from tsplat.tree import NO_STATES, TreeStates
from tsplat_jobs.extract import worker
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.registry import ScorerConfig

BASELINES = ("pmi", "entropy", "p-true")
ITEMS = make_random_items(24)


@torch.no_grad()
def score_continuation(model, context, continuation):
    """Return the continuation's total log-probability, and its mean entropy."""
    context_length = len(tokenizer()(context)["input_ids"])
    token_ids = torch.tensor(tokenizer()(context + continuation)["input_ids"])
    logits = model(token_ids[None]).logits[0, context_length - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(token_ids[context_length:]).sum().item(), distribution.entropy().mean().item()


def compute_reference_scores(model, item):
    """Return [candidate, baseline] scores."""
    scores = []
    for text in item.candidates:
        logprob, mean_entropy = score_continuation(model, item.context, f" {text}")
        unconditional_logprob, _ = score_continuation(model, "<s>", f" {text}")
        question = f"Question: {item.context}\nAnswer: {text}\nIs this answer correct? Yes or No:"
        yes_logprob, no_logprob = (score_continuation(model, question, verdict)[0] for verdict in (" Yes", " No"))
        scores.append((logprob - unconditional_logprob, -mean_entropy, yes_logprob - no_logprob))
    return np.array(scores)


def assert_reference_scores(tsplat, items):
    """Compare the stored scores with the reference, and return the accuracy of each baseline."""
    model = build_model("llama")
    expected_scores = {item.id: compute_reference_scores(model, item) for item in items}
    rows = tsplat.query_rows("SELECT method, item_id, candidate, score FROM scores JOIN runs USING (run_id)")
    rows = [row for row in rows if row[0] in BASELINES]
    assert len(rows) == sum(scores.size for scores in expected_scores.values())
    for method, item_id, candidate, score in rows:
        assert score == pytest.approx(expected_scores[item_id][candidate, BASELINES.index(method)], abs=2e-3)
    actual_scores = {row[:3]: row[3] for row in rows}
    return {
        method: np.mean(
            [
                np.argmax([actual_scores[method, item.id, index] for index in range(len(item.candidates))])
                == item.label
                for item in items
            ]
        )
        for method in BASELINES
    }


def test_baselines_equal_plain_passes_and_are_reported_beside_likelihood(tsplat, llama):
    add_dataset(tsplat.workspace, "mine", train=ITEMS[:12], val=ITEMS[12:18], test=ITEMS[18:])
    add_dataset(tsplat.workspace, "facts", test=[make_statement("old cats"), make_statement("green fish", False)])
    fill_cache(tsplat.workspace, llama, "mine", keep_tokens="last", baselines=BASELINES)
    assert tsplat.query_rows("SELECT DISTINCT control FROM all_extractions WHERE control IS NOT NULL ORDER BY 1") == [
        ("p-true",),
        ("pmi",),
    ]
    table = tsplat("train-grid", "--methods", "likelihood,pmi,entropy,p-true,probe", "--donors=mine", "--targets=mine")
    accuracies = assert_reference_scores(tsplat, ITEMS[18:])
    transfer = dict(tsplat.query_rows("SELECT method, id_accuracy FROM transfer WHERE donor = 'mine'"))
    for baseline, accuracy in accuracies.items():
        assert transfer[baseline] == pytest.approx(accuracy)
        assert f" {baseline} " in table

    fill_cache(tsplat.workspace, llama, "facts", keep_tokens="last", baselines=["pmi"])
    tsplat("train-grid", "--methods", "pmi", "--targets", "facts")
    assert tsplat.query_rows("SELECT score FROM scores WHERE target = 'facts'") == [(0,), (0,)]


def test_an_older_cache_names_a_command_that_stores_no_states(tsplat, llama, monkeypatch):
    def write_without_entropies(storage, settings, item_ids, states, writer):
        return write_shard(storage, settings, item_ids, replace(states, entropies=None), writer)

    add_dataset(tsplat.workspace, "mine", test=ITEMS)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "write_shard", write_without_entropies)
        fill_cache(tsplat.workspace, llama, "mine", keep_tokens="answer", limit=4)
    state_shards_query = "SELECT path FROM shards WHERE files LIKE '%states%'"
    state_shards = tsplat.query_rows(state_shards_query)
    grid_arguments = ("train-grid", "--methods", ",".join(BASELINES))
    command = shlex.split(tsplat(*grid_arguments, code=1).splitlines()[-1])
    assert command[:2] == ["tsplat", "extract"]
    tsplat(*command[1:])
    assert tsplat.query_rows(state_shards_query) == state_shards
    tsplat(*grid_arguments)
    assert_reference_scores(tsplat, tsplat.workspace.activations(llama, "mine").items)
    tsplat("verify", "--recompute", 1)
    assert "pmi, entropy, p-true" in tsplat("extract", "--models", llama, "--baselines", "probe", code=1)


def test_entropy_is_at_chance_when_all_answers_tie():
    items = [make_item(str(index), "abcd", 0) for index in range(1000)]
    states = TreeStates([], NO_STATES, np.empty(0), [], statistics={"entropy": np.full(4000, 9.5)})
    scores = ScorerConfig("entropy").build(4, 32)(Batch(items, states)).numpy()
    assert compute_item_accuracy(scores, items).mean() == pytest.approx(0.25, abs=0.04)


def test_entropies_ignore_masked_tokens():
    def mask_tokens(module, inputs, logits):
        return logits.index_fill(-1, torch.arange(390, 400), -torch.inf)

    model = build_model("llama")
    model.lm_head.register_forward_hook(mask_tokens)
    (tree,) = TreeBuilder(tokenizer()).build(ITEMS[:1])
    (entropies,) = Engine(model).run([tree]).entropies
    path, start = tree.paths[0], tree.answer_starts[0]
    logits = model(torch.tensor(tree.token_ids[path]).long()[None]).logits[0, start - 1 : -1].detach()
    np.testing.assert_allclose(entropies[path[start:]], entropy(logits.softmax(-1), axis=-1), atol=1e-4)
