"""Which cache `extract` plans for, and what it refuses. No test starts Ray."""

import shutil
from dataclasses import replace

import pytest
import transformers

from tiny import add_dataset, fill_cache, make_random_items
from tsplat.data.items import make_item, make_statement
from tsplat.errors import TsplatError
from tsplat.model.resolution import Model
from tsplat_jobs import api
from tsplat_jobs.extract import job as extract_module
from tsplat_jobs.extract.job import ExtractConfig


@pytest.fixture(autouse=True)
def datasets(workspace):
    add_dataset(workspace, "questions", test=make_random_items(6))
    add_dataset(workspace, "completions", test=[make_item("the quick", ["fox", "dog"], 0, completion=True)])
    add_dataset(workspace, "claims", test=[make_statement("cats ate fish"), make_statement("fish ate cats", False)])


def plan_extraction(workspace, model, datasets, **options):
    return api.extract(workspace, models=[model], datasets=datasets, dry_run=True, executor="local", **options)


def plan_split(workspace, model, dataset, **options):
    (split,) = plan_extraction(workspace, model, [dataset], **options).splits
    return split


def fill_format_1_cache(workspace, model, dataset, **stored_fields):
    """Fill a cache whose settings have the values that format 1 stored."""
    build_settings = ExtractConfig.build_settings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ExtractConfig,
            "build_settings",
            lambda config, model, on_gpus: replace(build_settings(config, model, on_gpus), **stored_fields),
        )
        return fill_cache(workspace, model, dataset)


@pytest.mark.parametrize("prompt", ["qa", "True or false? {question}"])
def test_a_prompt_is_refused_for_statements(workspace, tsplat, llama, prompt):
    error = tsplat("extract", "--models", llama, "--datasets", "questions,claims", "--prompt", prompt, code=1)
    assert "claims holds statements" in error
    assert tsplat.query_rows("FROM extractions") == []
    assert "claims holds statements" in tsplat("show", "claims", 0, "--model", llama, "--prompt", prompt, code=1)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("qa", ["questions"]), ("bare", ["questions", "claims"]), ("<s>{question}", ["questions", "claims"])],
)
def test_all_datasets_omits_statements_only_if_they_would_drop_the_prompt(
    workspace, llama, monkeypatch, prompt, expected
):
    monkeypatch.setattr(extract_module, "ensure_datasets", lambda *_, **__: (["questions", "claims"], []))
    monkeypatch.setattr(extract_module, "list_exclusions", lambda _: {})
    plan = plan_extraction(workspace, llama, ["all"], prompt=prompt)
    assert [split.dataset for split in plan.splits] == expected


def test_a_format_1_cache_is_resumed_only_for_items_whose_tokens_are_unchanged(workspace, llama):
    prompt = "<s>{question}"
    stored_cache = fill_format_1_cache(workspace, llama, "questions", template=prompt)
    fill_format_1_cache(workspace, llama, "completions", template=prompt)
    assert workspace.activations(llama, "completions", prompt=prompt)[0].candidates[0].token_ids[0] != 0

    split = plan_split(workspace, llama, "questions", prompt=prompt)
    assert (split.cache_id, split.new_item_count) == (stored_cache.id, 0)
    result = api.extract(workspace, models=llama, datasets="questions,completions", prompt=prompt, executor="local")
    (cache_id,) = {split.cache_id for split in result.splits}
    assert cache_id != stored_cache.id and sum(split.new_item_count for split in result.splits) == 7
    items = [
        item for name in ("questions", "completions") for item in workspace.activations(llama, name, cache=cache_id)
    ]
    assert [item.candidates[0].token_ids[0] for item in items] == [0] * 7


def test_a_cache_under_a_legacy_weights_id_is_resumed(workspace, llama, monkeypatch):
    stored_cache = fill_format_1_cache(workspace, llama, "questions", weights_id="legacy")
    assert plan_split(workspace, llama, "questions").cache_id != stored_cache.id
    with pytest.raises(TsplatError, match="is not the model of cache"):
        stored_cache.find_model()

    monkeypatch.setattr(Model, "_legacy_weights_ids", {"legacy"})
    assert stored_cache.find_model().name == llama
    assert plan_split(workspace, llama, "completions").cache_id == stored_cache.id
    assert (
        plan_split(workspace, llama, "questions", bits=8).cache_id
        == replace(stored_cache, bits=8, weights_id=Model.find(llama).weights_id).id
    )
    fill_cache(workspace, llama, "completions")
    for dataset in ("questions", "completions"):
        assert plan_split(workspace, llama, dataset).new_item_count == 0


def test_a_model_that_cannot_load_is_refused_before_datasets_are_downloaded(tsplat, llama, tmp_path, monkeypatch):
    model_directory = shutil.copytree(llama, tmp_path / "encoder")
    transformers.DistilBertConfig(n_layers=4, dim=32, n_heads=4).save_pretrained(model_directory)
    arguments = ("extract", "--models", model_directory, "--datasets", "questions")

    assert "New tokens" in tsplat(*arguments, "--dry-run")
    assert "this extraction would fail" in tsplat.err and "distilbert" in tsplat.err
    monkeypatch.setattr(extract_module, "ensure_datasets", lambda *_, **__: pytest.fail("datasets were requested"))
    assert "distilbert" in tsplat(*arguments, code=1)
