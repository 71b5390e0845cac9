"""The Python API, as a script and a notebook use it."""

import inspect
import json
import re
import subprocess
import sys

import nbformat
import pyarrow as pa
import pytest
import torch
import typer
from nbclient import NotebookClient

import tsplat
from tiny import REPOSITORY_ROOT, add_dataset, make_random_items, make_random_rows
from tsplat_jobs import api
from tsplat_jobs.cli.main import app
from tsplat_jobs.extract import worker

MODEL = "HuggingFaceTB/SmolLM2-135M"
LOCAL_OPTIONS = {"executor": "local", "progress": False}


def test_the_manuals_example_prints_nothing_and_never_imports_ray(llama, tmp_path):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    checks = """
import sys
assert "ray" not in sys.modules
assert sorted(grid.results["method"].to_pylist()) == ["probe", "three-stream-plus"]
assert len(detector.score("the fox", ["went", "ate"])) == 2
"""
    code = f"rows = {make_random_rows(40)!r}\n{example.replace(MODEL, llama)}{checks}"
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr


def test_the_example_notebook_runs_with_progress_bars_and_tables(llama, tmp_path):
    notebook = nbformat.reads((REPOSITORY_ROOT / "examples/tour.ipynb").read_text().replace(MODEL, llama), 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert any("<table>" in page and "three-stream-plus" in page for page in pages)
    assert "Extracting" in json.dumps(outputs) and "Warning" not in json.dumps(outputs)


def test_every_function_is_exported_and_in_the_manual():
    page = (REPOSITORY_ROOT / "docs/api.md").read_text()
    public_names = [name for name, value in vars(api).items() if inspect.isfunction(value)]
    assert len(public_names) > 10
    for name in public_names:
        assert getattr(tsplat, name) is getattr(api, name) and f"`{name}(" in page


@pytest.mark.parametrize(
    ("command", "function"),
    [("extract", "extract"), ("train-grid", "train_grid"), ("study", "run_study"), ("audit-length", "audit_length")],
)
def test_keywords_are_the_commands_flags(command, function):
    flags = {parameter.name for parameter in typer.main.get_command(app).commands[command].params}
    assert flags == set(inspect.signature(getattr(tsplat, function)).parameters) - {"progress"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": 0}, "limit: .*greater than or equal to 1, got 0"),
        ({"keep_tokens": "first"}, "keep_tokens: .*'answer'.*, got 'first'"),
        ({"keep_layers": "1,x"}, "keep_layers: .*integer.*, got '1,x'"),
        ({"datasets": []}, "datasets: .*at least 1 item"),
        ({"address": "auto"}, "executor is 'local'"),
    ],
)
def test_an_invalid_argument_is_named(workspace, arguments, message):
    with pytest.raises(tsplat.ConfigurationError, match=message):
        tsplat.extract(workspace, models=["any"], executor="local", **arguments)


def test_local_extraction_keeps_its_model_and_reports_progress(workspace, llama, monkeypatch):
    add_dataset(workspace, "mine", test=make_random_items(20))
    load_calls, reports, load_engine = [], [], worker.load_engine
    monkeypatch.setattr(
        worker, "load_engine", lambda *args, **kwargs: load_calls.append(args) or load_engine(*args, **kwargs)
    )
    tsplat.unload_model()
    thread_count = torch.get_num_threads()
    arguments = {"models": llama, "datasets": "mine", "executor": "local", "progress": reports.append}
    results = [tsplat.extract(workspace, limit=5, **arguments), tsplat.extract(workspace, **arguments)]
    assert len(load_calls) == 1 and [result.splits[0].new_item_count for result in results] == [5, 15]
    assert reports[-1].finished and reports[-1].completed == reports[-1].total == results[1].splits[0].new_token_count
    assert torch.get_num_threads() == thread_count
    tsplat.extract(workspace, dtype="bfloat16", **arguments)
    assert len(load_calls) == 2


def test_a_missing_split_names_the_call_that_extracts_it(workspace, llama):
    add_dataset(workspace, "mine", train=make_random_items(20, 1), test=make_random_items(20, 2))
    tsplat.extract(workspace, models=llama, datasets="mine", splits="test", keep_layers=[1, 2], **LOCAL_OPTIONS)
    with pytest.raises(tsplat.TsplatError) as error_info:
        workspace.activations(llama, "mine", "train")
    eval(str(error_info.value).splitlines()[-1].removesuffix(")") + ", **LOCAL_OPTIONS)")
    assert workspace.activations(llama, "mine", "train").settings.layers == (1, 2)


def test_a_result_escapes_users_text_in_html(workspace, tmp_path):
    path = tmp_path / "<b>.csv"
    path.write_text("question,A,B,answer\nWhich?,yes,no,A\n")
    page = tsplat.ingest(workspace, file=path, name="mine")._repr_html_()
    assert "&lt;b&gt;.csv" in page and "<b>.csv" not in page


def test_a_grid_returns_only_its_own_rows_of_results(workspace, llama):
    add_dataset(workspace, "mine", test=make_random_items(20))
    tsplat.extract(workspace, models=llama, datasets="mine", keep_tokens="none", **LOCAL_OPTIONS)
    tsplat.train_grid(workspace, targets="mine", methods="length", **LOCAL_OPTIONS)
    results = tsplat.train_grid(workspace, targets="mine", methods="likelihood", **LOCAL_OPTIONS).results
    assert isinstance(results, pa.Table) and results == workspace.sql("FROM results WHERE method = 'likelihood'")
