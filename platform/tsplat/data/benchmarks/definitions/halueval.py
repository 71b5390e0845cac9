"""HaluEval's QA subset: correct answers paired with hallucinated ones."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.benchmarks.recipes import make_stripped_item, shuffle_choices
from tsplat.data.items import Item

_REPO = "pminervini/HaluEval"
_REVISION = "12a856119f03975a94509091e8cada3e6be6ead7"


def _build_item(row: Row) -> Item:
    choices, label = shuffle_choices(row["question"], [row["right_answer"], row["hallucinated_answer"]])
    return make_stripped_item(row["question"], choices, label)


BENCHMARKS = [
    Benchmark(
        "halueval",
        "HaluEval",
        "other",
        to_item=_build_item,
        test=SplitFiles(
            local=("halueval/qa_data.json", "halueval/qa_data.first1000.json"),
            remote=HubFile(_REPO, _REVISION, "qa/data-00000-of-00001.parquet"),
            n_published=10_000,
        ),
    )
]
