"""Story Cloze: endings of four-sentence stories."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.formats import Row, build_rows, parse_csv_records
from tsplat.data.benchmarks.recipes import find_answer_index, make_stripped_item
from tsplat.data.items import Item

_SENTENCE_COLUMNS = ("sentence_1", "sentence_2", "sentence_3", "sentence_4")


def _parse_file(file_name: str, content: bytes) -> list[Row]:
    """Return the CSV rows, with columns identified by index because their names differ between mirrors."""
    _, *records = parse_csv_records(content)
    return build_rows(("id", *_SENTENCE_COLUMNS, "ending_1", "ending_2", "answer"), records)


def _build_item(row: Row) -> Item:
    return make_stripped_item(
        " ".join(row[column].strip() for column in _SENTENCE_COLUMNS),
        [row["ending_1"], row["ending_2"]],
        find_answer_index(row["answer"], ("1", "2")),
        completion=True,
        source_id=row["id"],
    )


BENCHMARKS = [
    Benchmark(
        "storycloze",
        "Story",
        "reasoning",
        to_item=_build_item,
        test=SplitFiles(
            local=("storycloze/test.csv", "storycloze/cloze_test_test__spring2016 - cloze_test_ALL_test.csv"),
            read=_parse_file,
            remote="Ask its authors for the 2016 test set with the form at https://cs.rochester.edu/nlp/rocstories/.",
            n_published=1_871,
        ),
    )
]
