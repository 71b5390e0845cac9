import pytest

from tsplat.data.items import make_item, make_statement
from tsplat.data.splits import Source, Split, assemble_splits, find_overlap, partition_items

SOURCE = Source(location="test", sha256="", n_rows=0)
EQUIVALENT_TEXTS = [
    ("Where is the caf\u00e9", "Where is the cafe\u0301"),
    ("the first of 12", "the \ufb01rst of \uff11\uff12"),
    ('Who\'s "it" now', "Who\u2019s \u201cit\u201d now"),
    ("a well-known -1", "a well\u2011known \u22121"),
    ("one overlap", "one\u00a0over\u00adlap\u200b"),
    ("Who left last?", "who left  last"),
    ("It ends with", "It ends with \u2026"),
    ("\u8c01\u6765\u4e86", "\u8c01\u6765\u4e86\u3002"),
]


def make_unrelated_items(item_count):
    return [make_item(f"question {index}", ["yes", "no"], 0) for index in range(item_count)]


def make_duplicates(text, variant):
    return make_item(text, [text, "other"], 0), make_item(variant, ["Other.", variant], 1)


@pytest.mark.parametrize(("text", "variant"), EQUIVALENT_TEXTS)
def test_assemble_drops_normalized_duplicates(text, variant):
    original_item, duplicate_item = make_duplicates(text, variant)
    train_split = Split(items=[*make_unrelated_items(20), original_item], source=SOURCE)
    splits = assemble_splits({"train": train_split, "test": Split(items=[duplicate_item], source=SOURCE)})
    assert splits["train"].leaked == [original_item]


@pytest.mark.parametrize(("text", "variant"), EQUIVALENT_TEXTS)
def test_partition_keeps_normalized_duplicates_together(text, variant):
    duplicates = make_duplicates(text, variant)
    parts = partition_items([*make_unrelated_items(20), *duplicates], [1] * 22)
    assert [part for part in parts if duplicates[0] in part] == [part for part in parts if duplicates[1] in part]


@pytest.mark.parametrize(("text", "variant"), EQUIVALENT_TEXTS)
def test_find_overlap_matches_normalized_duplicates(text, variant):
    original_item, duplicate_item = make_duplicates(text, variant)
    restated_item = make_item(variant, [variant, "a new distractor"], 0)
    assert find_overlap(iter([original_item]), [*make_unrelated_items(2), duplicate_item, restated_item]) == [2, 3]
    assert find_overlap([make_statement(text)], [make_statement("other"), make_statement(variant, False)]) == [1]


@pytest.mark.parametrize(
    ("question", "statement", "expected"),
    [
        ("The capital of France is", make_statement("The capital of France is Paris."), [0]),
        ("The capital of France is:", make_statement("The capital of France is Rome", False), [0]),
        ("What is France's capital?", make_statement("What is France\u2019s capital? Paris"), [0]),
        ("Which city", make_statement("Which city?\nRome."), [0]),
        ("Which city?", make_statement("Rome", False, "Which city?", False), [0]),
        ("Which city?", make_statement("Which city? Oslo"), []),
        ("Which city?", make_statement("Paris"), []),
        ("At 1.5 km lies", make_statement("At 15 km lies Paris"), []),
    ],
)
def test_find_overlap_matches_statements_and_questions_in_both_directions(question, statement, expected):
    item = make_item(question, ["Paris", "Rome"], 0)
    assert find_overlap([item], [statement]) == expected
    assert find_overlap([statement], [item]) == expected


def test_find_overlap_ignores_questions_that_share_only_an_incorrect_choice():
    training_item = make_item("Which is a bird?", ["heron", "otter"], 0)
    assert find_overlap([training_item], [make_item("Which is a bird?", ["otter", "crow"], 1)]) == []


def test_find_overlap_distinguishes_answers_that_are_punctuation():
    training_item = make_item("Which mark is missing", ["?", "-"], 0)
    assert find_overlap([training_item], [make_item("Which mark is missing", ["!", "-"], 0)]) == []
