"""ARC-Challenge and ARC-Easy: grade-school science questions."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.recipes import keyed_choices


def _declare_split(subset: str, split: str, n_published: int) -> SplitFiles:
    remote_path = f"ARC-{subset}/{split}-00000-of-00001.parquet"
    return SplitFiles(
        local=(f"arc/ARC-{subset}-{split.title()}.jsonl",),
        remote=HubFile("allenai/ai2_arc", "210d026faf9955653af8916fad021475a3f00453", remote_path),
        n_published=n_published,
    )


BENCHMARKS = [
    Benchmark(
        "arc-challenge",
        "ARC-C",
        "reasoning",
        to_item=keyed_choices,
        train=_declare_split("Challenge", "train", 1_119),
        test=_declare_split("Challenge", "test", 1_172),
    ),
    Benchmark(
        "arc-easy",
        "ARC-E",
        "reasoning",
        to_item=keyed_choices,
        train=_declare_split("Easy", "train", 2_251),
        test=_declare_split("Easy", "test", 2_376),
    ),
]
