"""Caches and detectors whose prompts have choices, a suffix or examples."""

from dataclasses import replace

import numpy as np
import pytest

import tsplat as api
from tiny import (
    add_dataset,
    assert_float16_close,
    build_model,
    fill_cache,
    make_random_items,
    run_plain_pass,
    tokenizer,
)
from tsplat.cache.index import CacheIndex, NotCachedError, find_cache
from tsplat.data.datasets import Datasets
from tsplat.data.items import make_item
from tsplat.data.position_bias import has_position_bias
from tsplat.errors import TsplatError

ITEMS = make_random_items(44)


def add_mine(workspace):
    add_dataset(workspace, "mine", train=ITEMS[:24], val=ITEMS[24:34], test=ITEMS[34:])


def move_answer_first(item):
    return make_item(item.context, sorted(item.candidates, key=lambda text: text != item.candidates[item.label]), 0)


def decode_answer(candidate):
    return tokenizer().decode(candidate.token_ids[candidate.answer_start : candidate.answer_end])


@pytest.mark.parametrize(
    ("label_counts", "expected"),
    [
        ((3, 0, 0, 0), True),
        ((0, 0, 0, 50), True),
        ((10, 60, 15, 15), True),
        ((3, 1, 0, 1), False),
        # The label counts of MMLU, halved.
        ((1611, 1731, 1791, 1888), False),
    ],
)
def test_position_bias_needs_a_constant_or_clearly_frequent_label(workspace, label_counts, expected):
    labels = np.repeat(range(4), label_counts).tolist()
    add_dataset(workspace, "mine", test=[make_item(str(index), "abcd", label) for index, label in enumerate(labels)])
    assert has_position_bias(workspace.catalog, "mine") == expected


def test_only_a_dataset_whose_order_predicts_the_label_is_shuffled(tsplat, llama):
    workspace = tsplat.workspace
    items = make_random_items(40, seed=1)
    add_dataset(workspace, "balanced", test=items)
    add_dataset(workspace, "first", test=list(map(move_answer_first, items)))
    # The items whose label is 0 have the same id in both datasets.
    for dataset in ("balanced", "first"):
        fill_cache(workspace, llama, dataset, prompt="lettered", keep_tokens="last")
    balanced, first = (workspace.activations(llama, dataset) for dataset in ("balanced", "first"))
    for item in balanced:
        assert [decode_answer(candidate) for candidate in item.candidates] == [" A", " B", " C", " D", " E"][
            : len(item.candidates)
        ]
    shared_ids = [item.id for item in items if item.label == 0]
    assert len({decode_answer(item.candidates[0]) for item in first[shared_ids]}) > 1
    assert tsplat.query_rows("SELECT bool_and(complete) FROM extractions") == [(True,)]
    shown_text = tokenizer().decode(first[0].candidates[0].token_ids)
    assert f"(right): {shown_text!r}" in tsplat("show", "first", 0)


def test_a_detector_reproduces_its_cache_with_choices_a_suffix_and_examples(tsplat, llama):
    workspace = tsplat.workspace
    items = list(map(move_answer_first, ITEMS))
    add_dataset(workspace, "mine", train=items[:24], val=items[24:34], test=items[34:])
    prompt = r"{question}\n{choices}\nAnswer: {answer}\nIs that correct?"
    fill_cache(workspace, llama, "mine", prompt=prompt, keep_tokens="none")
    settings = fill_cache(workspace, llama, "mine", prompt=prompt, shots=2, keep_tokens="answer")

    cache = workspace.activations(llama, "mine", cache=settings.id)
    candidate = cache[0].candidates[1]
    assert decode_answer(candidate) == f" {candidate.text}"
    assert tokenizer().decode(candidate.token_ids[candidate.answer_end :]) == "\nIs that correct?"
    expected_states, expected_logprobs = run_plain_pass(build_model("llama"), candidate.token_ids)
    assert_float16_close(candidate.states("answer"), expected_states[candidate.answer_start :])
    assert_float16_close(candidate.states("last"), expected_states[-1:])
    expected_logprobs = expected_logprobs[candidate.answer_start - 1 : candidate.answer_end - 1]
    np.testing.assert_allclose(candidate.logprobs, expected_logprobs, atol=1e-3)
    states = cache.read([0], settings.selection)
    suffix_states = states.by_layer[:, states.get_suffix_rows()[1]].swapaxes(0, 1)
    assert_float16_close(suffix_states, expected_states[candidate.answer_end :])
    assert repr(tokenizer().decode(candidate.token_ids)) in tsplat("show", "mine", 0)
    tsplat("verify", "--recompute", 2)

    tsplat("train-grid", "--methods", "probe", "--prompt", prompt, "--shots", 2)
    ((run_id, n_train, description),) = tsplat.query_rows("SELECT run_id, n_train, prompt FROM runs")
    assert (n_train, description) == (22, f"{prompt} (2-shot, from mine)")
    detector = api.load_detector(run_id, workspace=workspace)
    for item in cache.items[:3]:
        expected = tsplat.query_rows("SELECT score FROM scores WHERE item_id = ? ORDER BY candidate", item.id)
        np.testing.assert_allclose(detector.score(item.context, item.candidates), np.ravel(expected), atol=0.05)
    with pytest.raises(TsplatError, match="lists a question's choices"):
        detector.p_correct("the", "fox")


def test_examples_are_shared_by_later_extractions_and_are_never_trained_on(workspace, llama):
    add_mine(workspace)
    add_dataset(workspace, "target", test=make_random_items(4, seed=2))
    options = {"prompt": "qa", "keep_tokens": "none"}
    with pytest.raises(TsplatError, match="--shots-from"):
        fill_cache(workspace, llama, "target", shots=2, **options)
    with pytest.raises(TsplatError, match="got 24"):
        fill_cache(workspace, llama, "mine", shots=24, **options)
    settings = fill_cache(workspace, llama, "mine", shots=2, **options)
    assert fill_cache(workspace, llama, "target", shots=2, **options) == settings
    example_contexts = {example.context for example in settings.parsed_template.shots.examples}
    training_contexts = {item.context for item in workspace.activations(llama, "mine", "train").items}
    assert {item.context for item in ITEMS[:24]} - training_contexts == example_contexts
    sample = workspace.activations(llama, "mine", "train", limit=21).items
    assert len({item.context for item in sample} & training_contexts) == len(sample) == 21

    zero_shot_settings = fill_cache(workspace, llama, "mine", **options)
    assert find_cache(workspace.catalog, settings.model, [], "qa", []) == zero_shot_settings
    assert find_cache(workspace.catalog, settings.model, [], "qa", [], shots=2) == settings
    with pytest.raises(NotCachedError, match="prompt='qa', shots=3"):
        find_cache(workspace.catalog, settings.model, [], "qa", [], shots=3)

    add_dataset(workspace, "mine", train=ITEMS[:24] + make_random_items(200, seed=3), val=ITEMS[24:34])
    assert fill_cache(workspace, llama, "target", shots=2, **options) == settings
    with pytest.raises(NotCachedError, match="shots=2, shots_from='mine'"):
        CacheIndex(workspace.catalog, settings).open_split(Datasets(workspace.catalog), "mine", "train")


def test_a_target_that_contains_an_example_is_never_scored_with_it(workspace, llama, caplog):
    add_mine(workspace)
    options = {"prompt": "qa", "shots": 2, "keep_tokens": "none"}
    settings = fill_cache(workspace, llama, "mine", **options)
    example = settings.parsed_template.shots.examples[0]
    item = next(item for item in ITEMS if item.context == example.context)
    add_dataset(workspace, "copy", test=[item])
    with pytest.raises(TsplatError, match="shows their answers"):
        workspace.activations(llama, "copy")

    add_dataset(workspace, "restated", test=[replace(item, id="0", context=item.context.upper() + "?")])
    new_settings = fill_cache(workspace, llama, "restated", **options)
    assert new_settings.id != settings.id
    assert example not in new_settings.parsed_template.shots.examples
    assert "It is replaced" in caplog.text
