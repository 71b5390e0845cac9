"""`generate`, and the commands that follow it, on a tiny model."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from tiny import make_random_rows, write_jsonl
from tsplat.model.generation import Sampler

QUESTIONS = list(dict.fromkeys(row["question"] for row in make_random_rows(60)))
GRADER = "def grade(answer, references):\n    return len(answer.encode()) % 2 == 0, answer[:1]\n"
LIST_SAMPLES = "SELECT context, list_transform(samples, lambda i: choices[i + 1]) FROM items WHERE dataset = ?"


@pytest.fixture(scope="module")
def generate(module_tsplat, llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("questions")
    (directory / "grader.py").write_text(GRADER)
    file = write_jsonl(directory / "q.jsonl", [{"question": text, "answer": ["Paris", "Rome"]} for text in QUESTIONS])
    options = ("--samples", 4, "--max-new-tokens", 2, "--temperature", 0.3, "--split", "50/20/30")

    def run(name, *arguments, command=module_tsplat, code=0):
        grader = f"{directory}/grader.py:grade"
        return command(
            "generate",
            "--model",
            llama,
            "--file",
            file,
            "--name",
            name,
            "--grader",
            grader,
            *options,
            *arguments,
            code=code,
        )

    run("mine")
    return run


@pytest.fixture(scope="module")
def grid(module_tsplat, generate, llama):
    module_tsplat("extract", "--models", llama, "--datasets", "mine")
    methods = "likelihood,length,probe,mass-mean,lda,attention-probe,motion,three-stream,three-stream-plus,ensemble"
    return module_tsplat("train-grid", "--methods", methods, "--seeds", 0, "--epochs", 1)


def test_answers_are_graded_and_keep_their_provenance(module_tsplat, generate):
    rows = module_tsplat.query_rows("SELECT text, is_correct, n_samples FROM candidates WHERE dataset = 'mine'")
    assert all(is_correct == (len(text.encode()) % 2 == 0) for text, is_correct, _ in rows)
    assert max(sample_count for *_, sample_count in rows) > 1
    assert {*module_tsplat.query_rows("SELECT list_bool_or(labels), list_bool_and(labels) FROM items")} == {
        (False, False),
        (True, False),
        (True, True),
    }
    ((generation,),) = module_tsplat.query_rows("SELECT DISTINCT generation FROM splits WHERE dataset = 'mine'")
    assert json.loads(generation).items() >= {"sample_count": 4, "temperature": 0.3, "seed": 0, "prompt": "qa"}.items()


def test_a_rerun_samples_only_the_missing_questions(module_tsplat, generate, tsplat, monkeypatch):
    generate("part", "--limit", 40, command=tsplat)
    prompt_counts = []
    sample_answers = Sampler.sample_answers

    def count_prompts(self, prompts):
        prompt_counts.append(len(prompts))
        return sample_answers(self, prompts)

    monkeypatch.setattr(Sampler, "sample_answers", count_prompts)
    generate("mine", command=tsplat)
    generate("mine", command=tsplat)
    assert prompt_counts == [len(QUESTIONS) - 40]
    expected = dict(module_tsplat.query_rows(LIST_SAMPLES, "mine"))
    assert dict(tsplat.query_rows(LIST_SAMPLES, "mine")) == expected

    for path in Path(tsplat.workspace.location).glob("generations/*/*.json"):
        path.write_text(path.read_text().replace("true", "false"))
    generate("mine", command=tsplat)
    assert prompt_counts[1:] == [len(QUESTIONS)]
    generate("other", "--seed", 1, command=tsplat)
    assert dict(tsplat.query_rows(LIST_SAMPLES, "other")) != expected


def test_a_single_split_replaces_only_itself(generate, tsplat):
    generate("mine", "--split", "train", command=tsplat)
    generate("mine", "--split", "test", "--limit", 10, command=tsplat)
    item_counts = dict(tsplat.query_rows("SELECT split, n_items FROM splits"))
    assert (item_counts["test"], sum(item_counts.values())) == (10, len(QUESTIONS))


def test_ray_gives_the_same_samples(module_tsplat, generate, tsplat):
    generate("mine", "--executor", "ray", command=tsplat)
    assert dict(tsplat.query_rows(LIST_SAMPLES, "mine")) == dict(module_tsplat.query_rows(LIST_SAMPLES, "mine"))


def test_invalid_settings_are_refused(generate, tsplat):
    assert "ends where the answer starts" in generate("a", "--prompt", "verify", command=tsplat, code=1)
    assert "exceeds the model's limit" in generate("a", "--max-new-tokens", 500, command=tsplat, code=1)
    assert "expected a number in the references" in generate("a", "--grader", "numeric", command=tsplat, code=1)
    assert tsplat.query_rows("FROM splits") == []


def test_show_uses_the_prompt_of_generation_before_any_extraction(generate, tsplat, llama):
    generate("few", "--limit", 20, command=tsplat)
    output = tsplat("show", "few", 0, "--model", llama)
    assert output == tsplat("show", "few", 0, "--model", llama, "--prompt", "qa")
    assert "Answer:" in output


def test_extraction_uses_the_prompt_of_generation(module_tsplat, grid, llama):
    assert module_tsplat.query_rows("SELECT DISTINCT prompt FROM extractions") == [("qa",)]
    error = module_tsplat("extract", "--models", llama, "--datasets", "mine", "--prompt", "lettered", code=1)
    assert "labelled answers, which have no choices" in error
    assert "generated with the prompt 'qa'" in module_tsplat("extract", "--models", llama, code=1)


def test_metrics_equal_those_of_one_row_for_each_sample(module_tsplat, grid):
    results = module_tsplat.workspace.sql("FROM results").to_pylist()
    assert len(results) == 11 and all(result["method"] in grid for result in results)
    for result in results:
        rows = module_tsplat.query_rows(
            """SELECT item_id, score, coalesce(p_correct, score), labels[candidate + 1], final_answers[candidate + 1]
               FROM (SELECT *, unnest(samples) AS candidate, generate_subscripts(samples, 1) AS sample FROM items)
               JOIN scores USING (item_id, candidate) WHERE run_id = ? ORDER BY item_id, sample""",
            result["run_id"],
        )
        _, _, ranking_scores, labels, _ = zip(*rows, strict=True)
        assert result["auc"] == pytest.approx(roc_auc_score(labels, ranking_scores))
        assert result["auprc"] == pytest.approx(average_precision_score(labels, ranking_scores))
        samples_by_item = defaultdict(list)
        for item_id, score, _, label, final_answer in rows:
            samples_by_item[item_id].append((score, label, final_answer.lower()))
        all_samples = samples_by_item.values()
        best_of_n = [np.mean([label for score, label, _ in group if score == max(group)[0]]) for group in all_samples]
        assert result["accuracy"] == pytest.approx(np.mean(best_of_n))
        assert result["first_sample_accuracy"] == pytest.approx(np.mean([group[0][1] for group in all_samples]))
        assert result["oracle_accuracy"] == pytest.approx(
            np.mean([any(row[1] for row in group) for group in all_samples])
        )
        for group in all_samples if result["method"] == "majority-vote" else ():
            votes = Counter(final_answer for *_, final_answer in group)
            assert [score for score, *_ in group] == [votes[final_answer] / len(group) for *_, final_answer in group]


def test_the_report_has_the_stored_metrics_and_both_curves(module_tsplat, grid, tmp_path):
    module_tsplat("report", "--out", tmp_path)
    page, table = (tmp_path / "index.html").read_text(), (tmp_path / "tables/answers-1.csv").read_text().splitlines()
    assert "Risk against coverage" in page and "Best-of-n on" in page
    columns = "auc, auc_ci_low, auc_ci_high, auprc, error_auprc, aurc, accuracy, ci_low, ci_high"
    (expected,) = module_tsplat.query_rows(f"SELECT {columns} FROM results WHERE method = 'ensemble'")
    (cells,) = (line.split(",")[1:] for line in table if line.startswith("ensemble"))
    assert list(map(float, cells)) == pytest.approx([100 * value for value in expected])


def test_baselines_and_recorded_scores_cover_the_questions_that_a_donor_lacks(module_tsplat, grid, llama, tmp_path):
    rows = module_tsplat.workspace.sql(
        """SELECT context AS id, context AS question, choices[sample + 1] AS answer, labels[sample + 1] AS label
           FROM (SELECT *, unnest(samples) AS sample FROM items WHERE dataset = 'mine' ORDER BY split = 'test')"""
    ).to_pylist()[-120:]
    file = write_jsonl(tmp_path / "answers.jsonl", rows)
    module_tsplat("ingest", "--file", file, "--name", "mixed")
    module_tsplat("extract", "--models", llama, "--datasets", "mixed", "--prompt", "qa")
    table = module_tsplat("train-grid", "--targets", "mixed", "--methods", "likelihood,calibrated-likelihood")
    query = "SELECT run_id, n_items, n_left_out, accuracy FROM results WHERE target = 'mixed' AND method = ?"
    ((run_id, item_count, left_out_count, accuracy),) = module_tsplat.query_rows(query, "calibrated-likelihood")
    assert left_out_count > 0
    likelihood_cells = next(line for line in table.splitlines() if " likelihood" in line).split()
    assert (likelihood_cells[2], likelihood_cells[-3]) == (str(item_count), f"{100 * accuracy:.1f}")

    (tmp_path / "scores.jsonl").write_text(module_tsplat("score", "--detector", run_id, file))
    options = ("--model", llama, "--method", "copy", "--target", "mixed", "--donor", "mine")
    module_tsplat("record", tmp_path / "scores.jsonl", *options)
    assert module_tsplat.query_rows(query, "copy")[0][1:] == (item_count, left_out_count, pytest.approx(accuracy))
