"""Exported detectors, and scores that are computed without a cache."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tiny import (
    add_dataset,
    build_model,
    fill_cache,
    make_random_items,
    make_random_rows,
    run_plain_pass,
    save_model,
    tokenizer,
    write_jsonl,
)
from tsplat.data.items import make_item
from tsplat.errors import TsplatError
from tsplat_jobs import api
from tsplat_readers import live, serialization


def train_detector(workspace, model, method, splits=None, **options):
    """Extract the dataset `mine` with `options`, train `method` on it for one epoch, and return the run id."""
    add_dataset(workspace, "mine", **splits or {"train": make_random_items(40, 1), "test": make_random_items(30, 2)})
    fill_cache(workspace, model, "mine", **options)
    grid = api.train_grid(
        workspace, donors="mine", targets="mine", methods=method, seeds=[0], epochs=1, executor="local", progress=False
    )
    (run_id,) = grid.results["run_id"].to_pylist()
    return run_id


@pytest.mark.parametrize(
    ("method", "options"),
    [("three-stream", {"prompt": "qa"}), ("probe", {"keep_tokens": "last"}), ("direction", {"bits": 8})],
)
def test_live_scores_equal_cached_scores_in_input_order(tsplat, llama, tmp_path, monkeypatch, method, options):
    monkeypatch.setattr(live, "_CHUNK_ITEMS", 11)
    monkeypatch.setattr(live, "_BATCH_STATES", 4 * 60)
    run_id = train_detector(tsplat.workspace, llama, method, **options)
    cached_scores = dict(tsplat.query_rows("SELECT item_id, list(score ORDER BY candidate) FROM scores GROUP BY 1"))
    rows = [
        {"id": index, "question": row["question"], "choices": [row["choices"][0], *row["choices"]]}
        for index, row in enumerate(make_random_rows(30, 2))
    ]
    stdout = tsplat("score", "--detector", run_id[:8], write_jsonl(tmp_path / "new.jsonl", rows))
    for index, (line, item) in enumerate(
        zip(map(json.loads, stdout.splitlines()), make_random_items(30, 2), strict=True)
    ):
        assert line["scores"] == pytest.approx([cached_scores[item.id][0], *cached_scores[item.id]], abs=2e-3)
        assert (line["id"], line["selected"]) == (str(index), line["scores"].index(max(line["scores"])))


def test_an_exported_detector_works_without_its_workspace_and_only_with_its_model(tsplat, tmp_path):
    model = save_model("llama", tmp_path / "model")
    tsplat("export", train_detector(tsplat.workspace, model, "direction"), tmp_path / "detector")
    assert "not empty" in tsplat("export", "", tmp_path / "model", code=1)
    item = make_random_items(30, 2)[0]
    cached_scores = [
        score
        for (score,) in tsplat.query_rows("SELECT score FROM scores WHERE item_id = ? ORDER BY candidate", item.id)
    ]
    shutil.rmtree(tsplat.workspace.location)
    moved_model = shutil.move(model, tmp_path / "moved")
    detector = live.LiveDetector.load(tmp_path / "detector", model=str(moved_model))
    assert detector.score(item.context, item.candidates) == pytest.approx(cached_scores, abs=2e-3)

    assert detector.score(item.context, item.candidates[:1]) == pytest.approx(cached_scores[:1], abs=2e-3)
    for invalid_call in (
        lambda: detector.score(item.context, "honey"),
        lambda: detector.score(item.context, [4, 5]),
        lambda: detector.p_correct(item.context, item.candidates),
        lambda: live.LiveDetector.load(tmp_path / "nowhere"),
    ):
        with pytest.raises(TsplatError):
            invalid_call()

    command = ("score", "--detector", tmp_path / "detector", write_jsonl(tmp_path / "new.jsonl", make_random_rows(2)))
    assert "no model directory" in tsplat(*command, code=1)
    assert "is not the model" in tsplat(*command, "--model", save_model("llama", tmp_path / "other", seed=1), code=1)
    (tmp_path / "detector/weights.safetensors").write_bytes(b"")
    assert "corrupt" in tsplat(*command, "--model", moved_model, code=1)


def encode_format_1(design, cache, completion, weights, step_threshold=None):
    description = {"format": 1, "design": design, "cache": cache}
    return {"detector.json": json.dumps(description, indent=2).encode(), "weights.safetensors": weights}


def make_items(item_count, seed, is_completion):
    """Return random items. `is_completion` maps an item's index to its `completion` flag."""
    return [
        make_item(item.context, item.candidates, item.label, completion=is_completion(index))
        for index, item in enumerate(make_random_items(item_count, seed))
    ]


def get_cached_outputs(tsplat, item, column="score"):
    query = f"SELECT {column} FROM scores WHERE item_id = ? ORDER BY candidate"
    return pytest.approx([value for (value,) in tsplat.query_rows(query, item.id)], abs=5e-3)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_scoring_defaults_to_the_donors_completion_setting(tsplat, llama, tmp_path, monkeypatch, stored_format):
    question = make_random_items(1, 2)[0]
    completion = make_item(question.context, question.candidates, 0, completion=True)
    multiline_item = make_item("the quick fox\n", ["  went to Paris", "  ate fish"], 0, completion=True)
    splits = {"train": make_items(40, 1, lambda _: True), "test": [question, completion, multiline_item]}
    with monkeypatch.context() as patch:
        if stored_format == 1:
            patch.setattr(serialization, "encode_detector", encode_format_1)
        run_id = train_detector(tsplat.workspace, llama, "three-stream-plus", splits, prompt="qa")
    tsplat("export", run_id, tmp_path / "detector")
    assert json.loads((tmp_path / "detector/detector.json").read_text())["format"] == 2

    path = write_jsonl(tmp_path / "new.jsonl", [{"question": question.context, "choices": question.candidates}])
    question_scores, completion_scores = get_cached_outputs(tsplat, question), get_cached_outputs(tsplat, completion)
    assert question_scores.expected != completion_scores
    for source in (run_id, tmp_path / "detector"):
        assert json.loads(tsplat("score", "--detector", source, path))["scores"] == completion_scores
    assert json.loads(tsplat("score", "--detector", run_id, path, "--no-completion"))["scores"] == question_scores

    detector = live.LiveDetector.load(tmp_path / "detector")
    for item, options in ((completion, {}), (multiline_item, {}), (question, {"completion": False})):
        assert detector.score(item.context, item.candidates, **options) == get_cached_outputs(tsplat, item)
        probabilities = [detector.p_correct(item.context, answer, **options) for answer in item.candidates]
        assert probabilities == get_cached_outputs(tsplat, item, "p_correct")

    description = json.loads((tmp_path / "detector/detector.json").read_text())
    weights = (tmp_path / "detector/weights.safetensors").read_bytes()
    format_1_detector = live.LiveDetector(encode_format_1(description["design"], description["cache"], None, weights))
    assert format_1_detector.score(question.context, question.candidates) == question_scores


@pytest.mark.parametrize("prompt", ["qa", "bare"])
def test_a_mixed_donor_needs_the_flag_if_the_prompt_changes_the_text(tsplat, llama, tmp_path, prompt):
    item = make_random_items(1, 2)[0]
    splits = {"train": make_items(40, 1, lambda index: index % 2 == 0), "test": [item]}
    run_id = train_detector(tsplat.workspace, llama, "calibrated-likelihood", splits, prompt=prompt)
    tsplat("export", run_id, tmp_path / "detector")
    detector = live.LiveDetector.load(tmp_path / "detector")
    path = write_jsonl(tmp_path / "new.jsonl", [{"question": item.context, "choices": item.candidates}])
    command = ("score", "--detector", run_id, path)
    if prompt == "qa":
        assert "--no-completion" in tsplat(*command, code=1)
        with pytest.raises(TsplatError, match="completion=False"):
            detector.p_correct(item.context, "fish")
        command += ("--no-completion",)
    assert json.loads(tsplat(*command))["scores"] == get_cached_outputs(tsplat, item)

    statements_path = write_jsonl(tmp_path / "statements.jsonl", [{"statement": "old cats ate fish"}])
    line = json.loads(tsplat("score", "--detector", run_id, statements_path))
    assert line["p_correct"] == pytest.approx([detector.p_correct("", "old cats ate fish")])


def test_a_probe_exports_without_torch_and_its_direction_gives_its_scores(tsplat, llama, tmp_path):
    run_id = train_detector(tsplat.workspace, llama, "probe")
    program = "import sys; sys.modules['torch'] = None; from tsplat_jobs.cli.main import main; main()"
    arguments = ["export", run_id, tmp_path / "detector", "--workspace", tsplat.workspace.location]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)

    detector, model, choices = live.LiveDetector.load(tmp_path / "detector"), build_model("llama"), ["fox", "lazy dog"]
    states = [run_plain_pass(model, tokenizer()(f"the quick {choice}").input_ids)[0] for choice in choices]
    difference = (states[0][-1] - states[1][-1])[list(detector.layers)]
    first_score, second_score = detector.score("the quick", choices)
    assert (difference * detector.directions.numpy()).sum() == pytest.approx(first_score - second_score, abs=2e-3)

    (tmp_path / "new.csv").write_text("question,A,B,C,D\nthe quick,fox,,dog,fox\nthe quick,fox,,dog,cats\n")
    repeated_output, distinct_output = map(
        json.loads, tsplat("score", "--detector", run_id, tmp_path / "new.csv").splitlines()
    )
    assert repeated_output["candidates"] == [0, None, 1, 0] and "candidates" not in distinct_output


def test_threads_share_a_detector_from_its_first_call(tsplat, llama, tmp_path, monkeypatch):
    tsplat("export", train_detector(tsplat.workspace, llama, "three-stream"), tmp_path / "detector")
    items, serial_detector = make_random_items(48, 3), live.LiveDetector.load(tmp_path / "detector")
    expected = [serial_detector.score(item.context, item.candidates) for item in items]

    load_engine = Mock(wraps=live.load_engine)
    monkeypatch.setattr(live, "load_engine", load_engine)
    detector, barrier = live.LiveDetector.load(tmp_path / "detector"), threading.Barrier(4)
    with ThreadPoolExecutor(barrier.parties, initializer=barrier.wait) as pool:
        assert list(pool.map(lambda item: detector.score(item.context, item.candidates), items)) == expected
    assert load_engine.call_count == 1
    with pytest.raises(TsplatError, match="Only a linear detector"):
        _ = detector.directions


def test_record_takes_the_output_of_score_and_selects_a_cache(tsplat, llama, tmp_path):
    run_id = train_detector(tsplat.workspace, llama, "probe", prompt="qa")
    bare_settings = fill_cache(tsplat.workspace, llama, "mine")
    rows = [row | {"choices": [row["choices"][0], *row["choices"]]} for row in make_random_rows(30, 2)]
    path = tmp_path / "scores.jsonl"
    path.write_text(tsplat("score", "--detector", run_id, write_jsonl(tmp_path / "new.jsonl", rows)))
    command = ("record", path, "--model", llama, "--target", "mine", "--method")
    tsplat(*command, "by-prompt", "--prompt", "qa")
    tsplat(*command, "by-cache", "--cache", bare_settings.id[:8])
    results = tsplat.query_rows("SELECT method, prompt, accuracy FROM all_results WHERE split = 'test' ORDER BY method")
    accuracy = results[-1][-1]
    assert results == [("by-cache", "bare", accuracy), ("by-prompt", "qa", accuracy), ("probe", "qa", accuracy)]
