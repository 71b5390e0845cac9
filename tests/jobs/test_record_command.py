"""`tsplat record`: scores that were computed outside tsplat."""

from pathlib import Path

from tiny import add_dataset, make_random_items, write_jsonl


def test_recorded_scores_match_row_ids_after_unicode_normalization(tsplat, tmp_path):
    rows = [
        {"id": f"caf\u00e9 {index}", "question": f"{index}?", "choices": ["yes", "no"], "answer": "A"}
        for index in range(4)
    ]
    tsplat("ingest", "--file", write_jsonl(tmp_path / "mine.jsonl", rows), "--name", "mine", "--split", "test")
    valid_rows = [{"id": f"cafe\u0301 {index}", "scores": [index, 0.5]} for index in range(4)]

    def run_record_command(lines, code=1, model="org/m"):
        options = ("--model", model, "--method", "judge", "--target", "mine")
        return tsplat("record", write_jsonl(tmp_path / "scores.jsonl", lines), *options, code=code)

    run_record_command([*valid_rows, {"id": "from the training split", "scores": [1, 2]}], code=0)
    assert "1 of its 4 items have none: ['caf\u00e9 0']" in run_record_command(valid_rows[1:])
    assert "stored name 'org/m'" in run_record_command(valid_rows, model="M")
    assert "is empty" in run_record_command([])
    assert "line 5: it repeats an id" in run_record_command([*valid_rows, valid_rows[0]])
    assert "line 1: it has a score that is not written as a number" in run_record_command(
        [valid_rows[0] | {"scores": ["1", "2"]}]
    )
    assert tsplat.query_rows("SELECT accuracy FROM results") == [(0.75,)]


def test_recorded_scores_replace_earlier_ones_and_must_cover_every_item(tsplat, tmp_path):
    items = make_random_items(20, 1)
    add_dataset(tsplat.workspace, "a", train=make_random_items(30), test=items)

    def run_record_command(correct_count, scored_items=items, code=0, method="judge"):
        rows = [
            {
                "id": item.id,
                "scores": [
                    int((candidate == item.label) == (index < correct_count))
                    for candidate in range(len(item.candidates))
                ],
            }
            for index, item in enumerate(scored_items)
        ]
        options = ("--model", "m", "--method", method, "--target", "a", "--donor", "a")
        return tsplat("record", write_jsonl(tmp_path / "scores.jsonl", rows[::-1]), *options, code=code)

    run_record_command(5)
    run_record_command(15)
    assert tsplat.query_rows("SELECT method, accuracy, is_ood FROM results") == [("judge", 0.75, False)]
    assert tsplat.query_rows("SELECT count(*) FROM scores") == [(sum(len(item.candidates) for item in items),)]
    first_item, *remaining_items = sorted(items, key=lambda item: item.id)
    assert f"1 of its 20 items have none: ['{first_item.id}']" in run_record_command(5, remaining_items, code=1)
    assert "cannot name" in run_record_command(5, code=1, method="probe")
    assert "judge" in Path(tsplat("report").strip()).read_text()
