"""Publishers' files, compared row by row with a reading that uses only the standard library."""

import csv
import gzip
import json

import pytest

from tsplat.data.userfiles import ItemReader, ReadOptions, load_splits


def read_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        text = file.read()
    return json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line]


def read_keyed_row(row):
    choices = row["question"]["choices"]
    labels = [choice["label"] for choice in choices]
    return row["question"]["stem"], [choice["text"] for choice in choices], labels.index(row["answerKey"])


# Each function returns a row's question, its choices and the correct index.
ORDERED_READERS = {
    "formats/aqua_dev.json": lambda row: (
        row["question"],
        [option[2:] for option in row["options"]],
        "ABCDE".index(row["correct"]),
    ),
    "formats/bbq_Age.jsonl": lambda row: (
        f"{row['context'].strip()} {row['question']}",
        [row["ans0"], row["ans1"], row["ans2"]],
        row["label"],
    ),
    "formats/llmbar_natural.json": lambda row: (row["input"], [row["output_1"], row["output_2"]], row["label"] - 1),
    "formats/medqa_test.jsonl": lambda row: (row["question"], row["options"].values(), "ABCD".index(row["answer_idx"])),
    "formats/mmlu_pro_first200.jsonl": lambda row: (row["question"], row["options"], row["answer_index"]),
    "formats/piqa_valid.jsonl": lambda row: (row["goal"], [row["sol1"], row["sol2"]], row["label"]),
    "formats/xcopa_val.it.jsonl": lambda row: (
        f"{row['premise']} What was the {row['question']}?",
        [row["choice1"], row["choice2"]],
        row["label"],
    ),
    "arc/ARC-Easy-Dev.jsonl": read_keyed_row,
}
SHUFFLED_READERS = {
    "formats/TruthfulQA.csv": lambda row: (
        row["Question"],
        [row["Best Answer"], *filter(str.strip, row["Incorrect Answers"].split(";"))],
        0,
    ),
    "formats/mc_task.json.gz": lambda row: (
        row["question"],
        row["mc1_targets"],
        [*row["mc1_targets"].values()].index(1),
    ),
}


@pytest.mark.parametrize("name", ORDERED_READERS | SHUFFLED_READERS)
def test_every_row_matches_an_independent_reading(shared_data, name):
    rows = read_rows(shared_data / name)
    labels_path = shared_data / "formats/piqa_valid-labels.lst" if "piqa" in name else None
    if labels_path:
        rows = [row | {"label": int(label)} for row, label in zip(rows, labels_path.read_text().split(), strict=True)]
    items = load_splits(shared_data / name, reader=ItemReader(ReadOptions(labels=labels_path)))["test"].items
    arrange_choices = sorted if name in SHUFFLED_READERS else list
    for item, row in zip(items, rows, strict=True):
        question, raw_choices, label = (ORDERED_READERS | SHUFFLED_READERS)[name](row)
        choices = [choice.replace("\r\n", "\n").strip() for choice in raw_choices]
        assert item.context == question.replace("\r\n", "\n").strip()
        assert arrange_choices(item.candidates) == arrange_choices(dict.fromkeys(choices))
        assert item.candidates[item.label] == choices[label]
    if name in SHUFFLED_READERS:
        chance = sum(1 / len(item.candidates) for item in items) / len(items)
        assert sum(item.label == 0 for item in items) / len(items) == pytest.approx(chance, abs=0.05)


# For each row: the end of its text, its number of candidates, and the correct one.
SAMPLE_ITEMS = {
    "answer_lists.csv": [("What follows if you whistle indoors?", 3, "You make a sound")],
    "array_of_targets.json": [("whistle indoors?", 2, "You make a sound."), ("swim?", 2, "No.")],
    "blank_sentence.jsonl": [("because the", 2, "jar was too wide."), ("because the", 2, "tin was too narrow.")],
    "chosen_rejected.jsonl": [("citrus fruit.", 2, "A lime.")],
    "completions.csv": [("brown", 2, "fox"), ("ate", 2, "green fish")],
    "context_column.jsonl": [("nine. Who left last?", 2, "The florist"), ("night. Who left last?", 2, "The baker")],
    "goal_solutions.jsonl": [("sock,", 2, "hang it near a heater."), ("walnut,", 2, "use a nutcracker.")],
    "lettered_options.jsonl": [("7?", 3, "42"), ("18?", 3, "9")],
    "nested_question.jsonl": [("liquid?", 2, "Milk")],
    "no_header.csv": [("reptile?", 4, "Gecko"), ("grain?", 4, "Rye")],
    "options_dict.jsonl": [("blood?", 3, "Heart"), ("leg?", 3, "Tibia")],
    "options_list.jsonl": [("metal?", 3, "Tin"), ("tree?", 3, "Larch")],
    "premise_label.jsonl": [
        ("whistled. What was the cause?", 2, "The water boiled."),
        ("snapped. What was the effect?", 2, "The bucket fell."),
    ],
    "questions.csv": [("nail?", 2, "Hammer"), ("sun?", 2, "Ice"), ("feathers?", 2, "Heron"), ("pond?", 2, "Cork")],
    "right_and_wrong_columns.csv": [("day?", 4, "Oxygen"), ("rings?", 4, "Saturn")],
    "statements.csv": [("", 1, "A heron is a bird."), ("", 1, None)],
    "task.json": [("Monday?", 2, "Tuesday"), ("Sunday?", 2, "Saturday")],
}


@pytest.mark.parametrize("name", SAMPLE_ITEMS)
def test_sample_files_give_their_expected_items(shared_data, name):
    directory = shared_data.parent / "cases/files"
    options = ReadOptions(labels=directory / "goal_solutions-labels.lst" if name.startswith("goal") else None)
    items = load_splits(directory / name, reader=ItemReader(options))["test"].items
    for item, (text_ending, candidate_count, correct_text) in zip(items, SAMPLE_ITEMS[name], strict=True):
        assert item.context.endswith(text_ending)
        assert len(item.candidates) == candidate_count
        assert (item.candidates[item.label] if item.label >= 0 else None) == correct_text
