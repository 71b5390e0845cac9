import copy

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tiny import make_random_items, tokenizer
from tsplat.data.items import make_item
from tsplat.errors import TsplatError
from tsplat.model import prompts
from tsplat.model.prompts import TreeBuilder, render_item
from tsplat.model.templates import PROMPTS, format_prompt, matches_prompt, resolve_template
from tsplat.tree import TokenTree


def decode_candidates(item, special_token_template="$A", **options):
    """Return each candidate's question and answer, decoded from its path."""
    (tree,) = TreeBuilder(tokenizer(special_token_template), **options).build([item])
    paths = [tree.token_ids[path].tolist() for path in tree.paths]
    decode = tokenizer(special_token_template).decode
    return [
        (decode(token_ids[:start]), decode(token_ids[start:]))
        for token_ids, start in zip(paths, tree.answer_starts, strict=True)
    ]


@pytest.mark.parametrize(
    ("context", "choice"), [("A: ", "Paris"), ("A:", " Paris"), ("A:", "Paris"), ("A:  ", " Paris")]
)
def test_context_and_choice_are_joined_by_exactly_one_space(context, choice):
    assert decode_candidates(make_item(context, [choice, "x"], 0))[0] == ("A:", " Paris")


def test_no_space_follows_a_newline():
    assert decode_candidates(make_item("A:\n", ["Paris", " x"], 0)) == [("A:\n", "Paris"), ("A:\n", "x")]


def test_a_space_that_is_a_separate_token_belongs_to_the_answer():
    assert decode_candidates(make_item("the", ["4", "fox"], 0)) == [("the", " 4"), ("the", " fox")]


def test_the_answer_starts_at_the_token_that_covers_the_join():
    assert decode_candidates(make_item("an Ans", ["wer", "!"], 0, spaced=False))[0] == ("an", " Answer")
    assert decode_candidates(make_item("Ans", ["wer", "!"], 0, spaced=False))[0] == ("<s>", "Answer")


@pytest.mark.parametrize(
    ("special_token_template", "template", "context", "question"),
    [
        ("$A", "{question}", "the", "the"),
        ("<s> $A", "{question}", "the", "<s>the"),
        ("<s> $A", "<s>{question}", "the", "<s>the"),
        ("$A", "<s>{question}", "the", "<s>the"),
        ("<s> $A </s>", "{question}", "the", "<s>the"),
        ("$A", PROMPTS["qa"], "the {x}", "Question: the {x}\nAnswer:"),
    ],
)
def test_special_tokens_match_the_tokenizer_and_are_not_duplicated(special_token_template, template, context, question):
    assert decode_candidates(make_item(context, ["fox", "dog"], 0), special_token_template, template=template)[0] == (
        question,
        " fox",
    )


@pytest.mark.parametrize("special_token_template", ["$A", "<s> $A"])
def test_an_empty_context_gets_one_start_token(special_token_template):
    assert decode_candidates(make_item("", ["the fox", "dog"], 0), special_token_template)[0] == ("<s>", "the fox")


def test_a_completion_takes_no_prompt():
    assert decode_candidates(make_item("the", ["fox", "dog"], 0, completion=True), template=PROMPTS["qa"])[0] == (
        "the",
        " fox",
    )


def test_an_items_text_never_becomes_a_special_token():
    item = make_item("the </s>", ["<s>", "dog"], 0)
    (tree,) = TreeBuilder(tokenizer()).build([item])
    assert not {0, 1} & set(tree.token_ids.tolist())
    with pytest.raises(TsplatError, match="special token"):
        TreeBuilder(tokenizer(), "{question}</s>").build([item])


def test_questions_are_truncated_from_the_left_and_answers_never():
    item = make_item("the quick brown fox and", ["a lazy dog", "cats"], 0)
    assert decode_candidates(item, "<s> $A", max_tokens=6) == [("<s> fox and", " a lazy dog"), ("<s> fox and", " cats")]
    assert decode_candidates(item, max_tokens=4)[0] == (" and", " a lazy dog")
    with pytest.raises(TsplatError, match="never truncated"):
        decode_candidates(item, max_tokens=3)


def test_an_unknown_prompt_is_named():
    with pytest.raises(TsplatError, match="'qq'"):
        resolve_template("qq", tokenizer)


@pytest.mark.parametrize("placeholder", ["{options}", "{ Context }", "{choices[0]}", "{{answer}}"])
def test_unknown_placeholders_are_rejected(placeholder):
    with pytest.raises(TsplatError, match="unknown placeholder"):
        resolve_template("{question}\\n" + placeholder, tokenizer)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ('{question} Reply as {"answer": {"text": 1}} or {}:', '{question} Reply as {"answer": {"text": 1}} or {}:'),
        ("{question}\\nUse \\boxed\\{answer}.", "{question}\nUse \\boxed{answer}."),
    ],
)
def test_literal_braces_are_kept(prompt, expected):
    assert resolve_template(prompt, tokenizer) == expected
    assert format_prompt(expected) == prompt


def test_a_format_1_template_with_placeholders_is_found_and_keeps_its_tokens():
    stored_template = "{question:start} {question}\n{choices}"
    assert matches_prompt(stored_template, "{question:start} {question}\\n{choices}", None)
    assert not matches_prompt("{question}", "{question}\\n{choices}", None)
    assert decode_candidates(make_item("the", ["fox", "dog"], 0), template=stored_template)[0] == (
        "{question:start} the\n{choices}",
        " fox",
    )


@pytest.mark.parametrize("special_token_template", ["$A", "<s> $A"])
def test_completions_get_the_start_token_of_the_template(special_token_template):
    template = resolve_template("<s>Q: {question}", lambda: tokenizer(special_token_template))
    assert (
        decode_candidates(
            make_item("the", ["fox", "dog"], 0, completion=True), special_token_template, template=template
        )[0][0]
        == "<s>the"
    )
    assert (
        decode_candidates(make_item("the", ["fox", "dog"], 0), special_token_template, template=template)[0][0]
        == "<s>Q: the"
    )
    # The stored template, and so the cache id, differs from format 1's only where the tokens do.
    assert (template == "<s>Q: {question}") == (special_token_template == "<s> $A")
    assert format_prompt(template) == "<s>Q: {question}"
    assert matches_prompt(template, "<s>Q: {question}", None)


def test_a_format_1_template_gives_completions_no_start_token():
    assert (
        decode_candidates(make_item("the", ["fox", "dog"], 0, completion=True), template="<s>{question}")[0][0] == "the"
    )


def make_chat_template(user, assistant, generation_prompt, header="", content="m.content"):
    return (
        header + "{% for m in messages %}{{ " + f"({user!r} if m.role == 'user' else {assistant!r}) + {content}"
        " + '</s>' }}{% endfor %}{% if add_generation_prompt %}{{ " + repr(generation_prompt) + " }}{% endif %}"
    )


def make_chat_tokenizer(chat_template):
    chat_tokenizer = copy.deepcopy(tokenizer())
    chat_tokenizer.chat_template = chat_template
    return chat_tokenizer


def decode_first_candidate(chat_tokenizer, template, item):
    (tree,) = TreeBuilder(chat_tokenizer, template).build([item])
    token_ids, answer_start = tree.token_ids[tree.paths[0]].tolist(), tree.answer_starts[0]
    return chat_tokenizer.decode(token_ids[:answer_start]), chat_tokenizer.decode(token_ids[answer_start:])


@pytest.mark.parametrize(
    ("user", "assistant", "generation_prompt", "was_correct"),
    [
        ("U\n", "A\n", "A\n", True),
        ("[INST] ", "[/INST] ", "[/INST]", True),
        ("U: ", "A: ", "A: ", True),
        ("<s>user\n", "<s>assistant\n", "<s>assistant\n", True),
        ("U\n", "A\n<think>\n\n</think>\n\n", "A\n<think>\n", False),
        ("U|", "A|channel|final|", "A", False),
        ("<u>", "<a>", "<a>", False),
        ("<s><u>", "<a>", "<a>", False),
        ("U\n", "A\n ", "A\n ", False),
        ("U\n", "A:  ", "A:  ", False),
    ],
)
def test_chat_text_is_a_prefix_of_the_rendered_conversation(user, assistant, generation_prompt, was_correct):
    chat_tokenizer = make_chat_tokenizer(make_chat_template(user, assistant, generation_prompt))
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "fox"}]
    expected = chat_tokenizer.apply_chat_template(messages, tokenize=False).removesuffix("</s>")
    template, item = resolve_template("chat", lambda: chat_tokenizer), make_item("the", ["fox", "dog"], 0)
    question, answer = decode_first_candidate(chat_tokenizer, template, item)
    assert (question + answer, answer.lstrip(" ")) == (expected, "fox")
    assert resolve_template(format_prompt(template), lambda: chat_tokenizer) == template

    format_1_template = f"{user}{{question}}</s>{generation_prompt}"
    assert (template == format_1_template) == was_correct
    assert ("".join(decode_first_candidate(chat_tokenizer, format_1_template, item)) == expected) == was_correct
    for stored_template in (template, format_1_template):
        assert matches_prompt(stored_template, "chat", lambda: chat_tokenizer)
    assert not matches_prompt(PROMPTS["qa"], "chat", lambda: chat_tokenizer)


def test_chat_templates_print_a_fixed_date():
    header = (
        "  {% macro day() %}{{ strftime_now('%-d %b %Y %%d') }}{% endmacro %}{{ day() if strftime_now is defined }};"
    )
    chat_tokenizer = make_chat_tokenizer(make_chat_template("U\n", "A\n", "A\n", header))
    assert resolve_template("chat", lambda: chat_tokenizer) == "1 Jan 2025 %d;U\n{question}</s>A\n"


@pytest.mark.parametrize("content", ["m.content | map(attribute='text') | join", "m.content[0]['text']"])
def test_chat_content_is_sent_as_parts_where_the_template_requires_them(content):
    chat_tokenizer = make_chat_tokenizer(make_chat_template("U: ", "A: ", "A:", content=f"({content})"))
    template = resolve_template("chat", lambda: chat_tokenizer)
    item = make_item("the", ["fox", "dog"], 0)
    assert decode_first_candidate(chat_tokenizer, template, item) == ("U: the</s>A:", " fox")


@pytest.mark.parametrize(
    "chat_template",
    [
        "{{ messages[0].content }}",
        "{{ raise_exception('a system turn is required') }}",
        make_chat_template("U\n", "A\n", "A\n", content="(m.content | tojson)"),
    ],
)
def test_unusable_chat_templates_are_rejected(chat_template):
    with pytest.raises(TsplatError, match="cannot use this model's chat template"):
        resolve_template("chat", lambda: make_chat_tokenizer(chat_template))


def test_tokenizer_calls_are_bounded_by_characters_and_change_no_tokens(monkeypatch):
    items = [*make_random_items(30), make_item("the quick fox " * 20, [f"dog {index}" for index in range(30)], 0)]
    call_sizes = []
    original_call = type(tokenizer()).__call__

    def record_call(self, batch, **options):
        call_sizes.append(sum(map(len, batch)))
        return original_call(self, batch, **options)

    monkeypatch.setattr(prompts, "_CHARACTERS_PER_CALL", 600)
    with monkeypatch.context() as patch:
        patch.setattr(type(tokenizer()), "__call__", record_call)
        trees = TreeBuilder(tokenizer()).build(items)
    assert 300 < max(call_sizes) <= 600
    for item, tree in zip(items, trees, strict=True):
        expected = [tokenizer().encode(f"{item.context.rstrip()} {text}") for text in item.candidates]
        assert [tree.token_ids[path].tolist() for path in tree.paths] == expected
        assert tree.bare_lengths.tolist() == [len(tokenizer().encode(text)) for text in item.candidates]


@given(st.text(max_size=30), st.lists(st.text(min_size=1, max_size=12), min_size=2, max_size=6), st.booleans())
def test_any_item_round_trips_through_the_tree(context, choices, spaced):
    assume(all(text.strip() for text in choices) and len({text.strip() for text in choices}) > 1)
    item = make_item(context, choices, 0, spaced=spaced)
    question, answers = render_item(item, PROMPTS["bare"])
    (tree,) = TreeBuilder(tokenizer("<s> $A")).build([item])
    for path, start, answer, text in zip(tree.paths, tree.answer_starts, answers, item.candidates, strict=True):
        token_ids = tree.token_ids[path].tolist()
        assert tokenizer().decode(token_ids[1:]) == question + answer
        assert tokenizer().decode(token_ids[start:]).endswith(text.lstrip(" "))
        assert question.startswith(tokenizer().decode(token_ids[1:start]))


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6), min_size=1, max_size=6), st.data())
def test_the_tree_holds_each_prefix_once_and_in_its_part(sequences, data):
    starts = [data.draw(st.integers(1, len(sequence) - 1)) for sequence in sequences]
    tree = TokenTree.merge(sequences, starts, starts)
    assert [tree.token_ids[path].tolist() for path in tree.paths] == sequences
    assert len(tree) == len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})
    for tokens in ("answer", "last"):
        selected_nodes = {
            int(node) for candidate in range(len(sequences)) for node in tree.get_node_indices(candidate, tokens)
        }
        assert selected_nodes == set(range(tree.get_first_node(tokens), len(tree)))
