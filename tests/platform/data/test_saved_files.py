"""The same rows give the same items in every container, compression and text encoding."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest

from tsplat.data.items import make_item
from tsplat.data.userfiles import load_splits, read_items, records
from tsplat.errors import TsplatError

TABLE = [
    ["question", "A", "B", "answer"],
    ["Where is the café?", "Zürich", "€5, “cheap”", "A"],
    ["Which is\na code?", "None", "007", "B"],
]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]
EXPECTED = [make_item(row["question"], [row["A"], row["B"]], "AB".index(row["answer"])) for row in ROWS]


def format_csv(table, separator=","):
    csv.writer(buffer := io.StringIO(), delimiter=separator).writerows(table)
    return buffer.getvalue()


def encode_workbook(**tables):
    workbook = openpyxl.Workbook()
    for title, table in tables.items():
        worksheet = workbook.create_sheet(title)
        for row in table:
            worksheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "minified.json": json.dumps(ROWS).encode(),
    "document.json": json.dumps({"name": "x", "authors": [{"name": "y"}], "data": {"examples": ROWS}}).encode(),
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "pandas-columns.json": pd.DataFrame(ROWS).to_json().encode(),
    "column-lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")).encode(),
    "rows[1].jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "rows.csv.bz2": bz2.compress(format_csv(TABLE).encode()),
    "ROWS.JSON.XZ": lzma.compress(json.dumps(ROWS).encode()),
    "rows.parquet.gz": gzip.compress(pd.DataFrame(ROWS).to_parquet()),
    "utf-16.txt": format_csv(TABLE, "\t").encode("utf-16"),
    "utf-16-be.jsonl": ("\ufeff" + JSON_LINES).encode("utf-16-be"),
    "windows-1252.csv": format_csv(TABLE, ";").encode("cp1252"),
    "no-header.csv": format_csv(TABLE[1:]).encode(),
    "no-header.tsv": format_csv(TABLE[1:], "\t").encode(),
    "no-header-title.csv": ("sep=;\nQuiz;;;\n\n" + format_csv(TABLE[1:], ";")).encode(),
    "fenced.csv": f"```csv\n{format_csv(TABLE)}```\n".encode(),
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```".encode(),
    "rows.xlsx": encode_workbook(notes=[["Read me"]], quiz=[["Quiz"], [], *TABLE]),
    "no-header.xlsx": encode_workbook(quiz=TABLE[1:]),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def load_items(source, **options):
    return [row.item for row in read_items(source, **options)]


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_same_items(write_file, name):
    assert load_items(write_file(name, FILES[name])) == EXPECTED


@pytest.mark.parametrize("name", ["array.json", "utf-16-be.jsonl", "windows-1252.csv", "no-header.tsv"])
def test_standard_input_takes_json_or_csv(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(FILES[name])))
    assert load_items("-") == EXPECTED


def test_a_documents_keys_give_ids_or_splits(write_file):
    path = write_file("rows.json", json.dumps({"train": ROWS[:1], "dev": ROWS[1:]}))
    assert {name: split.items for name, split in load_splits(path).items()} == {
        "train": EXPECTED[:1],
        "val": EXPECTED[1:],
    }
    path = write_file("rows.json", json.dumps({"q1": ROWS[0], "q2": ROWS[1]}))
    assert [(item.source_id, item.id) for item in load_items(path)] == [("q1", EXPECTED[0].id), ("q2", EXPECTED[1].id)]


def test_options_select_an_encoding_a_worksheet_and_numbered_columns(write_file):
    path = write_file("rows.csv", "question,A,B,answer\nКто?,да,нет,B\n".encode("cp1251"))  # noqa: RUF001
    assert load_items(path, encoding="cp1251") == [make_item("Кто?", ["да", "нет"], 1)]
    path = write_file("rows.xlsx", encode_workbook(first=TABLE[:2], second=TABLE))
    assert load_items(path, sheet="second") == EXPECTED
    path = write_file("rows.csv", "q7,1,Is it so?,yes,no\n")
    expected = make_item("Is it so?", ["yes", "no"], 0, source_id="q7")
    assert load_items(path, columns="id=1,answer=2,question=3,choices=4+5", answer_as="index1") == [expected]


def test_a_worksheets_numbers_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "A", "B", "C", "D", "answer"])
    workbook.active.append(["q", 0.07, 0.1 + 0.2, 12.0, True, "A"])
    workbook.active["B2"].number_format = "0%"
    workbook.save(tmp_path / "rows.xlsx")
    assert load_items(tmp_path / "rows.xlsx")[0].candidates == ("7%", "0.3", "12", "true")


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("rows.jsonl.gz", FILES["rows[1].jsonl.gz"][:-20], {}, "cannot be read"),
        ("rows.jsonl.gz", JSON_LINES, {}, "cannot be read"),
        ("rows.csv", FILES["windows-1252.csv"], {"encoding": "utf-8"}, "is not utf-8 text"),
        ("rows.csv", "question,A,B,answer\ncafé,x,y,A\n".encode() + b"caf\xe9,x,z,A\n", {}, "Pass its --encoding"),
        ("rows.csv", "question,A,B,answer\nГород,x,y,A\n".encode("cp1251"), {}, "Pass its --encoding"),  # noqa: RUF001
        ("rows.csv", FILES["windows-1252.csv"] + b"\x81", {}, "Pass its --encoding"),
        ("rows.csv", FILES["windows-1252.csv"], {"encoding": "latin-99"}, "expected a text encoding"),
        ("rows.csv", "q1,Is it so?,yes,no,A\nq2,Is it not?,yes,no,B\n", {}, "question=1,choices=2+3,answer=4"),
        ("rows.csv", "Frage,Eins,Zwei,Wahl\nWer?,x,y,A\n", {}, "['Frage', 'Eins', 'Zwei', 'Wahl']"),
        ("rows.json", json.dumps({"easy": ROWS, "hard": ROWS}), {}, "each of the keys ['easy', 'hard']"),
        ("rows.json", json.dumps([*ROWS, ROWS[0] | {"answer": ""}], indent=2), {}, "row 3: `answer` is empty"),
        ("rows.xlsx", encode_workbook(first=TABLE, second=TABLE), {}, "['first', 'second']. Pass --sheet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_errors_name_their_cause(write_file, name, content, options, expected):
    with pytest.raises(TsplatError) as error_info:
        read_items(write_file(name, content), **options)
    assert expected in str(error_info.value)


def test_the_size_limit_applies_to_decompressed_bytes(write_file, monkeypatch):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 30_000)
    for name, content in (
        ("rows.jsonl.gz", gzip.compress(JSON_LINES.encode() * 500)),
        ("rows.xlsx", encode_workbook(quiz=TABLE * 100)),
    ):
        assert len(content) < 30_000
        with pytest.raises(TsplatError, match="uncompressed, has at least"):
            read_items(write_file(name, content))
