"""HellaSwag: completions of descriptions of everyday activities."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.benchmarks.recipes import collapse_spaces, find_answer_index, make_stripped_item
from tsplat.data.items import Item

_REPO = "Rowan/hellaswag"
_REVISION = "218ec52e09a7e7462a5400043bb9a69a41d06b76"


def _build_item(row: Row) -> Item:
    """Build an item from `ctx` and `endings` with collapsed spaces, so that all dataset mirrors give the same id."""
    return make_stripped_item(
        collapse_spaces(row["ctx"]),
        [collapse_spaces(ending) for ending in row["endings"]],
        find_answer_index(row["label"], ("0", "1", "2", "3")),
        completion=True,
        source_id=str(row["ind"]) if "ind" in row else None,
        meta={"activity": row["activity_label"]},
    )


BENCHMARKS = [
    Benchmark(
        "hellaswag",
        "HSwag",
        "reasoning",
        to_item=_build_item,
        train=SplitFiles(
            local=("hellaswag/hellaswag_train.jsonl",),
            remote=HubFile(_REPO, _REVISION, "data/train-00000-of-00001.parquet"),
            n_published=39_905,
        ),
        test=SplitFiles(
            local=("hellaswag/hellaswag_val.jsonl", "hellaswag/hellaswag_val.activitynet.jsonl"),
            remote=HubFile(_REPO, _REVISION, "data/validation-00000-of-00001.parquet"),
            n_published=10_042,
        ),
    )
]
