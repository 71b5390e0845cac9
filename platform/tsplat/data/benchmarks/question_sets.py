"""The built-in questions for `generate`. Each item's candidates are its reference answers."""

from pathlib import Path

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.definitions import gsm8k
from tsplat.data.benchmarks.downloads import GitHubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.benchmarks.loading import load_split
from tsplat.data.benchmarks.registry import BENCHMARKS
from tsplat.data.items import InvalidItemError, Item, make_question
from tsplat.data.splits import Split
from tsplat.errors import require_known


def _build_nq_question(row: Row) -> Item:
    return make_question(row["question"], row["answer"])


def _build_trivia_question(row: Row) -> Item:
    if row["improper"]:
        raise InvalidItemError("`improper` is set")
    return make_question(row["question"], row["golden_answer"].split("/"))


def _build_gsm8k_question(row: Row) -> Item:
    return make_question(row["question"], [row["answer"].rpartition("####")[2]])


def _declare_gsm8k(name: str, split: str, n_published: int) -> Benchmark:
    remote_file = GitHubFile(gsm8k.REPO, gsm8k.REVISION, f"grade_school_math/data/{split}.jsonl")
    files = SplitFiles(local=(f"gsm8k/{split}.jsonl",), remote=remote_file, n_published=n_published)
    return Benchmark(name, "GSM8K", "answers", to_item=_build_gsm8k_question, test=files)


_NQ_FILES = SplitFiles(
    local=("nq-open/NQ-open.dev.jsonl",),
    remote=GitHubFile(
        "google-research-datasets/natural-questions",
        "fb26a3073b1fe636c97302890a27b491d6530130",
        "nq_open/NQ-open.dev.jsonl",
    ),
    n_published=3_610,
)
_DECLARATIONS = (
    (Benchmark("nq-open", "NQ-open", "answers", to_item=_build_nq_question, test=_NQ_FILES), "match"),
    (
        Benchmark("triviaqa", "TriviaQA", "answers", to_item=_build_trivia_question, test=BENCHMARKS["triviaqa"].test),
        "match",
    ),
    (_declare_gsm8k("gsm8k", "test", 1_319), "numeric"),
    (_declare_gsm8k("gsm8k-train", "train", 7_473), "numeric"),
)
QUESTION_SETS = {benchmark.name: benchmark for benchmark, _ in _DECLARATIONS}
DEFAULT_GRADERS = {benchmark.name: grader for benchmark, grader in _DECLARATIONS}


def load_question_set(name: str, data_dir: Path | None) -> Split:
    """Return the questions of a key of `QUESTION_SETS`. The arguments and errors are those of `load_benchmark`."""
    require_known("question set", name, QUESTION_SETS)
    return load_split(QUESTION_SETS[name], "question", QUESTION_SETS[name].test, data_dir)
