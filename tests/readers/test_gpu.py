"""The GPU path against the CPU's, in this process and through the command on real Ray."""

import json

import numpy as np
import pytest
import torch
from test_readers import CPU, build_scorer, compute_step_gradients, make_mixed_source, make_signal_source

from tiny import (
    ARCHITECTURES,
    add_dataset,
    build_model,
    make_random_items,
    make_random_rows,
    run_plain_pass,
    write_jsonl,
)
from tsplat.model.engine import Engine
from tsplat.tree import TokenTree
from tsplat_jobs.studies import STUDIES
from tsplat_readers.kernels import lstm
from tsplat_readers.learner import Step, TrainingConfig
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import score_all
from tsplat_readers.trainer import fit
from tsplat_readers.training.synthetic import SyntheticSource

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")
CONFIGS = {
    f"{variant.method} {variant.variant}": variant.scorer_config
    for study in STUDIES.values()
    for variant in study.variants
} | {f"{name} {STANDARD_VARIANT}": variants[STANDARD_VARIANT] for name, variants in METHODS.items()}


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "bert"])
def test_the_engine_equals_plain_passes_on_a_cpu(architecture, dtype, tolerance):
    trees = SyntheticSource.generate_random(20, 1, 1, question=8, answer=3).trees
    texts = [[(tree.token_ids[path] % 400).tolist() for path in tree.paths] for tree in trees]
    trees = [
        TokenTree.merge(sequences, tree.answer_starts, tree.bare_lengths)
        for sequences, tree in zip(texts, trees, strict=True)
    ]
    model = build_model(architecture)
    expected = [run_plain_pass(model, text) for sequences in texts for text in sequences]
    states = Engine(model.to(GPU, dtype), micro_batch_tokens=100).run(trees)
    actual = states.by_layer[:, np.concatenate(states.rows("all"))].swapaxes(0, 1).astype(np.float32)
    errors = compute_relative_errors(actual, np.concatenate([layers for layers, _ in expected]))
    assert (errors.max() if dtype == torch.float32 else errors.mean()) < tolerance
    actual_logprobs = states.answer_logprobs()
    expected_logprobs = [
        logprobs[-len(answer) :] for answer, (_, logprobs) in zip(actual_logprobs, expected, strict=True)
    ]
    assert compute_relative_errors(np.concatenate(actual_logprobs), np.concatenate(expected_logprobs)) < tolerance


@pytest.mark.parametrize("name", [name for name, config in CONFIGS.items() if config.has_seed])
def test_gradients_equal_the_cpus(name):
    source, gradients = make_mixed_source(), []
    for device in (CPU, GPU):
        reader = CONFIGS[name].build(8, 16, 0)
        step = Step(source, range(len(source.items)), 0, TrainingConfig(), np.random.default_rng(0), device)
        compute_step_gradients(reader, step)
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in reader.parameters()]))
    # The motion reader trains in TF32.
    assert compute_relative_errors(*map(np.asarray, gradients)) < 1e-2


def test_triton_is_used_at_the_papers_size():
    assert lstm._load_recurrence(GPU, 128) and not lstm._load_recurrence(GPU, 256)


@pytest.mark.parametrize("method", ["probe", "motion", "three-stream", "three-stream-plus"])
def test_training_repeats_exactly_and_scores_as_on_a_cpu(method):
    train, val, test = (make_signal_source("before the last token", 160, seed) for seed in (1, 2, 3))
    scores = []
    for reader in (build_scorer(method), build_scorer(method)):
        fit(reader, train, val, TrainingConfig(epochs=2, step_items=16))
        scores.append(score_all([reader.to(GPU).eval()], test, GPU))
    assert np.array_equal(*scores)
    np.testing.assert_allclose(score_all([reader.to(CPU)], test, CPU), scores[0], atol=1e-3)


def test_the_commands(ray, tsplat, llama, tmp_path):
    add_dataset(tsplat.workspace, "mine", train=make_random_items(80, 1), test=make_random_items(30, 2))
    tsplat("extract", "--models", llama, "--datasets", "mine", "--baselines", "pmi,p-true")
    assert tsplat.query_rows("SELECT DISTINCT dtype FROM extractions") == [("bfloat16",)]
    assert "differ from the model by at most" in tsplat("verify", "--recompute", 20)
    tsplat("train-grid", "--methods", ",".join(METHODS), "--seeds", 0, "--epochs", 2)
    assert {method for (method,) in tsplat.query_rows("SELECT method FROM results")} == set(METHODS)
    tsplat("study", "wording", "--epochs", 2)

    ((run_id,),) = tsplat.query_rows("SELECT run_id FROM results WHERE method = 'three-stream-plus'")
    cached_scores = dict(
        tsplat.query_rows(
            "SELECT item_id, list(score ORDER BY candidate) FROM scores WHERE run_id = ? GROUP BY 1", run_id
        )
    )
    output = tsplat("score", "--detector", run_id, write_jsonl(tmp_path / "new.jsonl", make_random_rows(30, 2)))
    live_scores = [score for line in output.splitlines() for score in json.loads(line)["scores"]]
    assert (
        np.corrcoef(live_scores, [score for item in make_random_items(30, 2) for score in cached_scores[item.id]])[0, 1]
        > 0.99
    )
