"""The layouts in which datasets are published, and the options that describe any other layout."""

import csv
import json
from collections import Counter

import pandas as pd
import pytest

from tsplat.data.items import make_item, make_statement
from tsplat.data.userfiles import load_splits, read_items
from tsplat.errors import TsplatError

QUESTION = "Which bird cannot fly?"
CHOICES = ["Swift", "Emu", "Rook"]
LABELED_CHOICES = [{"label": label, "text": text} for label, text in zip("ABC", CHOICES, strict=True)]
ORDERED_SHAPES = {
    "options list": {"question": QUESTION, "options": CHOICES, "answer": "B", "answer_index": 1},
    "options dictionary": {"question": QUESTION, "options": dict(zip("ABC", CHOICES, strict=True)), "answer_idx": "B"},
    "parallel lists": {"question": QUESTION, "choices": {"text": CHOICES, "label": list("ABC")}, "answerKey": "B"},
    "digit labels": {"question_stem": QUESTION, "choices": {"text": CHOICES, "label": list("123")}, "answerKey": "2"},
    "unordered labels": {"question": QUESTION, "choices": {"text": CHOICES, "label": list("CAB")}, "answerKey": "A"},
    "nested question": {"question": {"stem": QUESTION, "choices": LABELED_CHOICES}, "answerKey": "B"},
    "prefixes": {"question": QUESTION, "options": ["A)Swift", "B)Emu", "C)Rook"], "correct": "B"},
    "prefixed answer": {"question": QUESTION, "options": ["(a) Swift", "(b) Emu", "(c) Rook"], "gold": "(b) Emu"},
    "empty answer": {"passage": None, "question": QUESTION, "options": CHOICES, "label": "B", "answer": None},
    "series": {"goal": QUESTION, "sol1": "Swift", "sol2": "Emu", "sol3": "Rook", "label": "Emu"},
    "article": {"article": "Which bird", "question": "cannot fly?", "options": CHOICES, "answer": "B"},
}
USER_TURN = {"role": "user", "content": QUESTION}
MARKED_SHAPES = {
    "columns": {"Question": QUESTION, "Correct Answer": "Emu", "Incorrect Answer 1": "Rook", "Incorrect Answer 2": ""},
    "distractors": {"question": QUESTION, "distractor1": "Rook", "correct_answer": "Emu", "support": "Emus run."},
    "semicolons": {"Question": QUESTION, "Best Answer": "Emu", "Correct Answers": "x", "Incorrect Answers": "Rook; "},
    "list": {"question": QUESTION, "answer": "Emu", "distractors": ["Rook"]},
    "mc1": {"question": QUESTION, "mc1_targets": {"Emu": 1, "Rook": 0}, "mc2_targets": {"Emu": 1, "Kiwi": 1}},
    "hub mc1": {"question": QUESTION, "mc1_targets": {"choices": ["Emu", "Rook"], "labels": [1, 0]}},
    "scores": {"input": QUESTION, "target_scores": {"Rook": 0.0, "Emu": 1.0}},
    "scores as text": {"input": QUESTION, "target_scores": {"Rook": "0", "Emu": "1"}},
    "pair": {"prompt": QUESTION, "chosen": "Emu", "rejected": "Rook"},
    "messages": {
        "chosen": [USER_TURN, {"role": "assistant", "content": "Emu"}],
        "rejected": [USER_TURN, {"role": "assistant", "content": "Rook"}],
    },
    "prompt messages": {
        "prompt": [USER_TURN],
        "chosen": [{"role": "assistant", "content": "Emu"}],
        "rejected": [{"role": "assistant", "content": "Rook"}],
    },
}


def load_items(source, **options):
    return [row.item for row in read_items(source, **options)]


def get_error_message(source, read=read_items, **options):
    with pytest.raises(TsplatError) as error_info:
        read(source, **options)
    return str(error_info.value)


def save_row(directory, row, suffix):
    path = directory / f"rows.{suffix}"
    if suffix == "jsonl":
        path.write_text(json.dumps(row))
    elif suffix == "parquet":
        pd.DataFrame([row]).to_parquet(path)
    else:
        pd.json_normalize(row, max_level=int(isinstance(row.get("question"), dict))).to_csv(path)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("shape", ORDERED_SHAPES)
def test_a_shape_with_an_answer_column_keeps_its_order(tmp_path, shape, suffix):
    path = save_row(tmp_path, ORDERED_SHAPES[shape], suffix)
    (item,) = load_items(path)
    assert item == make_item(QUESTION, CHOICES, 1)
    assert load_items(path, labelled=False)[0].id == item.id


@pytest.mark.parametrize(
    ("shape", "suffix"),
    [(shape, suffix) for shape in MARKED_SHAPES for suffix in ("jsonl", "parquet", "csv")],
)
def test_shapes_that_mark_the_correct_choice_give_one_item(tmp_path, shape, suffix):
    path = save_row(tmp_path, MARKED_SHAPES[shape], suffix)
    (item,) = load_items(path)
    assert (item.context, sorted(item.candidates), item.candidates[item.label]) == (QUESTION, ["Emu", "Rook"], "Emu")
    assert item.id == load_items([MARKED_SHAPES["pair"]])[0].id == load_items(path, labelled=False)[0].id


def test_the_stored_position_does_not_depend_on_which_choice_is_correct():
    def make_rows(choices):
        return [{"question": f"q{index}", "correct": choices[0], "incorrect": choices[1:]} for index in range(400)]

    items, relabeled_items = load_items(make_rows(list("wxyz"))), load_items(make_rows(list("zyxw")))
    assert [item.candidates for item in items] == [item.candidates for item in relabeled_items]
    label_counts = Counter(item.label for item in items)
    assert all(70 < label_counts[label] < 130 for label in range(4))


@pytest.mark.parametrize(
    ("sentence", "context", "candidates", "spaced"),
    [
        ("It broke since the _ was old.", "It broke since the", ("rope was old.", "hook was old."), True),
        ("___ was old.", "", ("rope was old.", "hook was old."), True),
        ('She said "_".', 'She said "', ('rope".', 'hook".'), False),
    ],
)
def test_each_option_fills_the_blank(sentence, context, candidates, spaced):
    (row,) = read_items([{"sentence": sentence, "option1": "rope", "option2": "hook", "answer": "hook"}])
    assert row.item == make_item(context, candidates, 1, completion=True, spaced=spaced)
    assert row.candidate_indices == [0, 1]


def test_endings_are_completions_and_a_premise_precedes_its_relation():
    rows = [
        {"ctx": "He lifts the lid and", "endings": ["stirs.", "swims."], "label": 0},
        {"premise": "The ice melted.", "question": "cause", "choice1": "Snow fell.", "choice2": "Sun.", "label": 1},
    ]
    assert load_items(rows) == [
        make_item("He lifts the lid and", ["stirs.", "swims."], 0, completion=True),
        make_item("The ice melted. What was the cause?", ["Snow fell.", "Sun."], 1),
    ]


def test_a_conversation_history_is_the_question():
    history = [USER_TURN, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "Perth."}]
    responses = {"chosen": "Emu", "rejected": "Rook"}
    rows = [
        {name: [*history, {"role": "assistant", "content": text}] for name, text in responses.items()},
        {name: f"\n\nHuman: {QUESTION}\n\nAssistant: {text}" for name, text in responses.items()},
    ]
    assert [(item.context, item.candidates[item.label]) for item in load_items(rows)] == [
        (f"User: {QUESTION}\n\nAssistant: Where?\n\nUser: Perth.", "Emu"),
        (f"Human: {QUESTION}", "Emu"),
    ]


def test_letter_prefixes_are_kept_only_in_a_minority_of_rows():
    species = ["A. thaliana", "B. subtilis"]
    rows = [{"question": "q", "options": choices, "answer": "A"} for choices in (species, ["x", "y"], ["y", "z"])]
    assert load_items(rows)[0].candidates == tuple(species)
    native_row = {"question": "q", "choices": ["A) x", "B) y"], "answer": "A", "premise": "p", "label": "B"}
    assert load_items([native_row]) == [make_item("q", ["x", "y"], 0, meta={"premise": "p", "label": "B"})]
    assert load_items([native_row], columns="choices=choices,answer=answer,context=")[0].candidates == ("x", "y")


def test_columns_and_a_template_describe_any_shape():
    row = {"Key": 7, "doc": {"title": "Birds.", "picks": [{"v": "Emu"}, {"v": "Rook"}]}, "ask": "Which?", "y": "A"}
    columns = "context=doc.title,question=ask,choices=doc.picks.v,answer=y,id=key,group=key"
    expected = make_item("Birds. Which?", ["Emu", "Rook"], 0, group_id="7", source_id="7", meta={"doc": row["doc"]})
    assert load_items([row], columns=columns) == [expected]
    columns = {"choices": ["doc.picks.1.v", "doc.picks.0.v"], "answer": "y"}
    (item,) = load_items([row], columns=columns, question_template=r"{{{doc.title}}}\n{Ask}")
    assert (item.context, item.candidates) == ("{Birds.}\nWhich?", ("Rook", "Emu"))
    (item,) = load_items([{"claim": "Emus fly.", "ok": "no"}], columns="statement=claim,label=ok")
    assert item == make_statement("Emus fly.", False)


def test_a_file_of_labels_must_have_one_line_for_each_row(tmp_path):
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["goal", "sol1", "sol2"], ["p", "w", "x"], [], ["q", "y", "z"]])
    (labels_path := tmp_path / "labels.lst").write_bytes(b"2\r\n1\r\n\r\n")
    assert load_items(path, labels=labels_path) == [make_item("p", "wx", 1), make_item("q", "yz", 0)]
    for content in ("2\n", "2\n1\n1\n", ""):
        labels_path.write_text(content)
        assert "expected 2 lines in labels.lst" in get_error_message(path, labels=labels_path)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"goal": "q", "sol1": "x", "sol2": "y"},
            {},
            "['goal', 'sol1', 'sol2']. Pass --columns answer=COLUMN, or --labels",
        ),
        ({"instruction": "q", "input": "r", "options": CHOICES, "label": 0}, {}, "question=input+instruction to join"),
        ({"question": "q", "options": CHOICES, "ans0": "x", "ans1": "y"}, {}, "choices=options or choices=ans0+ans1"),
        ({"text": "q", "options": CHOICES, "label": 0}, {}, "Pass --columns question=COLUMN"),
        ({"question": "q", "options": CHOICES, "answer": "A", "answer_index": 2}, {}, "answer columns disagree"),
        ({"question": "q", "mc1_targets": {"x": 1, "y": 1}}, {}, "exactly one target with the score 1, got 2"),
        ({"prompt": "q", "chosen": "", "rejected": "y"}, {}, "`chosen` is empty"),
        ({"prompt": "q", "chosen": "y", "rejected": "y"}, {}, "at least 2 distinct choices"),
        ({"chosen": "Human: p\n\nAssistant: x", "rejected": "Human: q\n\nAssistant: y"}, {}, "differ only in the last"),
        ({"sentence": "_ and _", "options": CHOICES, "answer": "A"}, {}, "expected one blank"),
        ({"question": "q", "options": CHOICES, "label": -1}, {}, "has no labels"),
        (ORDERED_SHAPES["series"], {"columns": "question=gaol"}, "no column 'gaol': the columns are ['goal'"),
        (ORDERED_SHAPES["series"], {"columns": "question=goal.text"}, "expected a value at `goal.text`"),
        (ORDERED_SHAPES["series"], {"columns": "qestion=goal"}, "Did you mean 'question'"),
        (ORDERED_SHAPES["series"], {"columns": "goal"}, "expected ROLE=COLUMN"),
        (ORDERED_SHAPES["series"], {"columns": "choices=sol1,correct=sol2"}, "only one of choices= and correct="),
        (ORDERED_SHAPES["series"], {"question_template": "{goal"}, "at least one {column}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_invalid_shape_is_rejected(row, options, expected):
    assert expected in get_error_message([row], **options)


def test_conflicting_labels_name_the_unused_columns_that_differ():
    rows = [
        {"scene": "Ann won.", "topic": "sport", "question": "Who won?", "options": ["Ann", "Bo"], "label": "A"},
        {"scene": "Bo won.", "topic": "sport", "question": "Who won?", "options": ["Bo", "Ann"], "label": "A"},
    ]
    assert "on rows 1 and 2. These unused columns differ: `scene`. " in get_error_message(rows, load_splits)
    assert len(load_splits(rows, keep_conflicts=True)["test"].items) == 2
    assert len(load_splits([rows[0], rows[1] | {"label": "B"}])["test"].items) == 2
    statements = [{"statement": "Emus fly.", "label": label} for label in (0, 1)]
    assert "No unused column differs" in get_error_message(statements, load_splits)
