"""`ingest --hub`, against a loopback hub."""

import gzip
import json

import pandas as pd
import pytest
from huggingface_hub import constants

from loopback_hub import serve_hub

CARD = b"""---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/train-*}
  - {split: dev, path: easy/dev-*}
  - {split: validation, path: [easy/validation-*]}
  - {split: test, path: easy/test-*}
- config_name: hard
  data_files: hard.csv
---
"""


def encode_parquet(prefix, row_count, answer_key="B"):
    choices = {"text": ["x", "y"], "label": ["A", "B"]}
    rows = [
        {"question": f"{prefix} {index}", "choices": choices, "answerKey": answer_key} for index in range(row_count)
    ]
    return pd.DataFrame(rows).to_parquet()


FILES = {
    "README.md": CARD,
    "easy/train-00000-of-00002.parquet": encode_parquet("first shard", 3),
    "easy/train-00001-of-00002.parquet": encode_parquet("second shard", 2),
    "easy/dev-00000-of-00001.parquet": encode_parquet("dev", 1),
    "easy/validation-00000-of-00001.parquet": encode_parquet("validation", 4),
    "easy/test-00000-of-00001.parquet": encode_parquet("test", 6, answer_key=""),
    "hard.csv": b"Question,Correct Answer,Incorrect Answer 1\nWhich code?,007,None\n",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path / "hf", monkeypatch) as hub:
        yield hub


def query_split_sizes(tsplat):
    return dict(tsplat.query_rows("SELECT split, n_items FROM splits"))


def test_the_hubs_labeled_splits_are_read_and_pinned(tsplat, hub):
    commit = hub.commit_dataset("org/quiz", FILES)
    stdout = tsplat("ingest", "--hub", "org/quiz:easy", "--name", "mine")
    assert "'test' has no labels" in stdout and "['dev', 'test'] are left out" in stdout
    assert query_split_sizes(tsplat) == {"train": 5, "val": 4}
    assert tsplat.query_rows("SELECT source FROM splits WHERE split = 'val'") == [
        (f"org/quiz:easy@{commit} (validation)",)
    ]
    assert "hard.csv" not in hub.full_downloads

    hub.commit_dataset("org/quiz", FILES | {"easy/validation-00000-of-00001.parquet": encode_parquet("new", 7)})
    options = ("--name", "mine", "--hub-splits", "train=train,val=dev,test=validation")
    for reference, test_count in (("org/quiz:easy", 7), (f"org/quiz:easy@{commit}", 4)):
        tsplat("ingest", "--hub", reference, *options)
        assert query_split_sizes(tsplat) == {"train": 5, "val": 1, "test": test_count}


def test_csv_cells_stay_text_and_a_single_split_can_be_reassigned(tsplat, hub):
    hub.commit_dataset("org/quiz", FILES, branch="refs/pr/1")
    tsplat("ingest", "--hub", "org/quiz:hard@refs/pr/1", "--name", "mine", "--split", "test")
    query = "SELECT split, list_sort(candidates), candidates[label + 1] FROM item_rows"
    assert tsplat.query_rows(query) == [("test", ["007", "None"], "007")]


def test_without_a_card_file_names_give_the_splits(tsplat, hub):
    def encode_row(question):
        return json.dumps({"question": question, "options": ["x", "y"], "label": "A", "split": "other"}).encode()

    files = {
        "train.jsonl.gz": gzip.compress(encode_row("p")),
        "dev/0.jsonl": encode_row("q"),
        "my_test.json": encode_row("r"),
    }
    hub.commit_dataset("org/quiz", files | {"contest.jsonl": encode_row("s"), "dataset_infos.json": b"{}"})
    tsplat("ingest", "--hub", "org/quiz", "--name", "mine")
    assert dict(tsplat.query_rows("SELECT split, context FROM item_rows")) == {"train": "p", "val": "q", "test": "r"}


def test_bad_rows_are_left_out_only_on_request(tsplat, hub):
    hub.commit_dataset("org/pairs", {"test.csv": b"prompt,chosen,rejected\np,x,y\nq,x,x\n"})
    command = ("ingest", "--hub", "org/pairs", "--name", "mine")
    assert "line 3: expected at least 2 distinct choices" in tsplat(*command, code=1)
    assert "left out, such as line 3: expected at least 2" in tsplat(*command, "--skip-bad-rows")
    assert query_split_sizes(tsplat) == {"test": 1}


def test_errors_name_their_cause_and_store_nothing(tsplat, hub, monkeypatch):
    hub.commit_dataset("org/quiz", FILES)
    hub.commit_dataset("org/script", {"script.py": b"pass"})
    for arguments, expected in (
        (["org/quiz"], "one of: easy, hard"),
        (["org/quiz:esay"], "Did you mean 'easy'"),
        (["org/quiz:easy@v9"], "Cannot get the dataset 'org/quiz'"),
        (["org/absent"], "Cannot get the dataset 'org/absent'"),
        (["org/script"], "has no JSON, CSV, Parquet or Excel files"),
        (["org/a/b"], "expected OWNER/NAME"),
        (["org/quiz:easy", "--split", "80/20"], "--split applies to one split"),
        (["org/quiz:easy", "--hub-splits", "test=test"], "has no labels"),
        (["org/quiz:easy", "--hub-splits", "validation"], "expected train, val or test"),
    ):
        assert expected in tsplat("ingest", "--name", "mine", "--hub", *arguments, code=1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in tsplat("ingest", "--name", "mine", "--hub", "org/quiz:easy", code=1)
    assert not query_split_sizes(tsplat)
