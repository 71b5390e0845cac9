"""`tsplat download`, and extraction after the hub has stopped."""

import subprocess
import sys
import time

import numpy as np
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from benchmark_files import make_benchmark_files, write_files
from loopback_hub import COMMIT, serve_hub
from tiny import assert_equals_plain_passes, assert_float16_close, build_model, make_random_items, run_plain_pass
from tsplat.data.benchmarks import DEFAULT_BENCHMARKS, load_benchmark
from tsplat.errors import TsplatError
from tsplat.model.engine import load_engine
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import Model
from tsplat.workspace import Workspace
from tsplat_jobs.api import download
from tsplat_jobs.cli.main import app

REPO_ID = "owner/tiny"
LOCAL_FILES, HOSTED_FILES = make_benchmark_files()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, llama):
    with serve_hub(tmp_path, monkeypatch) as server:
        server.files = dict(HOSTED_FILES)
        server.add_model(REPO_ID, llama)
        yield server


def test_extraction_needs_no_network_after_a_download(hub, tmp_path):
    location = tmp_path / "workspace"
    arguments = ["--models", REPO_ID, "--datasets", "arc-easy,factor-news", "--workspace", str(location)]
    result = CliRunner().invoke(app, ["download", *arguments], catch_exceptions=False)
    assert COMMIT in result.stdout and "train, val, test" in result.stdout
    assert not location.exists()

    hub.stop()
    command = [sys.executable, "-m", "tsplat_jobs", "extract", *arguments, "--limit", "2", "--executor", "local"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "Retrying" not in process.stderr

    cache = Workspace(location).activations(REPO_ID, "arc-easy")
    states = cache.read([0], cache.settings.selection)
    (tree,) = states.trees
    expected, _ = run_plain_pass(build_model("llama"), tree.token_ids[tree.paths[0]])
    assert_float16_close(np.swapaxes(states.by_layer[:, states.rows("all")[0]], 0, 1), expected)


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_downloaded_model_loads_without_the_hub(is_offline, hub, llama, monkeypatch):
    download(models=[REPO_ID])
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("a request was retried"))
    model, original_model = Model.find(REPO_ID), Model.find(llama)
    assert (model.weights_id, model.tokenizer_id) == (original_model.weights_id, original_model.tokenizer_id)
    assert model.n_parameters == original_model.n_parameters
    trees = TreeBuilder(model.tokenizer).build(make_random_items(1))
    assert_equals_plain_passes(load_engine(model.source, model.revision), build_model("llama"), trees)


def test_all_downloads_every_public_benchmark_once_and_prints_nothing(hub, capsys, monkeypatch):
    result = download(models=[REPO_ID], datasets=["all"])
    assert capsys.readouterr().out == ""
    assert list(result.datasets) == [name for name in DEFAULT_BENCHMARKS if name != "storycloze"]
    assert ["storycloze" in message for message in result.skipped] == [True]
    assert result.models[0].byte_count == len(hub.repositories[REPO_ID]["model.safetensors"])
    hub.stop()
    assert download(models=[REPO_ID], datasets=["all"]) == result
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not any(load_benchmark(name, None).unavailable for name in result.datasets)


def test_splits_in_the_data_directory_are_not_downloaded(hub, tmp_path):
    assert list(download(datasets=["arc-easy"], data_dir=write_files(tmp_path / "data", LOCAL_FILES)).datasets) == [
        "arc-easy"
    ]
    assert hub.requests == []


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_failed_download_of_any_split_is_an_error(split, hub):
    hub.files = {path: content for path, content in HOSTED_FILES.items() if f"hellaswag/data/{split}" not in path}
    with pytest.raises(TsplatError, match=r"split of hellaswag is unavailable.*404"):
        download(datasets=["all"])


def test_invalid_arguments_are_refused_before_any_weights_are_downloaded(hub):
    hub.repositories["owner/t5"] = hub.repositories[REPO_ID] | {"config.json": b'{"model_type": "t5"}'}
    for (models, datasets), message in [
        ((None, None), "Nothing to download"),
        (([REPO_ID], ["arc-esy"]), "Did you mean 'arc-easy'"),
        (([REPO_ID], ["storycloze"]), "form at"),
        (([REPO_ID, "owner/t5"], None), "encoder-decoder"),
    ]:
        with pytest.raises(TsplatError, match=message):
            download(models=models, datasets=datasets)
    assert "model.safetensors" not in hub.full_downloads


def test_the_command_resolves_the_workspaces_aliases(hub, tmp_path):
    location = write_files(tmp_path / "workspace", {"tsplat.toml": f'[models]\nmine = "{REPO_ID}"'.encode()})
    result = CliRunner().invoke(app, ["download", "--models", "mine", "--workspace", str(location)])
    assert result.exit_code == 0, result.exception
    assert "model.safetensors" in hub.full_downloads
