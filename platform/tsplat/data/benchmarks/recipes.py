"""Row-to-item conversions that several benchmarks share."""

import re
from collections.abc import Sequence
from typing import Any

from tsplat.data.benchmarks.formats import Row
from tsplat.data.items import Item, make_item
from tsplat.io.hashing import compute_digest


def find_answer_index(answer: object, keys: Sequence[str]) -> int:
    """Return the index in `keys` of `answer`, which may be a number or a padded string.

    Raises:
        ValueError: `answer` is not in `keys`.
    """
    key = str(answer).strip()
    if key not in keys:
        raise ValueError(f"the answer {key!r} is not one of {', '.join(keys)}")
    return keys.index(key)


def make_stripped_item(context: str, choices: Sequence[str], label: int, **options: Any) -> Item:
    """Call `make_item` with stripped texts, so that a file's padding affects neither the model's input nor the id."""
    return make_item(context.strip(), [choice.strip() for choice in choices], label, **options)


def shuffle_choices(context: str, choices: Sequence[str]) -> tuple[list[str], int]:
    """Sort `choices`, of which the first is correct, by a hash of the texts. Return them and the correct index."""
    seed = compute_digest(context.strip())
    shuffled_choices = sorted(choices, key=lambda choice: compute_digest(seed, choice.strip()))
    return shuffled_choices, shuffled_choices.index(choices[0])


def collapse_spaces(text: str) -> str:
    """Replace each run of spaces with one space."""
    return re.sub(" {2,}", " ", text)


def keyed_choices(row: Row) -> Item:
    """Build an item from a row in ARC's schema, where `answerKey` is the letter or digit of a labeled choice."""
    is_hub_schema = "choices" in row
    if is_hub_schema:
        question = row["question_stem"] if "question_stem" in row else row["question"]
        texts = row["choices"]["text"]
        keys = row["choices"]["label"]
        concept = row.get("question_concept")
    else:
        question = row["question"]["stem"]
        texts = [choice["text"] for choice in row["question"]["choices"]]
        keys = [choice["label"] for choice in row["question"]["choices"]]
        concept = row["question"].get("question_concept")
    label = find_answer_index(row["answerKey"], keys)
    meta = {"concept": concept} if concept else None
    return make_stripped_item(question, texts, label, source_id=row["id"], meta=meta)
