import csv
import datetime
import hashlib
import json
import os
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsplat.data.items import MAX_CHOICES, MAX_TEXT_CHARACTERS, make_item
from tsplat.data.userfiles import MAX_FILE_BYTES, ItemReader, ReadOptions, load_splits, read_items, records
from tsplat.errors import TsplatError

SUFFIXES = ["jsonl", "csv", "parquet"]
EXPECTED = [
    make_item("Capital of France?", ["Paris", "Rome", "Zürich"], 0, source_id="q1", meta={"topic_area": "maps"}),
    make_item('Say "hi",\nthen?', ["a, b", "c; d"], 1, source_id="007"),
]
CLEAN_CSV = (
    "id,question,A,B,C,answer,topic_area\n"
    "q1,Capital of France?,Paris,Rome,Zürich,A,maps\n"
    '007,"Say ""hi"",\nthen?","a, b","c; d",,B,\n'
)


def encode_cell(cell):
    return json.dumps(cell) if isinstance(cell, list) else cell


def save_rows(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows({name: encode_cell(cell) for name, cell in row.items()} for row in rows)
    return path


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, suffix="csv"):
        path = tmp_path / f"mine.{suffix}"
        if isinstance(content, list):
            return save_rows(path, content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def load_items(path, **options):
    return [row.item for row in read_items(path, **options)]


def read_correct_answers(path, **options):
    return [item.candidates[item.label] for item in load_items(path, **options)]


def get_error_message(path, read=read_items, **options):
    with pytest.raises(TsplatError) as error_info:
        read(path, **options)
    return str(error_info.value)


def make_questions(answers, choices=("x", "y", "z")):
    return [
        {"question": f"q{index}", "choices": list(choices), "answer": answer} for index, answer in enumerate(answers)
    ]


def replace_separator(separator):
    return CLEAN_CSV.replace(",", separator).replace(f"a{separator} b", "a, b").replace(f"{separator}\nthen", ",\nthen")


def edit_rows(edit):
    return "".join(edit(row).replace("\0", "\n") + "\n" for row in CLEAN_CSV.replace("\nthen", "\0then").splitlines())


CSV_FORMS = {
    "clean": CLEAN_CSV,
    "semicolons": replace_separator(";"),
    "tabs": replace_separator("\t"),
    "pipes": replace_separator("|"),
    "separator hint": "sep=;\n" + replace_separator(";"),
    "padded": replace_separator(" , "),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "windows": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.rstrip(),
    "title": 'Question, "answers and more\nQuiz,,,,,,\n\n' + CLEAN_CSV,
    "empty rows": edit_rows(lambda row: row + "\n\n,,,,,,\n  "),
    "trailing columns": edit_rows(lambda row: row + ",,"),
    "short rows": edit_rows(lambda row: row.rstrip(",")),
    "row numbers": edit_rows(lambda row: ("," if row.startswith("id") else "5,") + row),
    "header spelling": CLEAN_CSV.replace(CLEAN_CSV.split()[0], " ID,Question ,a,b,c,ANSWER,Topic Area"),
    "numbered": CLEAN_CSV.replace("A,B,C", "Choice 1,choice_2,CHOICE3"),
    "from zero": CLEAN_CSV.replace("A,B,C", "option_0,option_1,option_2"),
    "header again": CLEAN_CSV.replace("007", CLEAN_CSV.split()[0] + "\n007"),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv_variants_give_the_same_items(write_file, form):
    assert load_items(write_file(CSV_FORMS[form])) == EXPECTED


@pytest.mark.parametrize("suffix", [*SUFFIXES, "tsv"])
def test_unnormalized_rows_in_every_format(write_file, suffix):
    names = ["ID", " Question", "Choice 2", "Choice 1", "Choice 3", "Answer ", "Topic area"]
    rows = [
        ["q1", " Capital of France? ", "Rome", "Paris\xa0", "Zürich", " a", "maps "],
        [None] * 7,
        ["007", 'Say "hi",\r\nthen?', "c; d", "a, b", None, "(B)", ""],
    ]
    assert load_items(write_file([dict(zip(names, row, strict=True)) for row in rows], suffix)) == EXPECTED


def test_jsonl_files_from_windows_can_be_concatenated(write_file):
    line = "\ufeff" + json.dumps(make_questions(["y"])[0]) + "\r\n\r\n"
    assert [(row.line, row.item.label) for row in read_items(write_file(line * 2, "jsonl"))] == [(1, 1), (3, 1)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["it\'s", "a, b"]', ("it's", "a, b")),
        ("[\"it's\", 'a\\nb',]", ("it's", "a\nb")),
        ("['a b' 'c'\n 'd']", ("a b", "c", "d")),
        ("('a', 'b')", ("a", "b")),
        ("[1.50, 2, true]", ("1.50", "2", "true")),
        ("[True, False]", ("true", "false")),
    ],
)
def test_a_list_in_a_cell_is_parsed(write_file, cell, expected):
    assert load_items(write_file([{"question": "q", "choices": cell, "answer": "B"}]))[0].candidates == expected


@pytest.mark.parametrize("cell", ["a, b", "[New York, Rome]", "['a' 'b', 'c']", "[1,000, 2,000]", "{'A': 'x' 'y'}"])
def test_an_ambiguous_list_is_rejected(write_file, cell):
    assert "line 2: expected `choices` to be a list" in get_error_message(
        write_file([{"question": "q", "choices": cell, "answer": "A"}])
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_numeric_and_boolean_cells_are_converted_to_text(write_file, suffix):
    (item,) = load_items(write_file(make_questions([12.0], [0.5, 12]), suffix))
    assert (item.candidates, item.label) == (("0.5", "12"), 1)
    assert read_correct_answers(write_file(make_questions([False, True], [True, False]), suffix)) == ["false", "true"]
    assert read_correct_answers(write_file(make_questions([0.0, 1.0]), suffix)) == ["x", "y"]
    assert "expected `answer` to be" in get_error_message(write_file(make_questions([True]), suffix))


def test_parquet_types_are_converted(tmp_path):
    columns = {
        "question": [b"q"],
        "choices": pa.array([[0.1, 0.2]], pa.list_(pa.float32())),
        "answer": pa.array(["B"]).dictionary_encode(),
        "id": [7.0],
        "seen": pa.array([1], pa.timestamp("ns")),
        "more": [{"day": datetime.date(2024, 2, 1), "scores": [1.5, float("nan")]}],
        "__index_level_0__": [3],
    }
    pq.write_table(pa.table(columns), tmp_path / "mine.parquet")
    meta = {"seen": "1970-01-01 00:00:00.000000001", "more": {"day": "2024-02-01", "scores": [1.5, None]}}
    assert load_items(tmp_path / "mine.parquet") == [make_item("q", ["0.1", "0.2"], 1, source_id="7", meta=meta)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_null_like_strings_stay_strings(write_file, suffix):
    words = ("None", "N/A", "null", "007", "NaN")
    rows = [{"question": word, **dict(zip("ABCDE", words, strict=True)), "answer": word} for word in words]
    assert load_items(write_file(rows, suffix)) == [make_item(word, words, label) for label, word in enumerate(words)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_repeated_choices_are_merged_and_counted(write_file, suffix):
    (row,) = read_items(write_file(make_questions([1], ["cat", "cat ", "dog"]), suffix))
    assert (row.item.candidates, row.item.label, row.item.merged_count) == (("cat", "dog"), 0, 1)
    assert row.candidate_indices == [0, 0, 1]


@pytest.mark.parametrize(
    ("answers", "choices", "expected"),
    [
        ([0, 2], "xyz", "xz"),
        ([1, 3], "xyz", "xz"),
        (["0.00E+00", "2,0"], "xyz", "xz"),
        (["b", "C."], "xyz", "yz"),
        (["Y", "z"], "xyz", "yz"),
        (["a", "A"], "aA", None),
        (["A", "B"], "ABC", "AB"),
        ([7, 1], "371", "71"),
        ([1, 2], "xyz", None),
        ([0, 1], "10", None),
        (["A", "B"], "BA", None),
    ],
)
def test_the_answer_column_has_one_encoding_or_is_rejected(write_file, answers, choices, expected):
    path = write_file(make_questions(answers, choices))
    if expected:
        assert "".join(read_correct_answers(path)) == expected
    else:
        assert "is ambiguous" in get_error_message(path)


def test_an_ambiguous_answer_shows_a_row_and_the_option_resolves_it(write_file):
    path = write_file(make_questions([1], "231"))
    message = get_error_message(path)
    assert "On line 2 it is '1', and the choices are ['2', '3', '1']" in message
    for encoding, expected in {"index0": "3", "index1": "2", "text": "1"}.items():
        assert any(f"--answer-as {encoding}" in line and line.endswith(repr(expected)) for line in message.split("\n"))
        assert read_correct_answers(path, answer_as=encoding) == [expected]


def test_a_coincidental_text_match_does_not_change_the_encoding(write_file):
    assert read_correct_answers(write_file(make_questions([0, 1, 2]) + make_questions([1], "135"))) == [
        "x",
        "y",
        "z",
        "3",
    ]


def test_a_typo_does_not_change_the_encoding_from_text_to_indices(write_file):
    assert "--answer-as text" in get_error_message(
        write_file(make_questions([1, 2, 3], "312") + make_questions([3], "812"))
    )


def test_rows_with_another_encoding_are_invalid(write_file):
    assert "line 4: expected `answer` to be a choice's letter" in get_error_message(
        write_file(make_questions(["A", "B", "z"]))
    )
    assert "line 4: expected `answer` to be a 0-based index" in get_error_message(write_file(make_questions([0, 0, 3])))


def test_an_empty_choice_column_requires_an_explicit_encoding(write_file):
    path = write_file("question,A,B,C,D,answer\nq,x,,y,z,C\n")
    assert "--answer-as letter" in get_error_message(path)
    assert load_items(path, answer_as="letter") == [make_item("q", "xyz", 1)]
    assert read_items(path, labelled=False)[0].candidate_indices == [0, None, 1, 2]
    assert "line 2: expected `answer` to be" in get_error_message(
        write_file("question,A,B,C,answer\nq,x,,y,B\n"), answer_as="letter"
    )


@pytest.mark.parametrize(
    ("suffix", "unit", "first"), [("jsonl", "line", 51), ("csv", "line", 52), ("parquet", "row", 51)]
)
def test_one_error_lists_every_invalid_row(write_file, suffix, unit, first):
    rows = (
        make_questions(["A"] * 50)
        + make_questions(["A"], [])
        + make_questions(["B"], ["", "x"])
        + make_questions(["", "F", "G"])
    )
    message = get_error_message(write_file(rows, suffix))
    assert "5 bad rows" in message
    assert f"{unit} {first}: expected at least 2 distinct choices" in message
    assert f"{unit} {first + 1}: choice 1 is empty" in message
    assert f"{unit} {first + 2}: `answer` is empty" in message
    assert f"{unit}s {first + 3}-{first + 4}: expected `answer` to be" in message


def test_many_invalid_rows_give_a_short_message(write_file):
    assert len(message := get_error_message(write_file(make_questions(f"no {index}" for index in range(3000))))) < 300
    assert "lines 2-3001:" in message
    assert "2000 and 500 more:" in get_error_message(write_file(make_questions(["", "A"] * 1500)))


@pytest.mark.parametrize(
    ("content", "suffix", "expected"),
    [
        (CLEAN_CSV + "q3,One, two?,x,y,z,A,maps\n", "csv", "line 5: a cell has no column name"),
        (CLEAN_CSV + 'q3,"Hi" he said,x,y,z,A,\n', "csv", "line 5: a cell opens with a quotation mark"),
        (CLEAN_CSV + 'q3,q,x,y,z,A,"open\nq4,q,x,y,z,A,\n', "csv", "line 5: a cell opens with a quotation mark"),
        (CLEAN_CSV + "q3,,x,y,z,A,\n", "csv", "line 5: `question` is empty"),
        ("q0,q,x,y,z,A,\n" + CLEAN_CSV, "csv", "line 1: a data row precedes the header"),
        (CLEAN_CSV.replace("answer", "verdict"), "csv", "no `answer` column: the columns are ['id', 'question'"),
        (CLEAN_CSV.replace("topic_area", "Answer"), "csv", "same name: 'answer'"),
        (CLEAN_CSV.replace("topic_area", "choices"), "csv", "defined more than once"),
        (CLEAN_CSV.replace("A,B,C", "A,B,D"), "csv", "holds no choice: 'D'"),
        ("q,x,y,0\n", "csv", "no header"),
        ("", "csv", "It is empty"),
        ("question,A,B,answer\n", "csv", "no items"),
        ('\n{"question": \n', "jsonl", "line 2: invalid JSON"),
        ('[\n{"question": "q"}\n', "json", "not valid JSON"),
        ("[1, 2]\n", "jsonl", "line 1: expected a JSON object"),
        ('{"answer": 0, "answer": 1}', "jsonl", "line 1: expected unique keys"),
        ('{"question": "\\ud83d"}', "jsonl", "line 1: expected valid Unicode"),
        ('{"question": "q", "choices": [["x"], "y"], "answer": 0}', "jsonl", "expected a string"),
        (CLEAN_CSV, "parquet", "cannot be read as Parquet"),
        (CLEAN_CSV, "xlsx", "cannot be read as an Excel workbook"),
        (CLEAN_CSV, "pdf", "must be JSON, CSV, Parquet or Excel"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_errors_name_their_cause(write_file, content, suffix, expected):
    assert expected in get_error_message(write_file(content, suffix))


def test_size_limits_are_enforced(write_file, monkeypatch):
    longest_text = "x" * MAX_TEXT_CHARACTERS
    assert read_correct_answers(write_file(make_questions(["A"], [longest_text, longest_text.upper()]))) == [
        longest_text
    ]
    assert "at most 100,000 characters" in get_error_message(
        write_file(make_questions(["A"], [longest_text + "x", "y"]))
    )
    assert "at most 100 choices" in get_error_message(write_file(make_questions(["A"], range(MAX_CHOICES + 1))))
    os.truncate(sparse_path := write_file(CLEAN_CSV), MAX_FILE_BYTES + 1)
    assert "limit is 2 GiB" in get_error_message(sparse_path)
    os.truncate(sparse_path, 21_000_000)
    assert "line 5, exceeds the limit" in get_error_message(sparse_path)
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 50_000)
    assert "uncompressed" in get_error_message(write_file(make_questions(["A"], [longest_text, "y"]), "parquet"))


def test_unlabelled_rows_need_no_answer(write_file):
    assert load_items(write_file("question,A,B\nq,x,y\n"), labelled=False) == [make_item("q", "xy", 0)]


def test_a_completion_keeps_newlines_at_the_boundary(write_file):
    rows = [
        {"question": "def f():\n", "choices": ["    return", "    pass "], "answer": "pass"},
        {"question": "She ran ", "choices": [" home", " off"], "answer": "home"},
    ]
    assert load_items(write_file(rows), completion=True) == [
        make_item("def f():\n", ["    return", "    pass"], 1, completion=True),
        make_item("She ran", ["home", "off"], 0, completion=True),
    ]


def load_split_sizes(path, **options):
    return {name: len(split.items) for name, split in load_splits(path, **options).items()}


def test_the_split_option_sets_split_sizes(write_file):
    path = write_file(make_questions(["A"] * 100))
    source = load_splits(path)["test"].source
    assert (source.location, source.n_rows) == ("mine.csv", 100)
    assert source.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert load_split_sizes(path, split="train") == {"train": 100}
    assert load_split_sizes(path, split="80/10/10") == {"train": 80, "val": 10, "test": 10}
    assert (
        load_split_sizes(path, split="80/20") == load_split_sizes(path, split="0.8/0/0.2") == {"train": 80, "test": 20}
    )
    for split in ("all", "80", "0/0", "1/1/1/1", "-1/2"):
        assert "80/10/10" in get_error_message(path, load_splits, split=split)


def test_a_ratio_keeps_groups_together(write_file):
    path = write_file([row | {"Source Page": index // 5} for index, row in enumerate(make_questions(["A"] * 100))])
    splits = load_splits(path, split="50/50", reader=ItemReader(ReadOptions(group_by="source page")))
    train_groups, test_groups = ({item.group_id for item in split.items} for split in splits.values())
    assert len(train_groups) == len(test_groups) == 10 and train_groups.isdisjoint(test_groups)
    assert "['source_page']" in get_error_message(path, group_by="page")


def test_the_split_column_assigns_rows_to_splits(write_file):
    def write_split_rows(*names):
        return write_file([row | {"split": name} for row, name in zip(make_questions("AAAA"), names, strict=False)])

    assert load_split_sizes(write_split_rows("Train", "dev", "validation", "test")) == {
        "train": 1,
        "val": 2,
        "test": 1,
    }
    assert load_split_sizes(write_split_rows("valid", "val"), split="val") == {"val": 2}
    assert load_split_sizes(write_split_rows("", "")) == {"test": 2}
    assert "lines 3-4: expected `split` to be" in get_error_message(write_split_rows("train", "", "holdout"))
    assert "contradicts" in get_error_message(write_split_rows("train", "test"), load_splits, split="train")
    assert "contradicts" in get_error_message(write_split_rows("train", "train"), load_splits, split="80/20")


SPECIAL_STRINGS = st.sampled_from([*",;|\t\n\"'\\[] \ufeff\u2028\0", "None", "007", "1.0", "A", "question", "answer"])
TEXTS = (
    st.lists(SPECIAL_STRINGS | st.characters(codec="utf-8", exclude_characters="\r"), min_size=1, max_size=6)
    .map(lambda parts: "".join(parts).strip())
    .filter(bool)
)


@st.composite
def draw_item(draw):
    choices = draw(st.lists(TEXTS, min_size=2, max_size=5, unique=True))
    item = make_item(draw(TEXTS), choices, draw(st.integers(0, len(choices) - 1)))
    return replace(item, source_id=draw(st.none() | TEXTS), meta=draw(st.dictionaries(st.just("note"), TEXTS)))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(draw_item(), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from(["index0", "index1", "letter", "text"]),
)
def test_any_item_round_trips_through_each_format(tmp_path_factory, generated_items, as_list, encoding):
    rows = []
    for item in generated_items:
        label = item.label
        answers = {"index0": label, "index1": label + 1, "letter": "ABCDE"[label], "text": item.candidates[label]}
        choices = {"choices": list(item.candidates)} if as_list else dict(zip("ABCDE", item.candidates, strict=False))
        rows.append(
            {"id": item.source_id, "question": item.context, "answer": answers[encoding], **choices, **item.meta}
        )
    for suffix in [*SUFFIXES, "tsv"]:
        assert (
            load_items(save_rows(tmp_path_factory.getbasetemp() / f"any.{suffix}", rows), answer_as=encoding)
            == generated_items
        )


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("column", ["context", "Passage"])
def test_the_context_column_precedes_the_question(write_file, suffix, column):
    cells = [(" Ann ran. \n", "Who won?"), ("Bo ran.", " Who won?"), (None, "Who won?"), ("The winner was", "")]
    rows = [{"question": question, column: text, "choices": ["Ann", "Bo"], "answer": "A"} for text, question in cells]
    actual = load_items(write_file(rows, suffix), group_by=column)
    assert [item.context for item in actual] == ["Ann ran. Who won?", "Bo ran. Who won?", "Who won?", "The winner was"]
    assert [item.group_id for item in actual] == ["Ann ran.", "Bo ran.", None, "The winner was"]
    assert not any(item.meta for item in actual)


def test_the_context_column_precedes_a_statement(write_file):
    actual = load_items(write_file("context,statement,label\nAnn won.,Bo lost.,1\nBo won.,Bo lost.,0\n"))
    assert [(item.context, *item.candidates) for item in actual] == [("Ann won.", "Bo lost."), ("Bo won.", "Bo lost.")]


def test_an_ambiguous_context_is_rejected(write_file):
    assert "`context` and `passage`" in get_error_message(
        write_file("context,passage,question,A,B,answer\nc,p,q,x,y,A\n")
    )
    assert "`context` is not a string" in get_error_message(
        write_file([make_questions("A")[0] | {"context": ["a", "b"]}], "jsonl")
    )


@pytest.mark.parametrize(
    ("header", "column"),
    [
        ("A,B,C,Option D", "Option D"),
        ("A,B,Option C,Option D", "Option C"),
        ("Option A,B,C,D", "Option A"),
        ("A,B,Choice C,D", "Choice C"),
        ("Option A,Option B,Option C,D", "D"),
        ("choice_1,choice_2,choice_3,option_4", "option_4"),
        ("choice_0,choice_1,choice_2,option_3", "option_3"),
        ("choice_0,choice_1,choice_2,D", "D"),
        ("A,B,C,4", "4"),
        ("A,B,C,Answer D", "Answer D"),
        ("A,B,C,Option: (D)", "Option: (D)"),
        ("A,B,C,D text", "D text"),
    ],
)
def test_a_choice_header_in_another_style_is_named(write_file, header, column):
    assert f"holds no choice: {column!r}" in get_error_message(write_file(f"question,{header},answer\nq,w,x,y,z,w\n"))
