import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiny import (
    ARCHITECTURES,
    SENTENCE,
    assert_equals_plain_passes,
    build_model,
    make_random_items,
    save_model,
    tokenizer,
)
from tsplat.data.items import make_item
from tsplat.errors import TsplatError
from tsplat.model.engine import Engine, load_engine
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import SMALL_MODEL, Model
from tsplat.tree import TokenTree

TREE_PATH_LIMITS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3_moe", "gpt2", "gpt_neox"), np.inf),
    **dict.fromkeys(("mistral-window", "qwen2-window"), 12),
}
EDGE_CASE_ITEMS = [
    make_item("an Ans", ["wer", "!", "w"], 0, spaced=False),
    make_item("Ans", ["wer", "!"], 0, spaced=False),
    make_item("", ["the fox", "a dog"], 0),
    make_item("the", ["lazy", "lazy dog", "lazy dog went", "lazy fox"], 0),
]


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "bert"])
def test_states_equal_a_plain_pass_at_any_micro_batch_size(architecture, tmp_path):
    engine = load_engine(save_model(architecture, tmp_path))
    assert engine.longest_tree_path == TREE_PATH_LIMITS.get(architecture, 0)
    trees = TreeBuilder(tokenizer()).build(make_random_items(6) + EDGE_CASE_ITEMS)
    for engine.micro_batch_tokens in (1, 70, 4096):
        assert_equals_plain_passes(engine, build_model(architecture), trees)


@pytest.mark.parametrize("name", [SMALL_MODEL, "gpt2"])
def test_trained_models_equal_a_plain_pass(name):
    try:
        model = Model.find(name)
        model.download()
    except TsplatError as error:
        pytest.skip(str(error))
    engine = load_engine(model.source, model.revision)
    assert engine.longest_tree_path == np.inf
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_equals_plain_passes(
        engine, reference, TreeBuilder(model.tokenizer).build(make_random_items(3) + EDGE_CASE_ITEMS)
    )


def test_the_last_layer_is_before_the_final_norm():
    model = build_model("gpt2")
    (tree,) = TreeBuilder(tokenizer()).build(make_random_items(1))
    states = Engine(model).run([tree])
    last_layer_states = torch.from_numpy(states.by_layer[-1, tree.paths[0]]).float()
    normalized_states = model.transformer(torch.tensor(tree.token_ids[tree.paths[0]])[None].long()).last_hidden_state[0]
    torch.testing.assert_close(model.transformer.ln_f(last_layer_states), normalized_states, atol=5e-3, rtol=0)
    assert (last_layer_states - normalized_states).abs().max() > 0.5


def test_a_model_with_bidirectional_attention_is_refused_by_name():
    with pytest.raises(TsplatError, match="bert"):
        Engine(build_model("bert"))


def test_a_model_for_which_tree_attention_is_incorrect_uses_padded_sequences(monkeypatch):
    from tsplat.model.engine import attention

    def initialize_without_mask(self, *arguments, init=attention.TreeLayout.__init__):
        init(self, *arguments)
        self.mask.zero_()

    monkeypatch.setattr(attention.TreeLayout, "__init__", initialize_without_mask)
    assert Engine(build_model("llama")).longest_tree_path == 0


def test_values_beyond_float16_are_kept_in_float32():
    model = build_model("llama")
    model.model.embed_tokens.weight.data[:, 3] = 70_000
    states = assert_equals_plain_passes(Engine(model), model, TreeBuilder(tokenizer()).build(make_random_items(2)))
    assert states.by_layer.dtype == np.float32
    with pytest.raises(TsplatError, match="not finite"):
        Engine(model.half())


def test_micro_batches_are_halved_when_memory_runs_out():
    model = build_model("llama")
    engine = Engine(model)

    def raise_on_large_input(module, arguments):
        if arguments[0].numel() > 60:
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(raise_on_large_input)
    assert_equals_plain_passes(engine, model, TreeBuilder(tokenizer()).build(make_random_items(12)))
    assert engine.micro_batch_tokens < 150


def test_the_output_head_runs_only_where_an_answer_token_is_predicted():
    model = build_model("llama")
    position_counts = []
    engine = Engine(model)
    model.lm_head.register_forward_hook(lambda _, __, logits: position_counts.append(logits.shape[1]))
    engine.run(TreeBuilder(tokenizer()).build([make_item("the quick brown fox", ["and a", "went"], 0)]))
    assert position_counts == [2]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe", "mistral-window"])
@pytest.mark.parametrize("template", ["bare", f"{SENTENCE} {{question}}"])
def test_a_pass_without_states_gives_the_same_logprobs_and_entropies(architecture, template):
    engine = Engine(build_model(architecture))
    trees = TreeBuilder(tokenizer(), template).build(make_random_items(6) + EDGE_CASE_ITEMS)
    assert any(tree.shared_length for tree in trees) == (template != "bare")
    expected = engine.run(trees)
    for engine.micro_batch_tokens in (1, 70, 4096):
        actual = engine.run(trees, tokens="none")
        np.testing.assert_allclose(np.concatenate(actual.logprobs), np.concatenate(expected.logprobs), atol=1e-4)
        np.testing.assert_allclose(np.concatenate(actual.entropies), np.concatenate(expected.entropies), atol=1e-4)


def test_a_pass_without_states_skips_the_tokens_that_predict_nothing():
    model = build_model("llama")
    engine = Engine(model)
    input_ids = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, arguments: input_ids.extend(arguments[0][0].tolist()))
    engine.run([TokenTree.merge([[1, 2, 3], [1, 2, 3, 4], [1, 2, 5, 6]], [2, 2, 2], [1, 2, 2])], tokens="none")
    assert sorted(input_ids) == [1, 2, 3, 5]


def test_missing_weights_are_refused(tmp_path):
    model = build_model("llama")
    model.model.save_pretrained(tmp_path)
    with pytest.raises(TsplatError, match=r"lm_head\.weight"):
        load_engine(str(tmp_path))


def test_concurrent_calls_on_one_model_equal_sequential_calls():
    model = build_model("llama")
    engine, plain_engine = Engine(model), Engine(model)
    plain_engine.longest_tree_path = 0
    batches = [TreeBuilder(tokenizer()).build(make_random_items(3, seed)) for seed in range(24)]
    expected = [engine.run(trees) for trees in batches]

    def run_batch(index):
        # The clone is made while other threads have hooks on the model.
        return (engine, plain_engine, engine, engine.clone_with_shared_weights())[index % 4].run(batches[index])

    with ThreadPoolExecutor(4) as pool:
        for actual, reference in zip(pool.map(run_batch, range(len(batches))), expected, strict=True):
            np.testing.assert_allclose(actual.by_layer, reference.by_layer, rtol=2e-3, atol=2e-3)
            np.testing.assert_allclose(
                *(np.concatenate(states.answer_logprobs()) for states in (actual, reference)), atol=1e-3
            )


def test_clones_run_in_parallel_without_cudnn_attention_until_the_last_one_ends():
    first_engine = Engine(build_model("llama"))
    second_engine = first_engine.clone_with_shared_weights()
    trees = TreeBuilder(tokenizer()).build(make_random_items(1))
    first_started, second_started = threading.Event(), threading.Event()
    cudnn_flags = []

    def pause_first_engine(module, arguments):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        first_started.set()
        assert second_started.wait(timeout=60)

    def pause_second_engine(module, arguments):
        second_started.set()
        first_run.result(timeout=60)
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())

    first_engine.model.model.norm.register_forward_pre_hook(pause_first_engine)
    second_engine.model.model.norm.register_forward_pre_hook(pause_second_engine)
    with ThreadPoolExecutor(1) as pool:
        first_run = pool.submit(first_engine.run, trees)
        assert first_started.wait(timeout=60)
        second_engine.run(trees)
    assert cudnn_flags == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_blocks_that_output_several_residual_streams_are_refused():
    config = AutoConfig.for_model(
        "gemma3n_text",
        vocab_size=400,
        vocab_size_per_layer_input=400,
        hidden_size=32,
        hidden_size_per_layer_input=8,
        intermediate_size=48,
        num_hidden_layers=2,
        num_kv_shared_layers=0,
        head_dim=8,
        laurel_rank=4,
    )
    with pytest.raises(TsplatError, match=r"output the shape \[4, .* several residual streams"):
        Engine(AutoModelForCausalLM.from_config(config))
