"""Custom readers as methods of `train-grid`."""

from pathlib import Path

import pytest

from experiment_setup import add_cached_datasets, read_code_blocks
from tiny import make_random_rows, write_jsonl


def test_the_documented_custom_reader_trains_and_scores(tsplat, llama, tmp_path, monkeypatch):
    source, notebook_source = read_code_blocks("experiments.md")
    add_cached_datasets(tsplat.workspace, llama, "arc-easy", keep_tokens="last")
    monkeypatch.syspath_prepend(tmp_path)
    command = ("train-grid", "--methods", f"{tmp_path}/my_reader.py:MiddleReader", "--seeds", 0, "--epochs", 1)
    run_ids = []
    for reader_source in (source, source.replace("// 2", "// 4"), source):
        (tmp_path / "my_reader.py").write_text(reader_source)
        assert "MiddleReader" in tsplat(*command)
        run_ids += tsplat.query_rows("SELECT run_id FROM results")
    assert (
        run_ids[0] == run_ids[2] != run_ids[1] and len(tsplat.query_rows("FROM all_results WHERE split = 'test'")) == 2
    )
    assert "MiddleReader" in Path(tsplat("report").strip()).read_text()
    score_command = ("score", "--detector", run_ids[0][0], write_jsonl(tmp_path / "new.jsonl", make_random_rows(2)))
    assert "--trust-code" in tsplat(*score_command, code=1)
    assert len(tsplat(*score_command, "--trust-code").splitlines()) == 2
    assert "no class 'Other'" in tsplat("train-grid", "--methods", f"{tmp_path}/my_reader.py:Other", code=1)

    namespace = {}
    notebook_source = notebook_source.replace("tsplat-workspace", tsplat.workspace.location)
    exec(notebook_source.replace("HuggingFaceTB/SmolLM2-135M", llama), namespace)
    tsplat(*command[:-1], 7)
    query = (
        "SELECT list(score ORDER BY candidate) FROM scores JOIN runs USING (run_id) WHERE epochs = 7 AND item_id = ?"
    )
    ((first_item_scores,),) = tsplat.query_rows(query, namespace["test"].items[0].id)
    assert namespace["scores"][: len(first_item_scores)] == pytest.approx(first_item_scores, abs=1e-5)


def test_a_failing_reader_is_named_and_other_methods_finish(tsplat, llama, tmp_path):
    source, _ = read_code_blocks("experiments.md")
    add_cached_datasets(tsplat.workspace, llama, "arc-easy", keep_tokens="last")
    test_item = tsplat.workspace.activations(llama, "arc-easy").items[0]
    (tmp_path / "invalid.py").write_text(
        source.replace("[:, 0])[:, 0]", "[:, 0])")
        + f"""
class FailsOnTestItem(MiddleReader):
    def forward(self, batch):
        return super().forward(batch)[:, 0]

    def explain(self, batch):
        assert all(item.id != "{test_item.id}" for item in batch.items), "test item"
        return super().explain(batch)
"""
    )
    methods = f"{tmp_path}/invalid.py:MiddleReader,{tmp_path}/invalid.py:FailsOnTestItem,length"
    message = tsplat("train-grid", "--methods", methods, "--seeds", 0, "--epochs", 1, code=1)
    assert "MiddleReader.forward must give a tensor of one logit for each candidate" in message
    assert "scoring arc-easy with FailsOnTestItem: AssertionError: test item" in message
    assert tsplat.query_rows("SELECT method FROM results") == [("length",)]
    assert "Failed evaluations: 1." in tsplat("status")
