"""Step-labelled solutions, from ingestion to the report, against plain forward passes of a tiny model."""

import json
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import tsplat as api
from conftest import Command
from tiny import WORDS, build_model, make_random_rows, tokenizer, write_jsonl
from tsplat.workspace import Workspace

POOLED_METHODS = "probe,lda,three-stream-plus,ensemble"
STEP_SCORES = """
    SELECT method, item_id, candidate, step, score FROM step_scores JOIN runs USING (run_id)
    WHERE list_contains(string_split(?, ','), method) ORDER BY ALL"""


def make_solutions():
    """The first incorrect step ends in a number."""
    rng = random.Random(0)
    rows = []
    for question_index in range(70):
        question = f"{' '.join(rng.choices(WORDS, k=4))} {question_index}?"
        for _ in range(rng.randint(1, 2)):
            steps = [" ".join(rng.choices(WORDS, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
            first_error = rng.choice([-1, rng.randrange(len(steps))])
            if first_error >= 0:
                steps[first_error] += " 777"
            rows.append({"question": question, "steps": steps, "first_error": first_error})
    return rows + rows[:5]


ROWS = make_solutions()


def run_grid(command, llama, methods, *extract_options):
    api.ingest(command.workspace, ROWS, name="solutions", split="50/20/30")
    command("extract", "--models", llama, "--datasets", "solutions", *extract_options)
    return command("train-grid", "--methods", methods, "--seeds", 0, "--epochs", 1)


@pytest.fixture(scope="module")
def grid(module_tsplat, llama):
    return run_grid(module_tsplat, llama, f"{POOLED_METHODS},attention-probe,motion,likelihood")


@pytest.fixture(scope="module")
def pooled_tsplat(tmp_path_factory, llama):
    command = Command(Workspace(tmp_path_factory.mktemp("pooled"), create=True))
    run_grid(command, llama, POOLED_METHODS, "--for-methods", POOLED_METHODS)
    return command


def get_run_id(command, method):
    return command.query_rows("SELECT run_id FROM runs WHERE method = ? AND variant = 'standard'", method)[0][0]


def test_step_states_and_likelihoods_equal_a_plain_pass_over_the_prefix(module_tsplat, pooled_tsplat, grid, llama):
    model = build_model("llama")
    cache, pooled_cache = (
        command.workspace.activations(llama, "solutions", "test") for command in (module_tsplat, pooled_tsplat)
    )
    likelihoods = {tuple(row[1:4]): row[4] for row in module_tsplat.query_rows(STEP_SCORES, "step-likelihood")}
    for index, item in enumerate(cache.items[:4]):
        (batch,) = pooled_cache[[index]].view_steps(labelled_only=False).batches(1, layers=[1])
        last_states = cache[[index]].view_steps(labelled_only=False).array(layers=[1]).states[:, 0]
        keys = [(candidate, step) for candidate, ends in enumerate(item.step_ends) for step in range(len(ends))]
        for row, (candidate, step) in enumerate(keys):
            texts = [text + "\n" for text in item.get_steps(candidate)]
            token_ids = tokenizer()(f"{item.context} {''.join(texts[: step + 1])}")["input_ids"]
            start = len(tokenizer()(f"{item.context} {''.join(texts[:step])}".rstrip(" "))["input_ids"])
            with torch.no_grad():
                outputs = model(torch.tensor([token_ids]), output_hidden_states=True)
            logprobs = outputs.logits[0, start - 1 : -1].log_softmax(1)[
                range(len(token_ids) - start), token_ids[start:]
            ]
            states = outputs.hidden_states[2][0, start:]
            assert likelihoods[item.id, candidate, step] == pytest.approx(float(logprobs.mean()), abs=1e-4)
            np.testing.assert_allclose(last_states[row], states[-1], atol=0.01)
            np.testing.assert_allclose(batch.last()[row, 0], states[-1], atol=0.01)
            unit_mean = (states / states.norm(dim=1, keepdim=True)).mean(0)
            np.testing.assert_allclose(batch.trees.step_means[0, row], unit_mean, atol=1e-3)


def test_a_pooled_cache_is_smaller_and_gives_the_same_scores(module_tsplat, pooled_tsplat, grid, llama):
    expected, actual = (command.query_rows(STEP_SCORES, POOLED_METHODS) for command in (module_tsplat, pooled_tsplat))
    assert [row[:4] for row in actual] == [row[:4] for row in expected]
    assert [row[4] for row in actual] == pytest.approx([row[4] for row in expected], abs=0.02)
    assert pooled_tsplat.query_rows("SELECT DISTINCT tokens FROM extractions") == [("steps",)]
    full_size, pooled_size = (
        command.query_rows("SELECT sum(bytes) FROM shards")[0][0] for command in (module_tsplat, pooled_tsplat)
    )
    assert pooled_size < 0.5 * float(full_size)
    assert "keeps states pooled by step" in pooled_tsplat("train-grid", "--methods", "attention-probe", code=1)
    with pytest.raises(api.TsplatError, match="has only last tokens"):
        pooled_tsplat.workspace.activations(llama, "solutions", "test").array("answer", pooling="mean")
    pooled_tsplat("verify", "--recompute", 3)


def test_step_metrics_follow_their_definitions(module_tsplat, grid):
    query = "SELECT results.*, step_threshold FROM results JOIN runs USING (run_id)"
    results = {row["method"]: row for row in module_tsplat.workspace.sql(query).to_pylist()}
    assert results.pop("motion")["step_auc"] is results.pop("likelihood")["step_auc"] is None
    assert len(results) == 8 and results["probe"]["step_auc"] > 0.8
    for result in results.values():
        solutions = module_tsplat.query_rows(
            """SELECT list(step_scores.score ORDER BY step), list(is_error ORDER BY step),
                      list(step_scores.text ORDER BY step), any_value(first_error), any_value(n_samples),
                      any_value(scores.score)
               FROM step_scores JOIN candidates USING (item_id, candidate)
               JOIN scores USING (run_id, item_id, candidate) WHERE run_id = ? GROUP BY item_id, candidate""",
            result["run_id"],
        )
        pairs, hits = [], {False: [], True: []}
        for scores, error_flags, texts, first_error, sample_count, solution_score in solutions:
            assert solution_score == min(scores) and texts in [row["steps"] for row in ROWS]
            assert error_flags == [
                None if 0 <= first_error < step else step == first_error for step in range(len(texts))
            ]
            pairs += sample_count * [pair for pair in zip(error_flags, scores, strict=True) if pair[0] is not None]
            prediction = next((step for step, score in enumerate(scores) if score < result["step_threshold"]), -1)
            hits[first_error == -1] += sample_count * [prediction == first_error]
        error_accuracy, correct_accuracy = map(np.mean, hits.values())
        assert result["step_auc"] == pytest.approx(1 - roc_auc_score(*zip(*pairs, strict=True)))
        assert (result["first_error_accuracy"], result["no_error_accuracy"]) == pytest.approx(
            (error_accuracy, correct_accuracy)
        )
        assert result["step_f1"] == pytest.approx(
            2 * error_accuracy * correct_accuracy / (error_accuracy + correct_accuracy)
        )
    assert "Steps of solutions" in grid


@pytest.mark.parametrize("method", ["ensemble", "attention-probe", "step-position", "motion"])
def test_live_scores_never_depend_on_later_text(module_tsplat, grid, method):
    steps = ["the quick fox", "a dog 7", "went to Paris"]
    rows = [{"question": "old cats?", "answer": "\n".join(steps[:step_count])} for step_count in (3, 2)]
    run_id, workspace = get_run_id(module_tsplat, method), module_tsplat.workspace
    plain_scores = [row.scores[0] for row in api.score(run_id, rows, workspace=workspace)]
    for per in ("step", "token"):
        long_row, short_row = api.score(run_id, rows, workspace=workspace, per=per)
        (long_scores,), (short_scores,) = (getattr(row, f"{per}_scores") for row in (long_row, short_row))
        assert len(long_scores) > len(short_scores) > 1
        assert long_scores[: len(short_scores)] == pytest.approx(short_scores, abs=0.01)
        assert [*long_row.scores, *short_row.scores] == pytest.approx(plain_scores, abs=0.01)
    assert "".join(long_row.tokens[0]).strip() == rows[0]["answer"]


def test_live_step_scores_equal_the_stored_ones(pooled_tsplat, tmp_path):
    run_id = get_run_id(pooled_tsplat, "ensemble")
    solutions = pooled_tsplat.query_rows(
        """SELECT context, list(text ORDER BY step), list(score ORDER BY step)
           FROM step_scores JOIN items USING (item_id) WHERE run_id = ?
           GROUP BY context, candidate ORDER BY ALL LIMIT 5""",
        run_id,
    )
    file = write_jsonl(
        tmp_path / "new.jsonl", [{"question": question, "steps": steps} for question, steps, _ in solutions]
    )
    lines = pooled_tsplat("score", "--detector", run_id, file, "--per", "step").splitlines()
    detector = api.load_detector(run_id, pooled_tsplat.workspace)
    for output, (question, steps, expected) in zip(map(json.loads, lines), solutions, strict=True):
        assert output["step_scores"][0] == pytest.approx(expected, abs=0.02)
        assert detector.score_steps(question, steps) == pytest.approx(expected, abs=0.02)
        is_flagged = [score < detector.step_threshold for score in output["step_scores"][0]]
        assert output["first_errors"] == [is_flagged.index(True) if any(is_flagged) else -1]


def test_the_report_shades_steps_and_has_the_stored_metrics(pooled_tsplat, tmp_path):
    pooled_tsplat("report", "--out", tmp_path)
    page, table = (tmp_path / "index.html").read_text(), (tmp_path / "tables/steps-1.csv").read_text().splitlines()
    assert "An erroneous solution" in page and "background: rgb(0 0 0 /" in page
    columns = "step_auc, step_auc_ci_low, step_auc_ci_high, step_f1, step_f1_ci_low, step_f1_ci_high"
    (expected,) = pooled_tsplat.query_rows(f"SELECT {columns} FROM results WHERE method = 'probe'")
    (cells,) = (line.split(",")[1:7] for line in table if line.startswith("probe"))
    assert list(map(float, cells)) == pytest.approx([100 * value for value in expected])


def test_steps_are_never_truncated_and_a_dataset_without_steps_joins_their_cache(pooled_tsplat, llama):
    extract = ("extract", "--models", llama, "--for-methods", POOLED_METHODS, "--datasets")
    assert "depend on later text" in pooled_tsplat(*extract, "solutions", "--max-tokens", 20, code=1)
    api.ingest(pooled_tsplat.workspace, make_random_rows(8), name="choices")
    pooled_tsplat(*extract, "choices")
    assert pooled_tsplat.query_rows("SELECT count(DISTINCT cache_id) FROM extractions") == [(1,)]
    error = pooled_tsplat("train-grid", "--methods", "probe", "--targets", "choices", code=1)
    assert "these targets have none: choices" in error
