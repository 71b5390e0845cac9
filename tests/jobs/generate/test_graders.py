import gzip
import json

import numpy as np
import pytest

from tsplat.errors import TsplatError
from tsplat_jobs.generate.graders import grade_match, grade_numeric, load_grader


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("It was The Beatles.", "beatles", True),
        ("Bjork", "Björk", True),
        ("J.K. Rowling's book", "JK Rowlings", True),
        ("about 1,200 m", "1200", True),
        ("Jean Paul", "Jean-Paul", True),
        ("答案是北京", "北京", True),
        ("A", "a", True),
        ("The answer is A", "A", True),
        ("It is the hammer", "A hammer", True),
        ("Vitamin C", "Vitamin A", False),
        ("C major", "A major", False),
        ("Paris", "A", False),
        ("Parisian", "Paris", False),
        ("1912", "12", False),
        ("3.5", "5", False),
        ("-5", "5", False),
        ("C", "C++", False),
        ("काम", "कम", False),
        ("Paris", "?", False),
    ],
)
def test_match_compares_whole_normalized_words(answer, reference, expected):
    assert grade_match(answer, ["unrelated", reference])[0] is expected


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("3 + 4 = 7, so she pays $1,250.00.", "1250", True),
        ("The answer is \\boxed{\\frac{1}{2}}", "0.5", True),
        ("It is 18.", "9 * 2 = <<9*2=18>>18 and then 5\n#### 18", True),
        ("So 18.\n#### Check\nIt holds.", "18", True),
        ("\\boxed{2\\sqrt{3}}", "2\\sqrt{3}", True),
        ("It is 0.00001", "1e-05", True),
        ("It is 1250", "1,250", True),
        ("The answer is 2", "2\\sqrt{3}", False),
        ("so 4", "(3, 4)", False),
        ("18 minus 2 is 16", "18", False),
        ("It is -3", "3", False),
        ("I cannot tell", "3", False),
    ],
)
def test_numeric_compares_the_final_number(answer, reference, expected):
    assert grade_numeric(answer, [reference])[0] is expected


def test_equal_numbers_are_one_vote():
    assert len({grade_numeric(text, ["1"])[1] for text in ("so 18", "It is $18.00", "\\boxed{18}")}) == 1


def test_numeric_agrees_with_the_labels_of_gsm8k(shared_data):
    with gzip.open(shared_data / "gsm8k/example_model_solutions.jsonl.gz") as file:
        rows = list(map(json.loads, file))[:100]
    grades = [grade_numeric(row["6b_finetuning"]["solution"], [row["ground_truth"]])[0] for row in rows]
    assert grades == [row["6b_finetuning"]["is_correct"] for row in rows]


def test_a_function_must_return_a_truth_value(tmp_path):
    assert load_grader(lambda answer, references: np.True_).grade_answer("a", ["b"]) == (True, None)
    for result in (None, "no", 0.7, [True]):
        with pytest.raises(TsplatError, match="to return True or False"):
            load_grader(lambda answer, references, result=result: result).grade_answer("a", ["b"])
    with pytest.raises(TsplatError, match="failed on 'a': ZeroDivisionError"):
        load_grader(lambda answer, references: 1 / 0).grade_answer("a", ["b"])
    with pytest.raises(TsplatError, match="Cannot run"):
        load_grader(f"{tmp_path}/missing.py:grade")
