"""What `results`, `transfer`, `scores` and the printed table hold after edits, other prompts and overlapping data."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tiny import REPOSITORY_ROOT, add_dataset, fill_cache, make_random_items, make_random_rows, save_model, write_jsonl
from tsplat.data.items import make_item, make_statement

QUICK_OPTIONS = ("--seeds", 0, "--epochs", 1)


def add_cached_dataset(workspace, model, name, **splits):
    add_dataset(workspace, name, **splits)
    fill_cache(workspace, model, name)


def relabel_items(items, item_count=2):
    return [replace(item, labels=item.labels[-1:] + item.labels[:-1]) for item in items[:item_count]] + items[
        item_count:
    ]


def record_scores(tsplat, directory, scores, *options, model="m", code=0):
    path = write_jsonl(
        directory / "scores.jsonl", [{"id": item_id, "scores": values} for item_id, values in scores.items()]
    )
    return tsplat("record", path, "--model", model, "--method", "judge", *options, code=code)


def make_perfect_scores(items):
    return {item.id: [int(index == item.label) for index in range(len(item.candidates))] for item in items}


def parse_table_row(table, method):
    """Return the numbers in the method's first row, in percent."""
    line = next(line for line in table.splitlines() if method in line.split())
    return [None if cell == "-" else float(cell) for cell in line.split(method)[1].split()]


def compute_accuracy(tsplat, method, target, items):
    """Return the accuracy on `items`, computed from the stored scores."""
    query = (
        "SELECT item_id, list(score ORDER BY candidate) FROM scores JOIN results USING (run_id, target) "
        "WHERE method = ? AND target = ? GROUP BY 1"
    )
    scores = dict(tsplat.query_rows(query, method, target))
    outcomes = [sum(score >= scores[item.id][item.label] for score in scores[item.id]) == 1 for item in items]
    return sum(outcomes) / len(items)


def test_relabelling_keeps_an_exclusion(tsplat, llama, tmp_path):
    biased_items = [make_item(item.context, ["the quick brown fox", "a"], 0) for item in make_random_items(30, 3)]
    add_cached_dataset(tsplat.workspace, llama, "clean", train=make_random_items(30, 1), test=make_random_items(40, 2))
    add_cached_dataset(tsplat.workspace, llama, "biased", test=biased_items)
    tsplat("audit-length", "--datasets", "clean,biased")
    add_dataset(tsplat.workspace, "biased", test=relabel_items(biased_items))
    assert tsplat.query_rows("SELECT dataset, shortcut FROM verdicts WHERE excluded") == [("biased", None)]
    tsplat("train-grid", "--methods", "likelihood")
    assert tsplat.query_rows("SELECT target FROM results") == [("clean",)]

    # A version without the shortcut passes its audit, and restoring the first version restores the exclusion.
    add_dataset(tsplat.workspace, "biased", test=relabel_items(biased_items, 15))
    tsplat("audit-length", "--datasets", "biased")
    assert not tsplat.query_rows("FROM verdicts WHERE excluded")
    add_dataset(tsplat.workspace, "biased", test=biased_items)
    record_scores(tsplat, tmp_path, make_perfect_scores(biased_items), "--target", "biased")
    assert tsplat.query_rows("SELECT excluded FROM results WHERE target = 'biased'") == [(True,)]


def test_a_new_audit_keeps_the_users_threshold(tsplat, llama):
    items = [
        make_item(item.context, ["the quick fox", "a"], index % 5 // 3)
        for index, item in enumerate(make_random_items(50))
    ]
    add_dataset(tsplat.workspace, "mine", test=items)
    audit_command = ("audit-length", "--datasets", "mine", "--tokenizer", llama, "--length-only")
    tsplat(*audit_command, "--threshold", 0.05)
    add_dataset(tsplat.workspace, "mine", test=relabel_items(items))
    tsplat(*audit_command)
    assert tsplat.query_rows("SELECT threshold, accuracy FROM audits WHERE excluded") == [(0.05, 0.56)]


def test_relabelling_keeps_the_extraction_and_its_limit(tsplat, llama):
    items = sorted(make_random_items(40), key=lambda item: item.id)
    add_dataset(tsplat.workspace, "mine", test=items)
    tsplat("extract", "--models", llama, "--datasets", "mine", "--limit", 10)
    add_dataset(tsplat.workspace, "mine", test=relabel_items(items))
    assert re.search("mine +test +complete +10 of 10", tsplat("status"))
    tsplat("train-grid", "--methods", "likelihood", "--targets", "mine")
    assert tsplat.query_rows("SELECT n_items FROM results") == [(10,)]

    add_dataset(tsplat.workspace, "mine", test=items[1:])
    assert re.search("mine +test +outdated", tsplat("status"))
    assert "--limit 10" in tsplat("train-grid", "--methods", "likelihood", "--targets", "mine", code=1)


def test_recording_fewer_items_replaces_the_earlier_scores(tsplat, tmp_path):
    items = sorted(make_random_items(20), key=lambda item: item.id)
    add_dataset(tsplat.workspace, "mine", test=items)
    record_scores(tsplat, tmp_path, make_perfect_scores(items), "--target", "mine")
    record_scores(tsplat, tmp_path, make_perfect_scores(relabel_items(items[:10])), "--target", "mine")
    assert tsplat.query_rows("SELECT n_items, accuracy FROM results") == [(10, 0.8)]
    assert tsplat.query_rows("SELECT count(DISTINCT item_id) FROM scores") == [(10,)]


def test_recorded_scores_belong_to_one_cache(tsplat, llama, tmp_path):
    items = make_random_items(10)
    add_cached_dataset(tsplat.workspace, llama, "mine", test=items)
    fill_cache(tsplat.workspace, llama, "mine", prompt="qa")
    scores, target_option = make_perfect_scores(items), ("--target", "mine")
    assert "--prompt" in record_scores(tsplat, tmp_path, scores, *target_option, model=llama, code=1)
    record_scores(tsplat, tmp_path, scores, *target_option, "--prompt", "bare", model=llama)
    record_scores(
        tsplat, tmp_path, make_perfect_scores(relabel_items(items)), *target_option, "--prompt", "qa", model=llama
    )
    assert tsplat.query_rows("SELECT prompt, accuracy FROM results") == [("bare", 1)]
    assert tsplat.query_rows("SELECT prompt, accuracy FROM all_results ORDER BY 1") == [("bare", 1), ("qa", 0.8)]


def test_record_requires_candidate_indices_for_repeated_choices(tsplat, tmp_path):
    row = {"id": "q", "question": "Which?", "choices": ["red", "blue", "red", "green"], "answer": "blue"}
    tsplat("ingest", "--file", write_jsonl(tmp_path / "mine.jsonl", [row]), "--name", "mine")
    record_command = ("record", tmp_path / "scores.jsonl", "--model", "m", "--method", "judge", "--target", "mine")
    write_jsonl(tmp_path / "scores.jsonl", [{"id": "q", "scores": [1, 1, 0, 2]}])
    assert "expected 3 scores" in tsplat(*record_command, code=1)
    write_jsonl(tmp_path / "scores.jsonl", [{"id": "q", "scores": [1, 3, 1, 1], "candidates": [0, 1, 0, 2]}])
    tsplat(*record_command)
    assert tsplat.query_rows("SELECT score FROM scores ORDER BY candidate") == [(1,), (3,), (1,)]


def test_another_prompt_supersedes_no_run_and_evaluate_keeps_the_selected_cache(tsplat, llama, tmp_path):
    other_model = save_model("llama", tmp_path / "other", seed=1)
    add_dataset(tsplat.workspace, "mine", train=make_random_items(30, 1), test=make_random_items(40, 2))
    for model in (llama, other_model):
        for prompt in ("bare", "qa"):
            fill_cache(tsplat.workspace, model, "mine", prompt=prompt)
    tsplat("train-grid", "--models", llama, "--prompt", "bare", "--methods", "probe")
    ((run_id,),) = tsplat.query_rows("SELECT run_id FROM results")
    tsplat("train-grid", "--prompt", "qa", "--methods", "likelihood")
    assert tsplat.query_rows("SELECT DISTINCT status FROM runs") == [("complete",)]
    expected = tsplat.query_rows("SELECT model, method, prompt FROM results ORDER BY ALL")
    assert expected == sorted((model, "likelihood", "qa") for model in (llama, other_model))
    tsplat("evaluate", run_id, "--models", other_model)
    assert tsplat.query_rows("SELECT model, method, prompt FROM results ORDER BY ALL") == expected


def test_no_accuracy_includes_the_donors_items(tsplat, llama):
    train_items, val_items, unseen_items = make_random_items(24, 1), make_random_items(6, 2), make_random_items(20, 3)
    add_cached_dataset(
        tsplat.workspace, llama, "donor", train=train_items, val=val_items, test=make_random_items(20, 4)
    )
    add_cached_dataset(tsplat.workspace, llama, "mixed", test=[*train_items[:12], *unseen_items, *val_items[:2]])
    add_cached_dataset(tsplat.workspace, llama, "copy", test=train_items)
    claims = [
        make_statement(f"{item.context} {item.candidates[0]}.", item.label == 0)
        for item in (*train_items, *unseen_items)
    ]
    add_cached_dataset(tsplat.workspace, llama, "claims", test=claims)
    dataset_options = ("--donors", "donor", "--targets", "donor,mixed,copy,claims")
    table = tsplat("train-grid", *dataset_options, "--methods", "likelihood,probe")

    assert tsplat.query_rows("SELECT target, n_items, n_left_out FROM results WHERE method = 'probe' ORDER BY 1") == [
        ("claims", 20, 24),
        ("copy", 0, 24),
        ("donor", 20, 0),
        ("mixed", 20, 14),
    ]
    query = "SELECT DISTINCT item_id FROM scores JOIN runs USING (run_id) WHERE method = 'probe' AND target = 'mixed'"
    assert {item_id for (item_id,) in tsplat.query_rows(query)} == {item.id for item in unseen_items}
    for method in ("likelihood", "probe"):
        expected = compute_accuracy(tsplat, method, "mixed", unseen_items)
        actual = tsplat.query_rows("SELECT donor, ood_accuracy, n_targets FROM transfer WHERE method = ?", method)
        assert actual == [("donor", pytest.approx(expected), 1)]
        _, mixed_accuracy, copy_accuracy, _, _, ood_accuracy = parse_table_row(table, method)
        assert (mixed_accuracy, copy_accuracy, ood_accuracy) == (
            pytest.approx(100 * expected),
            None,
            pytest.approx(100 * expected),
        )
    statement_table = table.partition("Statements, by AUC")[2]
    ((auc,),) = tsplat.query_rows("SELECT 100 * auc FROM results WHERE method = 'probe' AND target = 'claims'")
    assert parse_table_row(statement_table, "probe")[0] == pytest.approx(auc, abs=0.051)
    assert parse_table_row(statement_table, "likelihood")[0] is None
    assert "14 of the 34 test items of mixed" in table and Path(tsplat("report").strip()).exists()


def test_recorded_scores_leave_out_the_donors_items(tsplat, tmp_path):
    train_items, unseen_items = make_random_items(20, 1), make_random_items(10, 2)
    add_dataset(tsplat.workspace, "donor", train=train_items)
    add_dataset(tsplat.workspace, "mixed", test=train_items + unseen_items)
    scores = make_perfect_scores(train_items + relabel_items(unseen_items, 5))
    record_scores(tsplat, tmp_path, scores, "--target", "mixed", "--donor", "donor")
    assert tsplat.query_rows("SELECT accuracy, n_items, n_left_out FROM results") == [(0.5, 10, 20)]


def test_a_format_1_result_with_shared_items_is_hidden_until_it_is_scored_again(tsplat, llama):
    from tsplat.catalog.records import EvaluationRecord

    train_items, catalog = make_random_items(30, 1), tsplat.workspace.catalog
    add_cached_dataset(tsplat.workspace, llama, "donor", train=train_items)
    add_cached_dataset(tsplat.workspace, llama, "mixed", test=train_items[:10] + make_random_items(20, 2))
    grid_command = ("train-grid", "--donors", "donor", "--targets", "mixed", "--methods", "likelihood,probe")
    tsplat(*grid_command)
    expected = tsplat.query_rows("FROM transfer ORDER BY ALL")
    records = catalog.select(EvaluationRecord, "FROM evaluation_records WHERE split = 'test'")
    format_1_records = [replace(record, record_id="0", left_out=None, outcomes=None, n_items=30) for record in records]
    catalog.publish(format_1_records, supersedes={record.record_id for record in records})
    assert tsplat.query_rows("SELECT method FROM results") == [("likelihood",)]
    tsplat(*grid_command)
    assert tsplat.query_rows("FROM transfer ORDER BY ALL") == expected


def test_the_manuals_queries_keep_the_baselines_and_agree_with_results(tsplat, llama, tmp_path):
    rows = [row | {"subject": "all"} for row in make_random_rows(90)]
    tsplat("ingest", "--file", write_jsonl(tmp_path / "a.jsonl", rows), "--name", "mine", "--split", "40/25/35")
    fill_cache(tsplat.workspace, llama, "mine")
    add_cached_dataset(tsplat.workspace, llama, "other", test=make_random_items(40, 5))
    table = tsplat("train-grid", "--methods", "likelihood,direction", *QUICK_OPTIONS)
    page = (REPOSITORY_ROOT / "docs/catalog.md").read_text()
    accuracies = {
        (method, target): accuracy
        for method, target, accuracy in tsplat.query_rows("SELECT method, target, accuracy FROM results")
    }

    first_query = re.search(r'tsplat sql "(.*)"', page)[1]
    means = {row["method"]: row["ood_accuracy"] for row in json.loads(tsplat("sql", first_query, "--format", "json"))}
    assert means == {method: accuracies[method, "other"] for method in ("likelihood", "direction")}
    assert parse_table_row(table, "likelihood")[-1] == pytest.approx(100 * means["likelihood"], abs=0.051)
    per_item_query = re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1].replace("'mmlu'", "'mine'")
    assert tsplat.query_rows(per_item_query) == [("all", pytest.approx(accuracies["likelihood", "mine"]))]
    assert tsplat.query_rows("SELECT DISTINCT split FROM scores") == [("test",)]
    assert tsplat.query_rows("FROM all_scores WHERE split = 'val'")

    train_cache = tsplat.workspace.activations(llama, "mine", "train")
    ((run_id, step_count, train_accuracy),) = tsplat.query_rows(
        "SELECT run_id, n_steps, train_accuracy FROM runs WHERE path IS NOT NULL"
    )
    questions = [{"question": item.context, "choices": item.candidates} for item in train_cache.items]
    output = tsplat("score", "--detector", run_id, write_jsonl(tmp_path / "train.jsonl", questions))
    is_correct = [
        json.loads(line)["selected"] == item.label
        for line, item in zip(output.splitlines(), train_cache.items, strict=True)
    ]
    assert (step_count, train_accuracy) == (1, pytest.approx(sum(is_correct) / len(is_correct)))
