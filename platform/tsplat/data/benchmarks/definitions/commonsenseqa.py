"""CommonsenseQA: commonsense questions with five choices."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.recipes import keyed_choices

_REPO = "tau/commonsense_qa"
_REVISION = "94630fe30dad47192a8546eb75f094926d47e155"

BENCHMARKS = [
    Benchmark(
        "commonsenseqa",
        "CSQA",
        "reasoning",
        to_item=keyed_choices,
        train=SplitFiles(
            local=("commonsenseqa/train_rand_split.jsonl",),
            remote=HubFile(_REPO, _REVISION, "data/train-00000-of-00001.parquet"),
            n_published=9_741,
        ),
        test=SplitFiles(
            local=("commonsenseqa/dev_rand_split.jsonl",),
            remote=HubFile(_REPO, _REVISION, "data/validation-00000-of-00001.parquet"),
            n_published=1_221,
        ),
    )
]
