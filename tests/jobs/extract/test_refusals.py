"""What `extract` plans and refuses before any work."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tiny import add_dataset, fill_cache, make_random_items, save_model
from tsplat.data.benchmarks import BENCHMARKS
from tsplat.data.items import make_item


def test_a_models_own_code_is_never_run(tsplat, tmp_path):
    directory = Path(save_model("llama", tmp_path / "model"))
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    assert "custom code" in tsplat("extract", "--models", directory, code=1)
    assert not (tmp_path / "ran").exists()


def test_the_gated_model_error_names_hf_token(tsplat, monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def raise_gated_error(*args, **kwargs):
        raise GatedRepoError("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_gated_error)
    assert "meta-llama/Llama-3.1-8B is gated" in tsplat("extract", "--models", "all", code=1)
    assert "HF_TOKEN" in tsplat.err


def test_a_dry_run_predicts_the_size_and_requests_nothing(tsplat, llama):
    add_dataset(tsplat.workspace, "mine", test=make_random_items(200))
    total_row = tsplat("extract", "--models", llama, "--datasets", "mine", "--dry-run").splitlines()[-1].split()
    assert not tsplat.query_rows("FROM extractions")
    fill_cache(tsplat.workspace, llama, "mine", shard_items=200)
    ((n_tokens, n_bytes),) = tsplat.query_rows("SELECT n_tokens, bytes FROM extractions")
    assert total_row[1:5] == ["200", "0", "200", f"{n_tokens:,}"] and total_row[6] == "MB"
    assert float(total_row[5]) == pytest.approx(n_bytes / 1e6, abs=0.1)


def test_an_item_longer_than_the_window_is_refused_by_name_before_any_work(tsplat, tmp_path):
    model = save_model("gpt2", tmp_path / "model")
    add_dataset(tsplat.workspace, "mine", test=[make_item("fox " * 100, ["cats", "fish"], 0, source_id="row-7")])
    message = tsplat("extract", "--models", model, "--datasets", "mine", code=1)
    assert "row-7" in message and "--max-tokens 64" in message and not tsplat.query_rows("FROM extractions")
    assert " 65 " in tsplat("extract", "--models", model, "--datasets", "mine", "--max-tokens", 64, "--dry-run")


def test_the_paper_preset_selects_the_papers_experiment(tsplat, llama, monkeypatch):
    monkeypatch.setattr("tsplat_jobs.extract.job.run_audits", lambda *arguments: None)
    for seed, (name, benchmark) in enumerate(BENCHMARKS.items()):
        splits = {split: make_random_items(20, f"{seed} {split}") for split in benchmark.splits}
        if name == "mmlu":
            splits["test"] = make_random_items(2010)
        add_dataset(tsplat.workspace, name, benchmark.family, **splits)
    Path(tsplat.workspace.location, "tsplat.toml").write_text(f'[models]\n"qwen2.5-14b" = "{llama}"')
    plan = tsplat("extract", "--preset", "paper", "--models", "qwen2.5-14b", "--dry-run")
    item_counts = {tuple(line.split()[1:3]): line.split()[3] for line in plan.splitlines()[2:-1]}
    assert {name for name, split in item_counts if split == "train"} == {"arc-challenge", "arc-easy", "commonsenseqa"}
    assert (item_counts["mmlu", "test"], item_counts["openbookqa", "test"]) == ("2,000", "20")
    assert ("vitaminc", "test") in item_counts and ("factor-news", "test") not in item_counts
