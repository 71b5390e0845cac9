"""Slices, negative layer indices, pooling, the torch dataset and notebook display, against plain forward passes."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tiny import add_dataset, assert_float16_close, build_model, fill_cache, make_random_items, run_plain_pass
from tsplat.cache import cache as cache_module
from tsplat.cache.batch import read_batch
from tsplat.cache.cache import Cache
from tsplat.data.items import make_item
from tsplat.errors import TsplatError
from tsplat.model.engine import Engine
from tsplat.tree import Selection
from tsplat.workspace import Workspace
from tsplat_readers.learner import Learner
from tsplat_readers.scorer import score_all

ITEMS = [make_item("<b>the", ["lazy", "lazy dog", "lazy fox"], 1), *make_random_items(70)]


@pytest.fixture(scope="module")
def filled_workspace(tmp_path_factory, llama):
    workspace = Workspace(tmp_path_factory.mktemp("views") / "workspace", create=True)
    add_dataset(workspace, "words", test=ITEMS)
    fill_cache(workspace, llama, "words")
    return workspace


@pytest.fixture(scope="module")
def cache(filled_workspace, llama):
    return filled_workspace.activations(llama, "words")


@pytest.fixture(scope="module")
def reference(cache):
    """For each token selection, each candidate's [token, layer, width] states from a plain forward pass."""
    model = build_model("llama")
    states_by_tokens = {"all": [], "answer": [], "last": []}
    for candidate in list_candidates(cache):
        states, _ = run_plain_pass(model, candidate.token_ids)
        states_by_tokens["all"].append(states)
        states_by_tokens["answer"].append(states[candidate.answer_start :])
        states_by_tokens["last"].append(states[-1:])
    return states_by_tokens


def list_candidates(cache):
    return [candidate for item in cache for candidate in item.candidates]


def assert_mean_close(actual, token_states):
    """Assert that `actual` is the [layer, width] mean of `token_states`, within float16 rounding."""
    tolerance = 2**-11 * np.abs(token_states).mean(0) + 2e-5 * np.linalg.norm(token_states, axis=-1).max()
    assert actual.shape == token_states.shape[1:]
    assert (np.abs(actual - token_states.mean(0, dtype=np.float64)) <= tolerance).all()


@pytest.mark.parametrize(
    "key",
    [slice(10, 40), slice(-5, None), slice(None, None, -7), [70, 3, -2, 3], np.array([5, 20]), np.arange(71) % 9 == 0],
)
def test_a_slice_is_a_cache_of_the_items_that_numpy_selects(cache, key):
    expected_ids = np.array([item.id for item in ITEMS])[key].tolist()
    subset = cache[key]
    assert isinstance(subset, Cache)
    assert [item.id for item in subset] == [item.id for item in cache[expected_ids]] == expected_ids
    for tokens in ("last", "answer"):
        full_array, actual = cache.array(tokens), subset.array(tokens)
        rows = np.concatenate([np.flatnonzero(full_array.item_ids == item_id) for item_id in expected_ids])
        for field in ("states", "labels", "item_ids", "candidates"):
            np.testing.assert_array_equal(getattr(actual, field), getattr(full_array, field)[rows])


def test_a_slice_never_has_the_id_of_a_limit_sample_or_of_another_slice(cache, filled_workspace, llama):
    sample = filled_workspace.activations(llama, "words", limit=10)
    subsets = [sample, cache[:10], cache[10:20], cache[9::-1], cache[5:][:10]]
    assert len({subset.subset.id for subset in subsets}) == len(subsets)
    assert cache[:10].subset.id == cache[list(range(10))].subset.id


def test_empty_slices_and_invalid_keys(cache):
    assert cache[5:5].array(layers=[0]).states.shape == (0, 1, 32)
    assert cache[[]].array(pooling="mean").labels.shape == (0,)
    assert list(cache[100:].batches(4)) == []
    assert cache[np.int64(3)].id == ITEMS[3].id
    for key in (71, [0, -72], [True, False]):
        with pytest.raises(IndexError):
            cache[key]
    with pytest.raises(TypeError):
        cache[[1.5]]


def test_negative_layers_count_from_the_end_of_the_model(cache, reference):
    layers = [-1, 0, -3, 3]
    expected = np.concatenate(reference["last"])[:, layers]
    assert_float16_close(cache.array(layers=layers).states, expected)
    assert_float16_close(cache[0].candidates[0].states(layers=layers), reference["all"][0][:, layers])
    for batch_layers in (None, layers, [0, 1, 3]):
        (batch,) = cache.batches(100, tokens="last", layers=batch_layers)
        assert_float16_close(batch.last(layers).numpy(), expected)
    with pytest.raises(TsplatError, match="This batch holds"):
        batch.last([-2])
    assert cache.count_bytes(Selection("all", (-1,))) == cache.count_bytes(Selection("all", (3,)))
    for invalid_layers in ([-5], [4], [1.5], []):
        with pytest.raises(TsplatError, match="layers: expected"):
            cache.array(layers=invalid_layers)


def test_negative_layers_do_not_count_from_the_end_of_the_stored_layers(workspace, llama):
    add_dataset(workspace, "words", test=ITEMS[:2])
    fill_cache(workspace, llama, "words", keep_layers=[0, 2])
    cache = workspace.activations(llama, "words")
    np.testing.assert_array_equal(cache.array(layers=[-2]).states, cache.array(layers=[2]).states)
    with pytest.raises(TsplatError, match=r"keeps all tokens at layers 0,2, but .* layers 3"):
        cache.array(layers=[-1])


def test_a_custom_reader_may_select_negative_layers(cache, reference):
    class FirstCoordinate(Learner):
        def __init__(self, layer):
            super().__init__()
            self.needs = Selection("last", (layer,))

        def forward(self, batch):
            return batch.last(self.needs.layers)[:, 0, 0]

    layers = [-1, 3, -3]
    scores = score_all([FirstCoordinate(layer) for layer in layers], cache, torch.device("cpu"))
    np.testing.assert_allclose(scores.T, np.concatenate(reference["last"])[:, layers, 0], rtol=1e-3, atol=1e-3)


def test_the_engine_records_negative_and_repeated_layers(cache):
    trees = read_batch(cache, [0, 1], Selection("none", ()), "cpu").trees.trees
    engine = Engine(build_model("llama"))
    np.testing.assert_array_equal(engine.run(trees, [3, 0, -1]).by_layer, engine.run(trees).by_layer[[3, 0, 3]])


@pytest.mark.parametrize("tokens", ["all", "answer", "last"])
def test_mean_pooling_equals_the_mean_of_a_plain_pass(cache, reference, tokens):
    pooled_array = cache.array(tokens, [-1, 1], pooling="mean")
    assert pooled_array.states.dtype == np.float32
    for actual, states in zip(pooled_array.states, reference[tokens], strict=True):
        assert_mean_close(actual, states[:, [-1, 1]])
    expected_rows = [(item.id, index, index == item.label) for item in ITEMS for index in range(len(item.candidates))]
    assert list(zip(pooled_array.item_ids, pooled_array.candidates, pooled_array.labels, strict=True)) == expected_rows
    np.testing.assert_array_equal(
        cache[0].candidates[1].states(tokens, [-1, 1], pooling="mean"), pooled_array.states[1:2]
    )


def test_pooling_defaults_to_all_tokens_and_rejects_unknown_values(cache):
    np.testing.assert_array_equal(cache.array(pooling="mean").states, cache.array("all", pooling="mean").states)
    with pytest.raises(TsplatError, match="Unknown pooling 'max'"):
        cache.array(pooling="max")
    with pytest.raises(TsplatError, match="'none'"):
        cache.to_dataset("none", pooling="mean")


def test_pooling_accumulates_in_float32(workspace, llama):
    model = build_model("llama")
    model.model.embed_tokens.weight.data[:, 0] = 60_000
    add_dataset(workspace, "words", test=ITEMS[:3])
    fill_cache(workspace, llama, "words", Engine(model))
    cache = workspace.activations(llama, "words")
    assert cache.locations[0].shard.dtype == np.float16
    expected = [candidate.states(dtype=np.float64).mean(0) for candidate in list_candidates(cache)]
    np.testing.assert_allclose(cache.array(pooling="mean").states, expected, rtol=1e-6, atol=1e-5)


def test_pooling_holds_only_one_chunk_of_tokens_in_memory(cache, monkeypatch):
    expected = cache.array(pooling="mean").states
    monkeypatch.setattr(cache_module, "_MAX_READ_VALUES", 5_000)
    tracemalloc.start()
    try:
        actual = cache.array(pooling="mean").states
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(actual, expected)
    # The means exist twice while they are concatenated.
    assert peak_bytes - 2 * actual.nbytes < cache.count_bytes(cache.settings.selection) / 2


def test_a_dataset_with_one_row_per_candidate_needs_no_collate_function(cache, reference):
    (batch,) = DataLoader(cache.to_dataset(layers=[-1]), batch_size=1000)
    assert_float16_close(batch["states"].numpy(), np.concatenate(reference["last"])[:, [-1]])
    dataset = cache.to_dataset("answer", pooling="mean")
    for sample, states in zip(dataset, reference["answer"], strict=True):
        assert_mean_close(sample["states"].numpy(), states)
    assert dataset.collate_samples([dataset[0], dataset[-1]])["states"].shape == (2, 4, 32)


def test_worker_processes_yield_padded_states_equal_to_plain_passes(cache, reference):
    keys = [(item.id, index) for item in ITEMS for index in range(len(item.candidates))]
    remaining_states = dict(zip(keys, reference["answer"], strict=True))
    dataset = cache.to_dataset("answer", [-1, 0])
    for batch in DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, collate_fn=dataset.collate_samples):
        assert batch["states"].dtype == torch.float32
        assert not batch["states"][~batch["mask"]].any()
        for index, key in enumerate(zip(batch["item_id"], batch["candidate"].tolist(), strict=True)):
            assert_float16_close(
                batch["states"][index, batch["mask"][index]].numpy(), remaining_states.pop(key)[:, [-1, 0]]
            )
            assert batch["label"][index] == (cache[key[0]].label == key[1])
    assert not remaining_states


def test_notebook_display_lists_the_contents_and_escapes_text(cache, filled_workspace, workspace):
    cache_html = cache._repr_html_()
    assert "all tokens at layers 0 to 3" in cache_html
    assert "&lt;b&gt;the" in cache_html
    for text in (cache.settings.id, "words", "71"):
        assert text in cache_html
        assert text in filled_workspace._repr_html_()
    assert "0, with 0 candidates" in cache[:0]._repr_html_()
    assert workspace.location in workspace._repr_html_()
