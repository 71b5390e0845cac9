"""Agreement of the graders with people's judgements (EVOUNA, EfficientQA) and with GSM8K's labels.

python benchmarks/graders.py DATA_DIRECTORY
"""

import gzip
import json
import sys
from pathlib import Path

from sklearn.metrics import cohen_kappa_score, precision_score, recall_score

from tsplat_jobs.display import TextTable, format_percent
from tsplat_jobs.generate.graders import grade_match, grade_numeric, normalize_answer

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
Judgement = tuple[str, list[str], bool]
"""An answer, its question's references, and its label."""


def read_text(path: Path) -> str:
    return path.read_text() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes()).decode()


def load_evouna(directory: Path, systems: tuple[str, ...]) -> list[Judgement]:
    rows = json.loads(read_text(directory / "triviaqa/EVOUNA_TQ.json"))
    return [
        (str(row[f"answer_{system}"]), row["golden_answer"].split("/"), row[f"judge_{system}"])
        for row in rows
        for system in systems
        if not row["improper"]
    ]


def load_efficientqa(directory: Path) -> list[Judgement]:
    """Return the answers that were rated definitely correct or definitely incorrect."""
    rows = map(json.loads, read_text(directory / "nq-open/NQ-open.efficientqa.test.1.1.jsonl").splitlines())
    return [
        (answer, row["answer"], label)
        for row in rows
        for field, label in (("def_correct_predictions", True), ("def_incorrect_predictions", False))
        for answer in row[field]
    ]


def load_gsm8k(directory: Path) -> list[Judgement]:
    rows = map(json.loads, read_text(directory / "gsm8k/example_model_solutions.jsonl").splitlines())
    return [
        (sample["solution"], [row["ground_truth"].rpartition("A:")[2]], sample["is_correct"])
        for row in rows
        for sample in row.values()
        if isinstance(sample, dict)
    ]


def grade_exactly(answer: str, references: list[str]) -> tuple[bool, str]:
    return normalize_answer(answer) in map(normalize_answer, references), answer


def main() -> None:
    directory = Path(sys.argv[1])
    text_graders = (grade_match, grade_exactly)
    cases = {
        "EVOUNA": (load_evouna(directory, SYSTEMS), text_graders),
        "EVOUNA, short answers": (load_evouna(directory, SYSTEMS[:1]), text_graders),
        "EfficientQA": (load_efficientqa(directory), text_graders),
        "GSM8K": (load_gsm8k(directory), (grade_numeric,)),
    }
    rows = []
    for name, (judgements, graders) in cases.items():
        labels = [label for _, _, label in judgements]
        for grader in graders:
            grades = [grader(answer, references)[0] for answer, references, _ in judgements]
            agreement = sum(grade == label for grade, label in zip(grades, labels, strict=True)) / len(labels)
            fractions = (
                sum(labels) / len(labels),
                agreement,
                precision_score(labels, grades),
                recall_score(labels, grades),
            )
            kappa = cohen_kappa_score(labels, grades)
            rows.append((name, grader.__name__, len(labels), *map(format_percent, fractions), f"{kappa:.2f}"))
    print(TextTable(("Data", "Grader", "Answers", "Correct", "Agreement", "Precision", "Recall", "Kappa"), rows, 2))


if __name__ == "__main__":
    main()
