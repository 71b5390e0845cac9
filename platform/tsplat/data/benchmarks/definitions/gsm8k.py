"""GSM8K: four models' solutions to each test question, labelled by their final answer."""

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import GitHubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.items import Item, LabelledAnswer, make_answer_item

REPO = "openai/grade-school-math"
REVISION = "3101c7d5072418e28b9008a6636bde82a006892c"
_GENERATORS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def _build_answer(sample: Row) -> LabelledAnswer:
    """A solution's last line is `A: number`, unless the solution was truncated."""
    text = sample["solution"].strip()
    _, marker, final_answer = text.rpartition("\nA:")
    return LabelledAnswer(text, sample["is_correct"], final_answer.strip().replace(",", "") if marker else "")


def _build_item(row: Row) -> Item:
    return make_answer_item(row["question"].strip(), [_build_answer(row[generator]) for generator in _GENERATORS])


BENCHMARKS = [
    Benchmark(
        "gsm8k-solutions",
        "GSM8K-solutions",
        "answers",
        to_item=_build_item,
        train_share=0.75,
        test=SplitFiles(
            local=("gsm8k/example_model_solutions.jsonl",),
            remote=GitHubFile(REPO, REVISION, "grade_school_math/data/example_model_solutions.jsonl"),
            n_published=1_319,
        ),
    )
]
