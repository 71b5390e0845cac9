"""ProcessBench: models' solutions, in which its annotators marked the first incorrect step."""

from collections import defaultdict

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import GitHubFile
from tsplat.data.benchmarks.formats import Row, parse_json_array
from tsplat.data.items import Item, LabelledAnswer, make_answer_item

_REPO = "RUCBM/DeepCritic"
_REVISION = "14ce58e525d950b6572b4eb3b8a65881d8ac0b37"


def _group_by_problem(rows: list[Row]) -> list[list[Row]]:
    rows_by_problem = defaultdict(list)
    for row in rows:
        rows_by_problem[row["problem"].strip()].append(row)
    return list(rows_by_problem.values())


def _build_item(*rows: Row) -> Item:
    return make_answer_item(
        rows[0]["problem"].strip(),
        [LabelledAnswer.from_steps(row["steps"], row["label"]) for row in rows],
        source_id=rows[0]["id"],
        meta={"generators": [row["generator"] for row in rows]},
    )


def _declare_part(part: str, title: str, n_published: int) -> Benchmark:
    files = SplitFiles(
        local=(f"processbench/{part}.json",),
        read=parse_json_array,
        remote=GitHubFile(_REPO, _REVISION, f"data/ProcessBench/{part}.json"),
        n_published=n_published,
    )
    return Benchmark(
        f"processbench-{part}", f"PB-{title}", "answers", to_item=_build_item, group_rows=_group_by_problem, test=files
    )


BENCHMARKS = [_declare_part("gsm8k", "GSM8K", 400), _declare_part("math", "MATH", 1_000)]
