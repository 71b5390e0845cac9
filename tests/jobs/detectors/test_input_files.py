"""`ingest`, `score` and `record` on the same published shapes and file formats."""

import gzip
import io
import json
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

from tiny import fill_cache, make_random_items, write_jsonl
from tsplat_jobs import api


def make_pair_rows(row_count):
    return [
        {"id": f"q{index}", "prompt": item.context, "chosen": item.candidates[0], "rejected": item.candidates[1]}
        for index, item in enumerate(make_random_items(row_count, 1))
    ]


@pytest.fixture(scope="module")
def run_id(module_tsplat, llama):
    """A probe that is trained and evaluated on `pairs`."""
    api.ingest(module_tsplat.workspace, make_pair_rows(40), name="pairs", split="50/50")
    fill_cache(module_tsplat.workspace, llama, "pairs")
    grid = api.train_grid(
        module_tsplat.workspace,
        donors="pairs",
        targets="pairs",
        methods="probe",
        seeds=[0],
        executor="local",
        progress=False,
    )
    return grid.results["run_id"][0].as_py()


def test_ingest_prints_the_mapping_and_the_first_item(tsplat, tmp_path):
    row = {"premise": "It fell.", "question": "cause", "x": "Wind.", "y": "Glue.", "label": 0, "idx": 3}
    options = ("--columns", "choices=x+y", "--question-template", "{premise} Its {question}?")
    stdout = tsplat("ingest", "--file", write_jsonl(tmp_path / "rows.jsonl", [row]), "--name", "mine", *options)
    assert "Columns: template=premise+question, choices=x+y, answer=label\n" in stdout
    assert "kept as metadata: idx\nThe answer is read as a 0-based index." in stdout
    assert "'It fell. Its cause?'\n  correct   ' Wind.'\n  incorrect ' Glue.'" in stdout


def test_scores_of_shuffled_choices_follow_the_file_and_are_recorded_in_stored_order(
    module_tsplat, run_id, llama, tmp_path, monkeypatch
):
    (path := tmp_path / "pairs.json.gz").write_bytes(gzip.compress(json.dumps(make_pair_rows(40)).encode("utf-16")))
    stdout = module_tsplat("score", "--detector", run_id, path)
    lines = {line["id"]: line for line in map(json.loads, stdout.splitlines())}
    test_ids = [row[0] for row in module_tsplat.query_rows("SELECT source_id FROM items WHERE split = 'test'")]
    accuracy = sum(lines[row_id]["selected"] == 0 for row_id in test_ids) / len(test_ids)

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(stdout.encode())))
    frame = pd.DataFrame(lines.values())
    frame.to_csv(tmp_path / "scores.csv")
    frame.to_excel(tmp_path / "scores.xlsx")
    frame.to_parquet(tmp_path / "scores.parquet")
    frame.to_json(tmp_path / "scores.json", orient="records")
    for index, source in enumerate(["-", *tmp_path.glob("scores.*")]):
        module_tsplat("record", source, "--model", llama, "--target", "pairs", "--method", f"copy{index}")
    assert module_tsplat.query_rows("SELECT accuracy FROM results") == [(pytest.approx(accuracy),)] * 6


def test_score_reports_each_bad_row_in_its_line_and_continues(module_tsplat, run_id, llama, tmp_path):
    first_row, last_row = make_pair_rows(2)
    bad_rows = [first_row | {"id": "empty", "chosen": ""}, first_row | {"id": "long", "prompt": "fox " * 5000}]
    path = write_jsonl(tmp_path / "rows.jsonl", [first_row, *bad_rows, {"id": "bare"}])
    path.write_text(path.read_text().rstrip() + "\n{broken\n" + json.dumps(last_row))
    assert "Rows that were not scored: 4." in module_tsplat("score", "--detector", run_id, path, code=1)
    (scores_path := tmp_path / "scores.jsonl").write_text(module_tsplat.out)
    first_line, *error_lines, last_line = map(json.loads, module_tsplat.out.splitlines())
    assert [(line["id"], line["line"]) for line in error_lines] == [("empty", 2), ("long", 3), ("bare", 4), (None, 5)]
    for line, cause in zip(error_lines, ["is empty", "limit", "no `question`", "invalid JSON"], strict=True):
        assert cause in line["error"]
    expected_rows = api.score(run_id, [first_row, last_row], workspace=module_tsplat.workspace)
    for line, expected_row in zip([first_line, last_line], expected_rows, strict=True):
        assert line["scores"] == pytest.approx(expected_row.scores, abs=1e-3)
    options = ("--model", llama, "--target", "pairs", "--method", "partial")
    assert "did not score this row" in module_tsplat("record", scores_path, *options, code=1)


def test_record_refuses_a_mistyped_id_that_leaves_a_smaller_sample(tsplat, tmp_path):
    api.ingest(tsplat.workspace, make_pair_rows(20), name="pairs", split="50/25/25")
    query = "SELECT source_id FROM items WHERE split = ? ORDER BY item_id"
    *sample_ids, last_id = (row[0] for row in tsplat.query_rows(query, "test"))

    def record_ids(row_ids, code):
        path = write_jsonl(tmp_path / "scores.jsonl", [{"id": row_id, "scores": [0, 1]} for row_id in row_ids])
        return tsplat("record", path, "--model", "m", "--method", "judge", "--target", "pairs", code=code)

    message = record_ids([*sample_ids, f"{last_id}x"], code=1)
    assert f"['{last_id}x']" in message and f"['{last_id}']" in message
    assert not tsplat.query_rows("FROM results")
    record_ids([*sample_ids, *tsplat.query_rows(query, "train")[0]], code=0)
    assert tsplat.query_rows("SELECT n_items FROM results") == [(len(sample_ids),)]
