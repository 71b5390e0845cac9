"""Rows of labelled answers and of steps: their items, splits and errors."""

import json

import pytest

import tsplat
from benchmark_files import encode_jsonl, write_files
from tsplat.data.benchmarks import load_benchmark
from tsplat.data.benchmarks.question_sets import load_question_set
from tsplat.data.datasets import Datasets
from tsplat.data.items import LabelledAnswer, make_answer_item, make_item
from tsplat.data.splits import find_overlap
from tsplat.data.userfiles import ItemReader, ReadOptions, load_splits, read_items
from tsplat.errors import TsplatError

ANSWERS = [("Sky?", "blue", 1), ("Sun?", "cold", 0), ("Sky?", "green", 0), ("Sky?", " blue ", 1), ("Sky?", "azure", 1)]


def make_rows(names, values):
    return [dict(zip(names.split(","), row, strict=True)) for row in values]


def load_items(rows, keep_conflicts=False, **options):
    return load_splits(rows, reader=ItemReader(ReadOptions(**options)), keep_conflicts=keep_conflicts)["test"].items


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("question,answer,label", None),
        ("prompt,response,is_correct", None),
        ("q,text,ok", "question=q,answer=text,label=ok"),
        ("question,text,label", "answer=text"),
        ("question,answer,ok", "label=ok"),
    ],
)
def test_rows_of_one_question_form_one_item(names, columns):
    sky, sun = load_items(make_rows(names, ANSWERS), columns=columns)
    assert (sky.candidates, sky.labels, sky.samples) == (("blue", "green", "azure"), (True, False, True), (0, 1, 0, 2))
    assert (sun.context, sun.labels, sun.label, sky.sample_counts) == ("Sun?", (False,), -1, [2, 1, 1])


@pytest.mark.parametrize("no_error", [-1, None, "", "NA", "\u22121.0E+00"])
@pytest.mark.parametrize("name", ["first_error", "mistake_index"])
def test_steps_keep_their_boundaries(name, no_error):
    rows = make_rows(f"question,steps,answer,{name}", [("Q", ["a\nb ", "c"], "9", 1.0), ("Q", "['d']", "8", no_error)])
    (item,) = load_items(rows)
    assert (item.get_steps(0), item.get_steps(1), item.first_errors) == (["a\nb", "c"], ["d"], (1, -1))
    assert (item.labels, item.meta) == ((False, True), {"answer": ["9", "8"]})
    (other_item,) = load_items([rows[0] | {"steps": ["a", "b\nc"]}, rows[1]])
    assert other_item.candidates == item.candidates and other_item.id != item.id


@pytest.mark.parametrize(
    ("names", "values", "message"),
    [
        ("question,steps,first_error", [("Q", ["a", "b"], 2)], "first_error from 0 to 1"),
        ("question,steps,first_error", [("Q", ["a", "b"], True)], "a step's index from 0"),
        ("question,steps,first_error", [("Q", "a. b.", 0)], "`steps` to be a list"),
        ("question,steps,first_error", [("Q", ["a", " "], 0)], "step at index 1 is empty"),
        ("question,steps,first_error", [("Q", ["a", "b"], 0), ("Q", ["a", "b"], 1)], "conflicting labels"),
        ("question,steps,label", [("Q", ["a", "b"], 0), ("R", ["a", "b"], 1)], "first_error=label"),
        ("question,steps,label", [("Q", ["a", "b"], -1), ("R", ["a", "b"], 1)], "first_error=label"),
        ("question,steps", [("Q", ["a"])], "no `first_error` column"),
        ("question,answer,label", [("Q", "yes", 0.7)], "expected `label` to be 1, 0"),
        ("question,answer,label", [("Q", "", 1)], "`answer` is empty"),
        ("question,answer,label", [("Q", "yes", 1), ("Q", "yes", 0)], "conflicting labels"),
        ("question,answer,response,label", [("Q", "gold", "mine", 1)], "could each be the answer"),
        ("question,x1,x2,answer,label", [("Q", "u", "v", "B", 1)], "every answer is a letter"),
    ],
)
def test_invalid_or_ambiguous_rows_are_refused(names, values, message):
    with pytest.raises(TsplatError, match=message):
        load_items(make_rows(names, values))


def test_conflicting_labels_can_be_kept():
    (item,) = load_items(make_rows("question,answer,label", [("Q", "yes", 1), ("Q", "yes", 0)]), keep_conflicts=True)
    assert (item.candidates, item.labels) == (("yes", "yes"), (True, False))


def test_splits_and_leak_checks_go_by_question(workspace):
    rows = make_rows("question,answer,label", [(f"Q{index % 30}?", f"a{index}", index // 30) for index in range(60)])
    tsplat.ingest(workspace, rows, name="mine", split="60/20/20")
    assert workspace.sql("SELECT DISTINCT samples FROM items").to_pylist() == [{"samples": [0, 1]}]
    test_items = Datasets(workspace.catalog).load_subset("mine", "test").items
    assert test_items[0] in load_items(rows)

    other_rows = [row | {"question": row["question"].lower(), "answer": row["answer"] + "!x"} for row in rows]
    result = tsplat.ingest(workspace, other_rows, name="other", split="train", exclude=["mine"])
    assert sum(record.n_items for record in result.splits) == 30 - len(test_items)
    result = tsplat.ingest(workspace, other_rows, name="mine", split="train")
    assert [record.n_leaked for record in result.splits if record.split == "train"] == [12]

    answers, choices = make_answer_item("Sky?", [LabelledAnswer("red", False)]), make_item("sky", ["blue", "gray"], 0)
    assert find_overlap([answers], [test_items[0], choices]) == find_overlap([choices], [test_items[0], answers]) == [1]


def test_a_changed_label_changes_the_version_but_no_id(workspace):
    rows = make_rows("question,answer,label", ANSWERS)
    states = []
    for last_label in (1, 0):
        (record,) = tsplat.ingest(workspace, [*rows[:-1], rows[-1] | {"label": last_label}], name="mine").splits
        states.append((record.version, workspace.sql("SELECT item_id FROM items ORDER BY ALL").to_pylist()))
    assert states[0][0] != states[1][0] and states[0][1] == states[1][1]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("Paris", ("Paris",)), (["a", "b", "a"], ("a", "b")), ("['a']", ("a",)), ("(3, 4)", ("(3, 4)",)), (18, ("18",))],
)
def test_references_are_a_text_or_a_list(cell, expected):
    (row,) = read_items([{"question": "Q", "answer": cell}], reads_references=True)
    assert row.item.candidates == expected


def test_built_in_sets_have_their_published_counts(shared_data):
    items = load_benchmark("processbench-gsm8k", shared_data).splits["test"].items
    labels = [item.labels[index] for item in items for index in item.samples]
    assert (len(items), len(labels), sum(labels)) == (375, 400, 193)
    splits = load_benchmark("gsm8k-solutions", shared_data).splits
    labels = [item.labels[index] for split in splits.values() for item in split.items for index in item.samples]
    assert (list(splits), len(labels), sum(labels)) == (["train", "val", "test"], 5_276, 2_001)
    assert len(load_question_set("nq-open", shared_data).items) == 3_610
    assert load_question_set("gsm8k", shared_data).items[0].candidates == ("18",)


def test_built_in_sets_read_their_publishers_layouts(tmp_path):
    solutions = [
        {"id": f"s{label}", "generator": "m", "problem": "Sum?", "steps": ["a", "b"][: label + 2], "label": label}
        for label in (-1, 1)
    ]
    files = {
        "processbench/math.json": json.dumps(solutions).encode(),
        "gsm8k/train.jsonl": encode_jsonl([{"question": "Sum?", "answer": "1 + 2 = 3\n#### 3"}]),
        "nq-open/NQ-open.dev.jsonl": encode_jsonl([{"question": "who", "answer": ["Ada", "Lovelace"]}]),
    }
    write_files(tmp_path, files)
    (item,) = load_benchmark("processbench-math", tmp_path).splits["test"].items
    assert (item.candidates, item.first_errors, item.labels) == (("a\n", "a\nb\n"), (-1, 1), (True, False))
    references = [load_question_set(name, tmp_path).items[0].candidates for name in ("gsm8k-train", "nq-open")]
    assert references == [("3",), ("Ada", "Lovelace")]
