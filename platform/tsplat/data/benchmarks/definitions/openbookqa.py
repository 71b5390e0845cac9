"""OpenBookQA: elementary science questions."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.recipes import keyed_choices

_REPO = "allenai/openbookqa"
_REVISION = "388097ea7776314e93a529163e0fea805b8a6454"

BENCHMARKS = [
    Benchmark(
        "openbookqa",
        "OBQA",
        "reasoning",
        to_item=keyed_choices,
        train=SplitFiles(
            local=("openbookqa/train.jsonl",),
            remote=HubFile(_REPO, _REVISION, "main/train-00000-of-00001.parquet"),
            n_published=4_957,
        ),
        test=SplitFiles(
            local=("openbookqa/test.jsonl",),
            remote=HubFile(_REPO, _REVISION, "main/test-00000-of-00001.parquet"),
            n_published=500,
        ),
    )
]
