"""The main job through the command. The `grid` fixture runs on real Ray."""

import json
import shlex
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tsplat as api
from tiny import (
    assert_float16_close,
    build_model,
    fill_cache,
    make_random_rows,
    run_plain_pass,
    save_model,
    write_jsonl,
)

QUICK_OPTIONS = ("--seeds", "0", "--epochs", "1")


def ingest_rows(tsplat, directory, name, rows, split):
    return tsplat("ingest", "--file", write_jsonl(directory / f"{name}.jsonl", rows), "--name", name, "--split", split)


@pytest.fixture(scope="module")
def grid(ray, module_tsplat, llama, tmp_path_factory):
    module_tsplat.executor = "ray"
    directory = tmp_path_factory.mktemp("files")
    ingest_rows(module_tsplat, directory, "donor", make_random_rows(120, 1), "70/30")
    ingest_rows(module_tsplat, directory, "other", make_random_rows(40, 2), "test")
    module_tsplat("extract", "--models", llama, "--datasets", "donor,other")
    module_tsplat.table = module_tsplat("train-grid", "--seeds", "0,1", "--epochs", "2")
    return module_tsplat


def test_extracted_states_equal_a_plain_pass(grid, llama):
    model = build_model("llama")
    for item in list(api.open(grid.workspace.location).activations(llama, "other", "test"))[:8]:
        for answer in item.candidates:
            states, logprobs = run_plain_pass(model, answer.token_ids)
            assert_float16_close(answer.states(), states)
            np.testing.assert_allclose(answer.logprobs, logprobs[answer.answer_start - 1 :], atol=1e-4)


def test_results_has_one_row_for_each_cell_and_follows_from_the_scores(grid):
    assert grid.query_rows(
        "SELECT method, count(*), count(DISTINCT (seed, target)) FROM results GROUP BY 1 ORDER BY 1"
    ) == [
        ("length", 2, 2),
        ("likelihood", 2, 2),
        ("motion", 4, 4),
        ("probe", 2, 2),
        ("three-stream", 4, 4),
    ]
    accuracy_rows = grid.query_rows("""
        WITH judged AS (
            SELECT run_id, target, max(score) FILTER (is_correct) > max(score) FILTER (NOT is_correct) AS is_win
            FROM scores JOIN candidates USING (item_id, candidate, split) WHERE split = 'test' AND dataset = target
            GROUP BY run_id, target, item_id)
        SELECT avg(is_win::INT), accuracy, ci_low, ci_high FROM judged JOIN results USING (run_id, target)
        GROUP BY run_id, target, accuracy, ci_low, ci_high""")
    assert len(accuracy_rows) == 14
    assert all(
        recomputed_accuracy == pytest.approx(stored_accuracy) and ci_low <= stored_accuracy <= ci_high
        for recomputed_accuracy, stored_accuracy, ci_low, ci_high in accuracy_rows
    )
    assert grid.query_rows("SELECT DISTINCT target, is_ood FROM results WHERE donor = 'donor' ORDER BY 1") == [
        ("donor", False),
        ("other", True),
    ]
    labels, scores, aucs = zip(
        *grid.query_rows("""
            SELECT is_correct, score, auc FROM scores JOIN results USING (run_id, target)
            JOIN candidates USING (item_id, candidate) WHERE method = 'probe' AND target = 'other'"""),
        strict=True,
    )
    assert aucs[0] == pytest.approx(roc_auc_score(labels, scores))


def test_the_table_shows_the_mean_over_seeds(grid):
    means = dict(grid.query_rows("SELECT target, avg(accuracy) FROM results WHERE method = 'three-stream' GROUP BY 1"))
    row = next(line for line in grid.table.splitlines() if "three-stream" in line).split()[2:]
    expected = [means["donor"], means["other"], (means["donor"] + means["other"]) / 2, means["donor"], means["other"]]
    assert list(map(float, row)) == pytest.approx([100 * value for value in expected], abs=0.051)


def test_ties_are_scored_as_incorrect_and_counted(grid, llama):
    items = grid.workspace.activations(llama, "other", "test")
    lengths = [
        items.locations[index].shard.read_tree(items.locations[index].index)[0].bare_lengths
        for index in range(len(items))
    ]
    shortest_flags = [
        token_counts[item.label] == token_counts.min() for token_counts, item in zip(lengths, items.items, strict=True)
    ]
    tie_count = sum(
        is_shortest and (token_counts == token_counts.min()).sum() > 1
        for token_counts, is_shortest in zip(lengths, shortest_flags, strict=True)
    )
    actual = grid.query_rows("SELECT n_ties, accuracy FROM results WHERE method = 'length' AND target = 'other'")
    assert tie_count > 0 and actual == [(tie_count, pytest.approx((sum(shortest_flags) - tie_count) / 40))]


def test_runs_and_extractions_record_their_provenance(grid):
    ((perplexity, libraries, config, host, has_duration),) = grid.query_rows(
        "SELECT perplexity, libraries, config, host, finished_at > started_at FROM runs "
        "WHERE method = 'three-stream' AND seed = 0"
    )
    assert perplexity > 5 and "torch" in json.loads(libraries) and host and has_duration
    assert json.loads(config)["recipe"]["epochs"] == 2
    assert grid.query_rows("SELECT DISTINCT complete, prompt, length(weights_id) FROM extractions") == [
        (True, "bare", 20)
    ]


def test_a_rerun_does_nothing(grid, llama):
    expected_files = grid.workspace.storage.list_sizes("")
    grid("extract", "--models", llama, "--datasets", "donor,other")
    assert grid("train-grid", "--seeds", "0,1", "--epochs", "2") == grid.table
    assert "0 to train, 0 to score" in grid("train-grid", "--seeds", "0,1", "--epochs", "2", "--dry-run")
    assert grid.workspace.storage.list_sizes("") == expected_files


def test_sql_formats_views_and_snapshots(grid, tmp_path):
    query = "SELECT '=1+1' AS formula, -1.5 AS number, count(*) AS n FROM results"
    assert grid("sql", query, "--format", "csv") == "formula,number,n\n'=1+1,-1.5,14\n"
    assert json.loads(grid("sql", query, "--format", "json")) == [{"formula": "=1+1", "number": -1.5, "n": 14}]
    assert grid("sql", "SELECT INTERVAL 90 SECOND AS has_duration", "--format", "csv") == "has_duration\n00:01:30\n"
    grid("sql", "--export", tmp_path / "snapshot.duckdb")
    live_connection = duckdb.connect().execute(grid("sql", "--print-views"))
    for connection in (live_connection, duckdb.connect(tmp_path / "snapshot.duckdb", read_only=True)):
        assert connection.sql("SELECT count(*) FROM results").fetchall() == [(14,)]
    assert "40 of 40" in grid("status")


def test_catalog_commands_do_not_import_compute_libraries(grid, tmp_path):
    code = (
        "import sys; from tsplat_jobs.cli.main import app; app(sys.argv[1:], standalone_mode=False); "
        "assert not {'torch', 'ray', 'transformers', 'zarr', 'sklearn'} & set(sys.modules)"
    )
    workspace_option = ["--workspace", grid.workspace.location]
    (run_id,) = grid.query_rows("SELECT run_id FROM runs WHERE method = 'probe'")[0]
    export_command = ["export", run_id, tmp_path / "detector", *workspace_option]
    for arguments in (
        ["--help"],
        ["sql", "FROM results", *workspace_option],
        ["status", *workspace_option],
        export_command,
    ):
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("extract --models ./nowhere", "no model directory"),
        ("extract --models MODEL --datasets arc-eazy", "Did you mean 'arc-easy'"),
        ("extract --models MODEL --datasets arc-easy --data-dir /no/such/directory", "/no/such/directory"),
        ("extract --models MODEL --datasets other --prompt nonsense", "{question}"),
        ("extract --models MODEL --datasets other --keep-layers 9", "0 to 3"),
        ("extract --models MODEL --datasets other --prompt qa --gpus 1", "needs 1 CPU and 1 GPU"),
        ("train-grid --methods prob", "Did you mean 'probe'"),
        ("train-grid --donors other", "no training split"),
        ("train-grid --seeds one", "seeds: Input should be a valid integer"),
        ("sql 'FROM result'", "SHOW TABLES"),
        ("show other 99", "0 to 39"),
    ],
)
def test_invalid_input_prints_one_error_without_a_traceback(grid, llama, command, message):
    output = grid(*shlex.split(command.replace("MODEL", llama)), code=1)
    (error_line,) = (line for line in output.splitlines() if "Error" in line)
    assert error_line.startswith("Error: ") and message in output and "Traceback" not in output


def test_a_larger_extraction_extends_the_cache_and_its_run_supersedes_the_smaller_run(tsplat, llama, tmp_path):
    ingest_rows(tsplat, tmp_path, "donor", make_random_rows(150), "70/30")
    ingest_rows(tsplat, tmp_path, "other", make_random_rows(10, 5), "test")
    train_command = ("train-grid", "--methods", "direction", *QUICK_OPTIONS)
    tsplat("extract", "--models", llama, "--datasets", "donor", "--train-limit", 20, "--test-limit", 10)
    tsplat(*train_command)
    ((pilot_run_id,),) = tsplat.query_rows("SELECT run_id FROM results WHERE n_train = 20")
    tsplat("extract", "--models", llama, "--datasets", "donor", "--splits", "train", "--limit", 60)
    assert "Extracted 40 items" in tsplat.err
    tsplat(*train_command)
    ((run_id, n_train),) = tsplat.query_rows("SELECT run_id, n_train FROM results")
    assert n_train == 60 and run_id != pilot_run_id
    assert tsplat.query_rows("SELECT status FROM runs WHERE run_id = ?", pilot_run_id) == [("superseded",)]

    # The error's last line is the command that extracts the missing split. The new target adds no run.
    command = tsplat(*train_command, "--targets", "other", code=1).splitlines()[-1]
    tsplat(*shlex.split(command)[1:])
    tsplat(*train_command)
    assert tsplat.query_rows("SELECT run_id, target FROM results ORDER BY 2") == [(run_id, "donor"), (run_id, "other")]
    assert tsplat.query_rows("SELECT count(*) FROM run_records") == [(2,)]


def test_a_changed_file_or_model_invalidates_states_and_results(tsplat, tmp_path):
    model, rows = save_model("llama", tmp_path / "model"), make_random_rows(12)
    extract_command, score_command = (
        ("extract", "--models", model, "--datasets", "mine"),
        ("train-grid", "--methods", "likelihood", "--targets", "mine"),
    )
    ingest_rows(tsplat, tmp_path, "mine", rows, "test")
    fill_cache(tsplat.workspace, model, "mine")
    tsplat(*score_command)
    rows[0]["question"] += " changed"
    rows[1]["answer"] = "A" if rows[1]["answer"] != "A" else "B"
    ingest_rows(tsplat, tmp_path, "mine", rows, "test")
    assert tsplat.query_rows("FROM results") == tsplat.query_rows("FROM scores") == []
    assert "has changed since it was extracted" in tsplat(*score_command, code=1)
    tsplat(*extract_command)
    assert "Extracted 1 items" in tsplat.err
    tsplat(*score_command)
    (old_cache_row,) = tsplat.query_rows("SELECT cache_id FROM results")

    save_model("llama", tmp_path / "model", seed=1)
    tsplat(*extract_command)
    assert "Extracted 12 items" in tsplat.err and "Several caches match" in tsplat(*score_command, code=1)
    (new_cache_row,) = set(tsplat.query_rows("SELECT cache_id FROM extractions")) - {old_cache_row}
    tsplat(*score_command, "--cache", *new_cache_row)
    assert tsplat.query_rows("SELECT cache_id FROM results") == [new_cache_row]


def test_missing_states_are_rejected_and_a_failed_run_does_not_stop_other_runs(tsplat, llama, tmp_path):
    for seed, name in enumerate(("intact", "broken")):
        ingest_rows(tsplat, tmp_path, name, make_random_rows(40, seed), "70/30")
        fill_cache(tsplat.workspace, llama, name, keep_tokens="answer")
    assert "motion reads all tokens" in tsplat("train-grid", code=1) and not tsplat.query_rows("FROM runs")

    shard = tsplat.workspace.activations(llama, "broken", "train").locations[0].shard.path
    tsplat.workspace.storage.delete([f"{shard}/states/c.0.0.0"])
    train_command = ("train-grid", "--methods", "direction", "--targets", "intact", *QUICK_OPTIONS)
    assert shard in tsplat(*train_command, code=1)
    assert tsplat.query_rows("SELECT donor FROM results") == [("intact",)]
    assert tsplat.query_rows("SELECT donor, contains(error, ?) FROM failures", shard) == [("broken", True)]
    tsplat("verify", code=1)
    assert shard in tsplat.out
    shards_before = dict(tsplat.query_rows("SELECT item_id, shard FROM cached_items"))
    tsplat("verify", "--repair")
    shards_after = dict(tsplat.query_rows("SELECT item_id, shard FROM cached_items"))
    assert all((shards_after[item_id] != path) == (path == shard) for item_id, path in shards_before.items())
    tsplat(*train_command)
    assert len(tsplat.query_rows("FROM results")) == 2 and not tsplat.query_rows("FROM failures")
    assert "12 items differ from the model by at most" in tsplat("verify", "--recompute", 12)
