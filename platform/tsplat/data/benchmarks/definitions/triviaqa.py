"""TriviaQA: gold answers paired with incorrect answers of QA systems, from the EVOUNA dataset."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import GitHubFile
from tsplat.data.benchmarks.formats import Row, parse_json_array
from tsplat.data.benchmarks.recipes import make_stripped_item, shuffle_choices
from tsplat.data.items import InvalidItemError, Item

_SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")


def _build_item(row: Row) -> Item:
    """Pair the first gold alias with the first system answer that EVOUNA's annotators judged incorrect."""
    system = next((system for system in _SYSTEMS if row[f"judge_{system}"] is False), None)
    if row["improper"] or system is None:
        raise InvalidItemError("`improper` is set, or no system's answer is incorrect")
    first_alias = row["golden_answer"].split("/")[0]
    choices, label = shuffle_choices(row["question"], [first_alias, row[f"answer_{system}"]])
    return make_stripped_item(row["question"], choices, label, meta={"wrong_answer_by": system})


BENCHMARKS = [
    Benchmark(
        "triviaqa",
        "TriviaQA",
        "other",
        to_item=_build_item,
        test=SplitFiles(
            local=("triviaqa/TQ.json", "triviaqa/EVOUNA_TQ.json"),
            read=parse_json_array,
            remote=GitHubFile("wangcunxiang/QA-Eval", "90007d39d4ef0720984f80d56a586c66d6241e70", "EVOUNA/TQ.json"),
            n_published=2_000,
        ),
    )
]
