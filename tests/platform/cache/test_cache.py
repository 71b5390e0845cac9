import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tsplat
from tiny import (
    REPOSITORY_ROOT,
    add_dataset,
    assert_float16_close,
    build_model,
    fill_cache,
    make_random_items,
    run_plain_pass,
    save_model,
    tokenizer,
)
from tsplat.cache.index import CacheIndex, NotCachedError
from tsplat.cache.local_shard_cache import LocalShardCache
from tsplat.data.datasets import Datasets
from tsplat.data.items import make_item
from tsplat.errors import CorruptShardError, TsplatError
from tsplat.io.storage import Storage
from tsplat.model.engine import Engine
from tsplat.workspace import Workspace

ITEMS = [*make_random_items(40), make_item("the", ["lazy", "lazy dog", "lazy fox"], 1)]


@pytest.fixture
def cache(workspace, llama):
    add_dataset(workspace, "words", test=ITEMS)
    fill_cache(workspace, llama, "words")
    return workspace.activations(llama, "words", "test")


def test_candidates_equal_a_plain_pass(cache):
    model = build_model("llama")
    assert [(item.id, item.label) for item in cache] == [(item.id, item.label) for item in ITEMS]
    assert cache[ITEMS[7].id].id == cache[7].id == cache[7 - len(ITEMS)].id
    for answer in (answer for item in cache for answer in item.candidates):
        states, logprobs = run_plain_pass(model, answer.token_ids)
        assert_float16_close(answer.states(), states)
        assert_float16_close(answer.states(tokens="answer", layers=[3, 1]), states[answer.answer_start :, [3, 1]])
        assert_float16_close(answer.states(tokens="last", layers=[2]), states[-1:, [2]])
        np.testing.assert_allclose(answer.logprobs, logprobs[answer.answer_start - 1 :], atol=1e-4)


@pytest.mark.parametrize("tokens", ["all", "answer", "last"])
def test_arrays_and_batches_equal_the_candidates(cache, tokens):
    expected = {
        (item.id, index): answer.states(tokens, [0, 2])
        for item in cache
        for index, answer in enumerate(item.candidates)
    }
    array = cache.array(tokens, [0, 2])
    np.testing.assert_array_equal(array.states, np.concatenate(list(expected.values())))
    row_keys = list(zip(array.item_ids, array.candidates, strict=True))
    assert row_keys == [key for key, rows in expected.items() for _ in rows]
    assert array.labels.tolist() == [cache[item_id].label == index for item_id, index in row_keys]

    batch_keys = []
    for batch in cache.batches(16, seed=0, tokens=tokens, layers=[0, 2]):
        keys = [(item.id, index) for item in batch.items for index in range(len(item.candidates))]
        for key, path in zip(keys, batch.paths(tokens), strict=True):
            np.testing.assert_array_equal(batch.states[path], expected[key])
        batch_keys += keys
    assert batch_keys != list(expected)
    assert sorted(batch_keys) == sorted(expected)


def test_the_shuffle_does_not_depend_on_the_shards(cache, llama, tmp_path):
    other_workspace = Workspace(tmp_path / "other", create=True)
    add_dataset(other_workspace, "words", test=ITEMS)
    fill_cache(other_workspace, llama, "words", shard_items=5)
    orders = [
        [item.id for batch in source.batches(7, seed=3) for item in batch.items]
        for source in (cache, other_workspace.activations(llama, "words"))
    ]
    assert orders[0] == orders[1]


def test_one_layer_of_last_tokens_reads_only_those_states(cache, monkeypatch):
    byte_counts = []
    original_read_into = Storage.read_into

    def count_read_bytes(self, path, ranges):
        byte_counts.extend(len(buffer) for _, buffer in ranges)
        original_read_into(self, path, ranges)

    monkeypatch.setattr(Storage, "read_into", count_read_bytes)
    returned_bytes = cache.array("last", [2], np.float16).states.nbytes
    assert returned_bytes <= sum(byte_counts) <= 1.05 * returned_bytes


def corrupt_file(path, kind):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    if kind != "deleted":
        path.write_bytes({"emptied": b"", "truncated": data[:-9], "bit flipped": data}[kind])


@pytest.mark.parametrize("kind", ["deleted", "emptied", "truncated", "bit flipped"])
def test_corruption_of_any_file_is_an_error_that_names_the_shard(cache, workspace, llama, kind):
    shard = cache.locations[20].shard
    for name in shard.manifest:
        path = Path(workspace.location, shard.path, name)
        original_bytes = path.read_bytes()
        corrupt_file(path, kind)
        with pytest.raises(CorruptShardError, match=re.escape(shard.path)):
            reopened_cache = workspace.activations(llama, "words")
            list(reopened_cache.batches(8))
            reopened_cache.locations[20].shard.read_entropies(0)
        path.write_bytes(original_bytes)


def test_plain_zarr_reads_a_cache_as_the_format_page_shows(cache, workspace):
    page = (REPOSITORY_ROOT / "docs/format.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "tsplat" not in re.findall(r"import (\w+)", code)
    namespace = {}
    exec(code, namespace)
    for item in (cache[0], cache[25], cache[-1]):
        for index, answer in enumerate(item.candidates):
            token_ids, states = namespace["read_candidate"](workspace.location, cache.settings.id, item.id, index)
            np.testing.assert_array_equal(token_ids, answer.token_ids)
            np.testing.assert_array_equal(states, answer.states())


def test_invalid_arguments_are_named(cache, workspace, llama):
    for arguments, message in (
        ((llama, cache.subset.dataset, "validation"), "Unknown split"),
        ((llama, cache.subset.dataset + "x"), f"Did you mean '{cache.subset.dataset}'"),
        (("other", cache.subset.dataset), f"It has only:\n  {re.escape(llama)}"),
    ):
        with pytest.raises(TsplatError, match=message):
            workspace.activations(*arguments)
    with pytest.raises(TsplatError, match=r"layers: expected a list of integers.* got 1"):
        cache.array(layers=1)


def test_a_missing_split_shows_a_call_that_extracts_it(workspace, llama):
    add_dataset(workspace, "words", test=ITEMS[:2])
    add_dataset(workspace, "other", test=ITEMS[2:5])
    settings = fill_cache(workspace, llama, "words", prompt="qa", keep_layers=[1])
    with pytest.raises(NotCachedError, match="other test has not been extracted") as error_info:
        workspace.activations(llama, "other")
    ((_, arguments),) = error_info.value.missing
    call = str(error_info.value).splitlines()[-1].strip()
    assert eval(call, {"tsplat": SimpleNamespace(extract=dict)}) == arguments
    tsplat.extract(**arguments, executor="local", progress=False)
    assert workspace.activations(llama, "other").settings == settings


def test_an_item_is_found_by_its_source_id_if_that_is_unique(cache):
    named_items = [
        replace(item, source_id="unique" if index == 2 else "shared") for index, item in enumerate(cache.items)
    ]
    renamed_cache = replace(cache, subset=replace(cache.subset, items=named_items))
    assert (renamed_cache["unique"].id, renamed_cache[named_items[2].id].source_id) == (named_items[2].id, "unique")
    with pytest.raises(KeyError):
        renamed_cache["shared"]


def test_a_moved_workspace_is_readable_at_its_new_path(cache, workspace, llama, tmp_path):
    expected = cache.array().states
    moved_directory = shutil.move(workspace.location, tmp_path / "it's [a] *copy*/x=1")
    np.testing.assert_array_equal(tsplat.open(moved_directory).activations(llama, "words").array().states, expected)
    assert Path(tsplat.open(moved_directory).sql("SELECT path FROM extractions")["path"][0].as_py()).is_dir()


def test_every_setting_that_changes_states_changes_the_cache_id(cache, workspace, llama, tmp_path):
    directory = shutil.copytree(llama, tmp_path / "copy")
    assert fill_cache(workspace, str(directory), "words").id == cache.settings.id
    changes = [{"prompt": "qa"}, {"dtype": "bfloat16"}, {"max_tokens": 12}, {"bits": 8}, {"keep_layers": [1]}]
    cache_ids = {fill_cache(workspace, llama, "words", **change).id for change in changes}
    cache_ids.add(fill_cache(workspace, save_model("llama", directory, seed=1), "words").id)
    assert len(cache_ids - {cache.settings.id}) == 6
    with pytest.raises(TsplatError, match=f"(?s)Several.*{cache.settings.id}.*prompt qa"):
        workspace.activations(llama, "words")
    assert workspace.activations(llama, "words", prompt="qa").settings.template.startswith("Question")
    assert workspace.activations(llama, "words", cache=cache.settings.id[:8]).settings == cache.settings


@pytest.mark.parametrize(("tokens", "layers"), [("answer", None), ("last", [1, 3]), ("all", [2])])
def test_a_partial_cache_has_the_same_values_and_rejects_unstored_selections(cache, workspace, llama, tokens, layers):
    settings = fill_cache(workspace, llama, "words", keep_tokens=tokens, keep_layers=layers)
    small_cache = workspace.activations(llama, "words", cache=settings.id)
    np.testing.assert_array_equal(small_cache.array(tokens).states, cache.array(tokens, layers).states)
    np.testing.assert_array_equal(small_cache.array("last", layers).states, cache.array("last", layers).states)
    with pytest.raises(TsplatError, match=f"keeps {tokens} tokens"):
        small_cache[0].candidates[0].states("all", [0, 1])


def test_a_cache_of_no_states_has_the_likelihoods(cache, workspace, llama):
    small_cache = workspace.activations(
        llama, "words", cache=fill_cache(workspace, llama, "words", keep_tokens="none").id
    )
    np.testing.assert_array_equal(small_cache[9].candidates[1].logprobs, cache[9].candidates[1].logprobs)
    with pytest.raises(TsplatError, match="keeps no states"):
        small_cache.array()


def test_eight_bits_keep_displacements_that_are_small_relative_to_the_states(workspace, llama):
    model = build_model("llama")
    model.model.embed_tokens.weight.data *= 30
    add_dataset(workspace, "words", test=ITEMS)
    float16_cache, quantized_cache = (
        workspace.activations(llama, "words", cache=fill_cache(workspace, llama, "words", Engine(model), bits=bits).id)
        for bits in (16, 8)
    )
    displacements, quantized_displacements = (
        np.diff(cache.array("all").states.astype(float), axis=1)[:, 1:] for cache in (float16_cache, quantized_cache)
    )
    assert (
        np.linalg.norm(float16_cache.array("all").states.astype(float), axis=-1).mean()
        > 3 * np.linalg.norm(displacements, axis=-1).mean()
    )
    assert (
        np.linalg.norm(quantized_displacements - displacements, axis=-1) / np.linalg.norm(displacements, axis=-1)
    ).mean() < 0.01
    np.testing.assert_array_equal(
        quantized_cache.array("last", [3, 1]).states, quantized_cache.array("last").states[:, [3, 1]]
    )


def test_float32_and_float16_shards_are_read_together(workspace, llama):
    model = build_model("llama")
    add_dataset(workspace, "words", test=[*ITEMS, make_item("the", ["~", "fox"], 0)])
    model.model.embed_tokens.weight.data[tokenizer().convert_tokens_to_ids("~"), 0] = 70_000
    fill_cache(workspace, llama, "words", Engine(model))
    cache = workspace.activations(llama, "words")
    assert {location.shard.dtype.name for location in cache.locations} == {"float16", "float32"}
    with pytest.raises(TsplatError, match="range of dtype=float16"):
        cache.array(dtype=np.float16)
    (batch,) = cache.batches(100)
    for answer, path in zip((answer for item in cache for answer in item.candidates), batch.paths(), strict=True):
        assert_float16_close(batch.states[path].numpy(), run_plain_pass(model, answer.token_ids)[0])


def test_states_are_float32_so_that_norms_do_not_overflow(workspace, llama):
    model = build_model("llama")
    model.model.embed_tokens.weight.data *= 5_000
    add_dataset(workspace, "words", test=ITEMS[:4])
    fill_cache(workspace, llama, "words", Engine(model))
    cache = workspace.activations(llama, "words")
    candidate = cache[0].candidates[0]
    (batch,) = cache.batches(4)
    assert batch.states.numpy().dtype == np.float16
    for states in (candidate.states(), cache.array().states, batch.gather_states()[0].numpy()):
        assert states.dtype == np.float32
        unit_states = states / np.linalg.norm(states, axis=-1, keepdims=True)
        np.testing.assert_allclose(np.linalg.norm(unit_states, axis=-1), 1, rtol=1e-5)
    np.testing.assert_array_equal(batch.gather_states("answer", [3, 1])[0], candidate.states("answer", [3, 1]))
    for dtype in (np.float16, "float64"):
        assert candidate.states(dtype=dtype).dtype == cache.array(dtype=dtype).states.dtype == dtype
        np.testing.assert_array_equal(candidate.states(dtype=dtype), candidate.states())
    for dtype in (int, "bfloat"):
        with pytest.raises(TsplatError, match="floating-point"):
            cache.array(dtype=dtype)


def test_the_local_shard_cache_is_bounded_and_replaces_corrupt_copies(cache, workspace, tmp_path):
    def read_and_list_copies(max_bytes):
        index = CacheIndex(workspace.catalog, cache.settings, LocalShardCache(tmp_path / "scratch", max_bytes))
        np.testing.assert_array_equal(
            index.open_split(Datasets(workspace.catalog), "words", "test").array("all").states, expected
        )
        return list((tmp_path / "scratch").rglob("*.copy"))

    expected = cache.array("all").states
    copies = read_and_list_copies(100_000)
    assert 0 < len(copies) < 3 and sum(copy.stat().st_size for copy in copies) <= 100_000
    corrupt_file(copies[0], "bit flipped")
    assert len(read_and_list_copies(10**9)) == 3


def test_reading_does_not_import_ray_and_the_engine_does_not_import_storage(cache, workspace, llama):
    reading_code = (
        f"import tsplat; cache = tsplat.open({workspace.location!r}).activations({llama!r}, 'words');"
        "cache.array(); cache[:3].array(layers=[-1], pooling='mean'); cache._repr_html_()"
    )
    engine_code = "import tsplat.model.engine, tsplat_readers.registry, tsplat_readers.trainer"
    for code, forbidden_modules in (
        (reading_code, {"ray", "torch"}),
        (engine_code, {"ray", "zarr", "duckdb", "numba"}),
    ):
        subprocess.run(
            [sys.executable, "-c", f"{code}; import sys; assert not {forbidden_modules} & set(sys.modules)"], check=True
        )


def test_the_python_documentation_examples_run(workspace, llama):
    add_dataset(workspace, "arc-challenge", test=make_random_items(5))
    fill_cache(workspace, llama, "arc-challenge")
    code = "".join(re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.DOTALL))
    namespace = {}
    exec(code.replace("tsplat-workspace", workspace.location).replace("HuggingFaceTB/SmolLM2-135M", llama), namespace)
    assert namespace["last"].shape == (1, 2, 32) and len(namespace["table"].labels) == len(namespace["features"])
