"""Templates with choices, a suffix or examples, and the engine's shared prefix."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tiny import (
    SENTENCE,
    assert_equals_plain_passes,
    assert_float16_close,
    build_model,
    make_random_items,
    tokenizer,
)
from tsplat.data.items import make_item, make_statement
from tsplat.errors import TsplatError
from tsplat.model.engine import Engine
from tsplat.model.prompts import TreeBuilder, render_item
from tsplat.model.shots import build_few_shot_template
from tsplat.model.templates import PROMPTS, Template, describe_prompt, format_prompt, matches_prompt, resolve_template

ITEM = make_item("the", ["fox", "old dog"], 1)
EXAMPLES = [make_item("a {question} {choices}", ["sea", "fish"], 1), make_item("to", ["Paris", "cats"], 0)]


def decode_spans(template, item=ITEM, shuffle_choices=False, text_tokenizer=None):
    """Return each candidate's text before the answer, the answer, and the text after it."""
    text_tokenizer = text_tokenizer or tokenizer()
    (tree,) = TreeBuilder(text_tokenizer, template).build([item], shuffle_choices)
    texts = []
    for index, path in enumerate(tree.paths):
        span = tree.get_answer_span(index)
        texts.append(tuple(map(text_tokenizer.decode, np.split(tree.token_ids[path], [span.start, span.stop]))))
    return texts


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("lettered", ("the\nA. fox\nB. old dog\nAnswer:", " B", "")),
        ("verify", ("Question: the\nAnswer:", " old dog", "\nIs this answer correct? Yes or No:")),
        (r"{question}\n{choices}\nSo: {answer}\nTrue?", ("the\nA. fox\nB. old dog\nSo:", " old dog", "\nTrue?")),
        (r"{choices}\n{question}\n({letter})", ("A. fox\nB. old dog\nthe\n(", "B", ")")),
        (r"{question} \{choices}\n{answer} \{answer}", ("the {choices}\n", "old dog", " {answer}")),
        ("<s>{question} {answer}</s>", ("<s>the", " old dog", "</s>")),
    ],
)
def test_a_prompt_renders_and_is_recovered_from_its_stored_form(prompt, expected):
    template = resolve_template(prompt, tokenizer)
    assert decode_spans(template)[1] == expected
    assert format_prompt(template) == prompt
    assert matches_prompt(template, prompt, None)
    assert not matches_prompt(template, "qa", None)
    assert not matches_prompt(PROMPTS["qa"], prompt, None)


def test_equivalent_prompts_have_one_stored_form():
    assert resolve_template(r"{shots}Question: {question}\nAnswer: {answer}", tokenizer) == PROMPTS["qa"]
    assert resolve_template(PROMPTS["lettered"], tokenizer) == resolve_template("lettered", tokenizer)
    assert resolve_template(r"{question}\{choices}", tokenizer) != resolve_template("{question}{choices}", tokenizer)


@pytest.mark.parametrize(
    "prompt",
    [
        "{answer} {question}",
        "{question} {answer} {choices}",
        "{question} {letter}",
        "{question} {choices} {letter} {answer}",
        "{question} {choices} {choices}",
        "{question} {shots}",
    ],
)
def test_misplaced_placeholders_are_rejected(prompt):
    with pytest.raises(TsplatError, match="--prompt: expected"):
        resolve_template(prompt, tokenizer)
    assert matches_prompt(prompt, prompt, None)
    assert not matches_prompt(PROMPTS["qa"], prompt, None)


def test_completions_get_choices_and_suffixes():
    completion = make_item("the {choices} ", ["fox", "dog"], 0, completion=True, spaced=False)
    lettered, verify = (resolve_template(prompt, tokenizer) for prompt in ("lettered", "verify"))
    assert decode_spans(lettered, completion)[0] == ("the {choices}\nA. fox\nB. dog\nAnswer:", " A", "")
    suffix = Template.parse(verify).suffix
    assert decode_spans(verify, completion)[0] == ("the {choices}", " fox", suffix)
    assert decode_spans(verify, make_statement("cats ate"))[0] == ("<s>", "cats ate", suffix)
    with pytest.raises(TsplatError, match="at most 26 choices"):
        decode_spans(lettered, make_item("the", list(map(str, range(27))), 0))


def test_the_shuffled_order_is_independent_of_the_given_order():
    template = resolve_template("lettered", tokenizer)
    for item in make_random_items(10):
        spans = decode_spans(template, item, shuffle_choices=True)
        assert decode_spans(template, replace(item, candidates=item.candidates[::-1]), True) == spans[::-1]
        for text, (question, letter, _) in zip(item.candidates, spans, strict=True):
            assert f"\n{letter.strip()}. {text}\n" in question
    items = [make_item(str(index), "abcd", 0) for index in range(1000)]
    letter_counts = Counter(render_item(item, template, shuffle_choices=True)[1][0] for item in items)
    assert list(letter_counts.values()) == pytest.approx([250] * 4, abs=45)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (
            "lettered",
            "a {question} {choices}\nA. sea\nB. fish\nAnswer: B\n\nto\nA. Paris\nB. cats\nAnswer: A\n\n"
            "the\nA. fox\nB. old dog\nAnswer:",
        ),
        (r"Quiz\n{shots}Q {question} {answer}?", "Quiz\nQ a {question} {choices} fish\n\nQ to Paris\n\nQ the"),
        ("<s>{question}", "<s>a {question} {choices} fish\n\nto Paris\n\nthe"),
        ("chat", "<s>user: a {question} {choices}|assistant: fish|user: to|assistant: Paris|user: the|assistant:"),
    ],
)
def test_examples_precede_the_question(prompt, expected):
    chat_tokenizer = copy.copy(tokenizer())
    chat_tokenizer.chat_template = "<s>{% for turn in messages %}{{ turn.role }}: {{ turn.content }}|{% endfor %}"
    template = build_few_shot_template(prompt, "mine", EXAMPLES, chat_tokenizer)
    assert decode_spans(template, text_tokenizer=chat_tokenizer)[0][0] == expected
    assert str(Template.parse(template)) == template
    assert describe_prompt(template) == f"{prompt} (2-shot, from mine)"
    assert matches_prompt(template, prompt, None)
    assert matches_prompt(template, describe_prompt(template), None)
    assert not matches_prompt(template, "qa", None)


def test_an_example_with_a_special_token_is_rejected():
    with pytest.raises(TsplatError, match="special token '</s>'"):
        build_few_shot_template("qa", "mine", [make_item("a </s>", ["sea", "fish"], 0)], tokenizer())


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2", "gpt_neox", "mistral-window"])
def test_states_after_a_shared_prefix_equal_plain_passes(architecture):
    model = build_model(architecture)
    items = make_random_items(5)
    items[2] = replace(items[2], completion=True)
    trees = TreeBuilder(tokenizer(), f"<s>{SENTENCE} {{question}}").build(items)
    trees += TreeBuilder(tokenizer(), f"a {SENTENCE} {{question}}").build(items[:1])
    assert [tree.shared_length > 20 for tree in trees] == [True, True, False, True, True, True]
    engine = Engine(model, micro_batch_tokens=90)
    assert engine.longest_tree_path > 0
    states = assert_equals_plain_passes(engine, model, trees)
    answer_states = engine.clone_with_shared_weights().run(trees, [1, 3], "answer")
    expected = states.by_layer[[1, 3]][:, np.concatenate(states.rows("answer"))].astype(np.float32)
    actual = answer_states.by_layer[:, np.concatenate(answer_states.rows("answer"))]
    assert_float16_close(actual, expected, step_count=2)


@pytest.mark.parametrize("tokens", ["all", "answer"])
def test_a_shared_prefix_is_computed_once_across_micro_batches_and_calls(tokens):
    model = build_model("llama")
    engine = Engine(model, micro_batch_tokens=60)
    template = build_few_shot_template("qa", "mine", EXAMPLES, tokenizer())
    trees = TreeBuilder(tokenizer(), template).build(make_random_items(6))
    token_counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    engine.run(trees[:5], tokens=tokens)
    engine.run(trees[5:], tokens=tokens)
    shared_length = len(tokenizer()(Template.parse(template).preamble + "Question:")["input_ids"])
    assert sum(token_counts) == shared_length + 1 + sum(len(tree) - shared_length for tree in trees)


def test_running_out_of_memory_after_a_shared_prefix_shrinks_the_micro_batch():
    model = build_model("llama")
    engine = Engine(model)
    trees = TreeBuilder(tokenizer(), f"{SENTENCE * 4} {{question}}").build(make_random_items(8))
    expected = engine.run(trees).by_layer

    def limit_memory(module, inputs):
        if inputs[0].numel() > 50:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit_memory)
    assert_float16_close(engine.run(trees).by_layer, expected.astype(np.float32), step_count=2)
