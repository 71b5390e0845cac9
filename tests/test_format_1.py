"""The workspace and the exported detector that commit fe3b0f8 stored. `fixtures/make_format_1.py` wrote them."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from conftest import Command
from tiny import FORMAT_1_ARCHIVE, build_model, run_plain_pass
from tsplat.workspace import Workspace

GRID = ("train-grid", "--models", "tiny", "--donors", "donor", "--targets", "donor,other", "--seeds", 0, "--epochs", 2)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The command on a copy of the fixture, whose model paths are relative to the working directory."""
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    command = Command(Workspace("workspace"))
    command.expected = json.loads(Path("expected.json").read_text())
    # fe3b0f8 marked the run on the unselected cache as superseded, although no run had replaced it.
    (unselected_run,) = (run for run in command.expected["queries"]["runs"]["rows"] if run["status"] == "superseded")
    unselected_run["status"] = "complete"
    return command


def assert_same_rows(released):
    for name, stored_query in released.expected["queries"].items():
        actual = json.loads(released("sql", stored_query["query"], "--format", "json"))
        assert stored_query["rows"], name
        assert [{column: row[column] for column in stored_query["rows"][0]} for row in actual] == stored_query[
            "rows"
        ], name


def test_the_fixture_has_every_kind_of_run_and_no_absolute_path(released):
    kinds = {json.loads(config)["kind"] for (config,) in released.query_rows("SELECT config FROM runs")}
    assert kinds == {"detector", "probe", "likelihood", "calibrated-likelihood", "length", "plus", "custom", "recorded"}
    assert released.query_rows("SELECT DISTINCT bits FROM extractions ORDER BY 1") == [(8,), (16,)]
    for directory in Path("workspace/catalog").glob("*_r*"):
        assert not re.search(r"""['"]/\w""", str(released.query_rows(f"FROM {directory.name}")))


def test_queries_return_the_stored_rows_before_and_after_the_migration(released):
    storage = released.workspace.storage
    original_contents = {path: storage.read_bytes(path) for path in storage.list_sizes("")}
    assert_same_rows(released)
    assert storage.list_sizes("").keys() == original_contents.keys()

    released("verify", "--repair")
    assert json.loads(storage.read_bytes("tsplat.json")) == {"format": 2}
    assert [path for path, data in original_contents.items() if storage.read_bytes(path) != data] == ["tsplat.json"]
    assert_same_rows(released)
    assert "three-stream" in Path(released("report").strip()).read_text()


@pytest.mark.parametrize(("prompt", "tolerance"), [("bare", 1e-3), ("qa", 2e-2)])
def test_cached_states_equal_a_plain_pass(released, prompt, tolerance):
    model = build_model("llama").from_pretrained("llama")
    for candidate in released.workspace.activations("tiny", "other", prompt=prompt)[3].candidates:
        expected = run_plain_pass(model, candidate.token_ids)[0][candidate.answer_start :]
        errors = np.linalg.norm(candidate.states("answer") - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors.max() < tolerance


def test_detectors_give_the_stored_scores(released):
    ((exported_run_id,),) = released.query_rows("SELECT run_id FROM runs WHERE method = 'three-stream-plus'")
    live_scores = released.expected["live_scores"]
    for detector, expected_lines in {**live_scores, "exported": live_scores[exported_run_id]}.items():
        output = released("score", "other.jsonl", "--detector", detector, "--trust-code")
        for actual, expected in zip(map(json.loads, output.splitlines()), expected_lines, strict=True):
            assert actual["scores"] == pytest.approx(expected["scores"], rel=1e-3, abs=5e-3)
            assert actual["p_correct"] == pytest.approx(expected["p_correct"], abs=2e-3)


def test_rerunning_the_commands_extracts_and_trains_nothing(released):
    extract_command = ("extract", "--models", "tiny", "--datasets", "donor,other")
    released(*extract_command)
    released(*extract_command, "--bits", 8, "--prompt", "qa", "--keep-tokens", "answer")
    methods = "likelihood,length,calibrated-likelihood,probe,reader.py:MiddleReader"
    assert "0 to train, 0 to score" in released(*GRID, "--prompt", "bare", "--methods", methods, "--dry-run")
    assert_same_rows(released)


@pytest.mark.parametrize("method", ["three-stream", "three-stream-plus"])
def test_a_run_of_an_older_algorithm_is_retrained_and_can_still_score(released, method):
    query = f"SELECT DISTINCT run_id, algorithm_version FROM results WHERE method = '{method}'"
    ((old_run_id, old_version),) = released.query_rows(query)
    released(*GRID, "--prompt", "bare", "--methods", method)
    ((new_run_id, new_version),) = released.query_rows(query)
    assert (old_version, new_version) == (1, 2) and new_run_id != old_run_id
    assert released.query_rows("SELECT status FROM runs WHERE run_id = ?", old_run_id) == [("superseded",)]
    assert len(released("score", "other.jsonl", "--detector", old_run_id).splitlines()) == 10
