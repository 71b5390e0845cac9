"""Social IQa: questions about social situations."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.benchmarks.recipes import find_answer_index, make_stripped_item
from tsplat.data.items import Item

_REPO = "lighteval/siqa"
_REVISION = "54c6a1f8cb6daf4f5abf24a601852612fb35eb25"


def _build_item(row: Row) -> Item:
    context = f"{row['context'].strip()} {row['question'].strip()}"
    choices = [row["answerA"], row["answerB"], row["answerC"]]
    return make_stripped_item(context, choices, find_answer_index(row["label"], ("1", "2", "3")))


BENCHMARKS = [
    Benchmark(
        "socialiqa",
        "SIQA",
        "reasoning",
        to_item=_build_item,
        train=SplitFiles(
            local=("socialiqa/train.jsonl",),
            local_labels="socialiqa/train-labels.lst",
            remote=HubFile(_REPO, _REVISION, "data/train-00000-of-00001-da17dfc1120ed1ee.parquet"),
            n_published=33_410,
        ),
        test=SplitFiles(
            local=("socialiqa/dev.jsonl",),
            local_labels="socialiqa/dev-labels.lst",
            remote=HubFile(_REPO, _REVISION, "data/validation-00000-of-00001-90bb85eab85fcfa8.parquet"),
            n_published=1_954,
        ),
    )
]
