"""In-memory rows give the items and the errors of the same rows in a file."""

import datetime
import hashlib
import itertools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tsplat.data.items import make_item
from tsplat.data.userfiles import load_splits, read_items, records
from tsplat.errors import TsplatError

ROWS = [
    {"id": f"q{index}", "question": f"Café {index}?", "choices": ["x", "y", "z"], "answer": index % 3, "Topic": topic}
    for index, topic in enumerate(["maps", None, "", "logic"] * 5)
]


class ArrowStream:
    """Exports a table only through the Arrow PyCapsule interface and with string views, as Polars does."""

    def __init__(self, rows):
        table = pa.Table.from_pylist(rows)
        fields = [field.with_type(pa.string_view()) if field.type == pa.string() else field for field in table.schema]
        self._table = table.cast(pa.schema(fields))

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


class FakeDataset:
    """Like `datasets.Dataset`, keeps the unselected rows in `data`, and drops a transform in `with_format`."""

    def __init__(self, data, indices, format_type=None, transform=None):
        self.data = data
        self.format = {"type": "custom" if transform else format_type}
        self._indices = indices
        self._transform = transform or dict

    def with_format(self, format_type):
        return FakeDataset(self.data, self._indices, format_type)

    def iter(self, batch_size):
        assert self.format["type"] == "arrow"
        for indices in itertools.batched(self._indices, batch_size, strict=False):
            yield self.data.take(list(indices))

    def __iter__(self):
        return map(self._transform, self.data.take(self._indices).to_pylist())


@pytest.fixture(autouse=True)
def datasets_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=FakeDataset))


def make_shuffled_dataset(rows):
    table = pa.Table.from_pylist([*reversed(rows), rows[0]])
    return FakeDataset(table, list(reversed(range(len(rows)))))


CONTAINERS = {
    "list": list,
    "iterator": iter,
    "pandas": pd.DataFrame,
    "pandas with nullable types": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "pandas with arrays": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "pandas with a named index": lambda rows: pd.DataFrame(rows).set_index("id"),
    "pandas with a duplicated index": lambda rows: pd.DataFrame(rows).set_index("id", drop=False),
    "pandas with an unnamed index": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "arrow": pa.Table.from_pylist,
    "arrow stream": ArrowStream,
    "dataset": make_shuffled_dataset,
}


def write_parquet(directory, rows):
    path = directory / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def get_error_message(source):
    with pytest.raises(TsplatError) as error_info:
        read_items(source)
    return str(error_info.value)


@pytest.mark.parametrize("container", CONTAINERS)
def test_rows_match_a_file(container, tmp_path):
    path = write_parquet(tmp_path, ROWS)
    assert read_items(CONTAINERS[container](ROWS)) == read_items(str(path))
    actual = load_splits(CONTAINERS[container](ROWS), split="50/50")
    for name, expected in load_splits(path, split="50/50").items():
        assert actual[name].items == expected.items


@pytest.mark.parametrize("container", CONTAINERS)
def test_errors_match_a_file(container, tmp_path):
    rows = [*ROWS, ROWS[0] | {"answer": None}, ROWS[0] | {"choices": ["x"]}, ROWS[0] | {"question": None}]
    expected = get_error_message(write_parquet(tmp_path, rows)).replace("rows.parquet", "<in-memory rows>")
    assert "row 21: `answer` is empty" in expected
    assert get_error_message(CONTAINERS[container](rows)) == expected


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_hash_depends_only_on_the_content(container):
    filled_rows = [{name: cell for name, cell in row.items() if cell not in (None, "")} for row in ROWS]
    content = "".join(json.dumps(row, sort_keys=True, ensure_ascii=False) + "\n" for row in filled_rows)
    source = load_splits(CONTAINERS[container](ROWS))["test"].source
    assert source.sha256 == hashlib.sha256(content.encode()).hexdigest()


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_size_limit_applies(container, monkeypatch):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 500)
    assert "the limit is" in get_error_message(CONTAINERS[container](ROWS))


def test_row_numbers_continue_across_batches():
    table = pa.Table.from_pylist([*ROWS * 60, ROWS[0] | {"answer": None}])
    assert "row 1201: `answer` is empty" in get_error_message(table)


@pytest.mark.parametrize("container", ["list", "pandas"])
def test_numpy_values_tuples_and_missing_values_are_converted(container):
    missing_values = {"nan": np.nan, "na": pd.NA, "nat": pd.NaT, "numpy_nat": np.datetime64("NaT", "s")}
    rows = [
        {"question": np.str_("p"), "choices": np.array([0.1, 2], np.float32), "answer": np.int64(0), **missing_values},
        {"question": b"q", "choices": ("a", np.True_), "answer": np.array(1), "weight": np.float32(0.1)},
    ]
    rows[0] |= {"weight": np.float32("nan"), "details": {1: (np.int8(2), datetime.date(2024, 2, 1))}}
    assert [row.item for row in read_items(CONTAINERS[container](rows))] == [
        make_item("p", ["0.1", "2"], 0, meta={"details": {"1": [2, "2024-02-01"]}}),
        make_item("q", ["a", "true"], 1, meta={"weight": 0.1}),
    ]


def test_a_fixed_size_list_of_float32_keeps_its_shortest_text():
    choices = pa.array([[0.1, 0.2]], pa.list_(pa.float32(), 2))
    (row,) = read_items(pa.table({"question": ["q"], "choices": choices}), labelled=False)
    assert row.item.candidates == ("0.1", "0.2")


def test_a_datasets_transform_is_applied():
    dataset = FakeDataset(pa.Table.from_pylist(ROWS), [3, 1], transform=lambda row: row | {"question": row["id"]})
    assert [row.item.context for row in read_items(dataset)] == ["q3", "q1"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "got NoneType"),
        (b"rows.csv", "got bytes"),
        (ROWS[0], "Put a single row in a list"),
        ([], "has no items"),
        (pd.DataFrame(), "has no items"),
        ([ROWS[0], ("q", "a")], "row 2: expected a dictionary, got ('q', 'a')"),
        ([ROWS[0] | {"choices": {"x", "y"}}], "got a value of type set"),
        ([ROWS[0] | {"note": object()}], "got a value of type object"),
        ([ROWS[0] | {"question": "\ud83d"}], "row 1: expected valid Unicode"),
        (pd.DataFrame([["q", "x"]]), "there is no `question` column: the columns are ['0', '1']"),
        (pd.DataFrame([["q", "x"]], columns=["question", "question"]), "two columns have the same name"),
        (pa.chunked_array([["q"]]), "cannot be read as a table"),
        ("absent.csv", "There is no file absent.csv"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_input_is_rejected(source, expected):
    assert expected in get_error_message(source)
