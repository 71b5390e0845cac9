"""MMLU: exam questions in 57 subjects."""

from operator import itemgetter
from pathlib import PurePosixPath

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.formats import Row, build_rows, parse_csv_records
from tsplat.data.benchmarks.recipes import find_answer_index, make_stripped_item
from tsplat.data.items import Item

_LETTERS = ("A", "B", "C", "D")


def _parse_subject_file(file_name: str, content: bytes) -> list[Row]:
    """Convert a publisher's file, `<subject>_test.csv` without a header, to rows in the hub's schema."""
    subject = PurePosixPath(file_name).name.rpartition("_")[0]
    return [
        {
            "question": row["question"],
            "subject": subject,
            "choices": [row[letter] for letter in _LETTERS],
            "answer": find_answer_index(row["answer"], _LETTERS),
        }
        for row in build_rows(("question", *_LETTERS, "answer"), parse_csv_records(content))
    ]


def _sort_by_subject(rows: list[Row]) -> list[list[Row]]:
    """Return single-row groups sorted by subject, since the ids of duplicate questions depend on row order."""
    return [[row] for row in sorted(rows, key=itemgetter("subject"))]


def _build_item(row: Row) -> Item:
    return make_stripped_item(row["question"], row["choices"], row["answer"], meta={"subject": row["subject"]})


BENCHMARKS = [
    Benchmark(
        "mmlu",
        "MMLU",
        "reasoning",
        to_item=_build_item,
        group_rows=_sort_by_subject,
        test=SplitFiles(
            local=("mmlu/test/*_test.csv",),
            read=_parse_subject_file,
            remote=HubFile("cais/mmlu", "c30699e8356da336a370243923dbaf21066bb9fe", "all/test-00000-of-00001.parquet"),
            n_published=14_042,
        ),
    )
]
