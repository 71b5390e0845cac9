"""Shortcut audits and ingestion, through the command."""

import random

import pytest

from tiny import WORDS, add_dataset, make_random_items, make_random_rows, write_jsonl
from tsplat.data.items import make_item
from tsplat.model.resolution import SMALL_MODEL, Model
from tsplat_readers.analysis.shortcuts import audit_answers, audit_lengths

PUBLIC_LENGTH_ACCURACIES = {
    "arc-challenge": (1172, 9.0, 22.4, 28.1),
    "arc-easy": (2376, 10.0, 25.9, 23.8),
    "openbookqa": (500, 4.2, 16.9, 35.8),
    "commonsenseqa": (1221, 6.1, 17.4, 21.2),
    "socialiqa": (1954, 22.8, 34.0, 34.2),
    "hellaswag": (3243, 24.4, 28.5, 21.8),
    "mmlu": (14042, 11.9, 22.7, 28.3),
    "factor-news": (1036, 2.3, 18.7, 20.3),
    "factor-expert": (236, 4.2, 18.4, 27.2),
    "vitaminc": (8116, 17.5, 46.2, 46.0),
    "triviaqa": (677, 46.8, 52.1, 47.9),
    "halueval": (1000, 95.9, 97.0, 3.0),
}


def make_shortcut_items(item_count, correct_suffix, incorrect_suffix, shortcut_fraction=1.0):
    """Return random three-word answers. In `shortcut_fraction` of the items, the correct one has `correct_suffix`."""
    rng, items = random.Random(0), []
    for index in range(item_count):
        label, has_shortcut = rng.randrange(4), index < shortcut_fraction * item_count
        suffixes = [correct_suffix if choice == label and has_shortcut else incorrect_suffix for choice in range(4)]
        items.append(
            make_item(f"question {index}", [" ".join(rng.sample(WORDS, 3)) + suffix for suffix in suffixes], label)
        )
    return items


def test_the_three_length_rules_match_hand_computed_accuracies():
    items = [make_item(str(index), ["a", "b", "c"], 0) for index in range(4)]
    audits = audit_lengths(items, [[1, 2, 3], [2, 2, 2], [1, 1, 5], [4, 1, 1]], 0.25)
    assert [audit.result.accuracy for audit in audits] == pytest.approx(
        [1 / 4, (1 + 1 / 3 + 1 / 2) / 4, (1 / 3 + 1) / 4]
    )
    assert audits[0].length_gap == pytest.approx((1.5 + 0 + 2 - 3) / 4)


@pytest.mark.parametrize(
    ("correct_suffix", "incorrect_suffix", "shortcut_fraction", "verdicts"),
    [
        ("", "", 1, [(False, False), (False, False)]),
        (" indeed", " hardly", 1, [(True, True), (False, False)]),
        (" .", ".", 1, [(False, False), (True, True)]),
        (" .", ".", 0.4, [(False, False), (True, False)]),
    ],
)
def test_each_classifier_flags_and_excludes_its_own_kind_of_leak(
    correct_suffix, incorrect_suffix, shortcut_fraction, verdicts
):
    assert [
        (audit.flagged, audit.excluded)
        for audit in audit_answers(make_shortcut_items(400, correct_suffix, incorrect_suffix, shortcut_fraction))
    ] == verdicts


def test_an_excluded_set_is_skipped_by_all_and_marked_when_named(tsplat, llama, monkeypatch):
    monkeypatch.setattr("tsplat_jobs.datasets.ingest.BENCHMARKS", {})
    add_dataset(tsplat.workspace, "wordy", test=make_shortcut_items(60, " and a lazy dog went to sea", ""))
    add_dataset(tsplat.workspace, "fair", test=make_shortcut_items(60, "", ""))
    plan = tsplat("extract", "--models", llama, "--dry-run")
    assert "fair" in plan and "wordy" not in plan and "wordy is excluded, since longest-fair" in tsplat.err
    tsplat("extract", "--models", llama, "--datasets", "fair,wordy", "--keep-tokens", "none")
    assert "wordy" not in tsplat("train-grid", "--methods", "likelihood")
    table = tsplat("train-grid", "--methods", "likelihood", "--targets", "fair,wordy")
    assert "wordy!" in table and "(shortcut)" in table
    assert tsplat.query_rows("SELECT target, excluded FROM results ORDER BY 1") == [("fair", False), ("wordy", True)]


def test_the_threshold_is_a_setting_and_overlap_is_counted(tsplat, llama):
    shared_items = make_random_items(7, 9)
    add_dataset(tsplat.workspace, "donor", train=make_shortcut_items(200, " to sea", "", 0.5) + shared_items)
    add_dataset(tsplat.workspace, "target", test=make_random_items(200) + shared_items)
    audit_command = ("audit-length", "--datasets", "donor,target", "--tokenizer", llama)
    assert "7 of the 207 test items of target are in the training data of donor" in tsplat(*audit_command)
    assert "Excluded: donor" in tsplat.out and "Excluded" not in tsplat(*audit_command, "--threshold", 0.9)


def test_splits_from_several_files_do_not_leak_in_either_order(tsplat, tmp_path):
    rows = make_random_rows(60)
    files = {
        "train": write_jsonl(tmp_path / "a.jsonl", rows[:50]),
        "test": write_jsonl(tmp_path / "b.jsonl", rows[45:]),
    }
    for name, order in (("one", ("train", "test")), ("two", ("test", "train"))):
        for split in order:
            tsplat("ingest", "--file", files[split], "--name", name, "--split", split)
    assert tsplat.query_rows("SELECT count(DISTINCT version), sum(n_items), sum(n_leaked) FROM splits") == [
        (3, 120, 10)
    ]
    assert tsplat.query_rows("SELECT count(*), count(DISTINCT context) FROM items WHERE dataset = 'one'") == [(60, 60)]


def test_show_prints_the_prompt_the_tokens_and_the_span(tsplat, llama, tmp_path):
    row = {"id": "q1", "question": "the fox", "choices": ["went to sea", "ate"], "answer": "B"}
    tsplat("ingest", "--file", write_jsonl(tmp_path / "a.jsonl", [row]), "--name", "mine")
    stdout = tsplat("show", "mine", "q1", "--model", llama)
    assert "Candidate 1 (right): 'the fox ate'\n  answer span 2:3\n  'the' ' fox' | ' ate'" in stdout


def test_the_public_benchmarks_have_the_documented_length_accuracies(tsplat, shared_data, monkeypatch):
    Model.find(SMALL_MODEL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "storycloze is unavailable" in tsplat("audit-length", "--data-dir", shared_data, "--length-only")
    for name, (n_items, *expected) in PUBLIC_LENGTH_ACCURACIES.items():
        query = "SELECT rule, 100 * accuracy FROM audits WHERE dataset = ? AND split = 'test' AND n_items = ?"
        accuracies = dict(tsplat.query_rows(query, name, n_items))
        actual = [accuracies[rule] for rule in ("shortest", "shortest-fair", "longest-fair")]
        assert actual == pytest.approx(expected, abs=0.3)
    assert tsplat.query_rows("SELECT DISTINCT dataset FROM audits WHERE excluded") == [("halueval",)]
