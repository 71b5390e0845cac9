import gzip
import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

from benchmark_files import (
    PARQUET,
    ROW_COUNT,
    STORY_CLOZE,
    encode_csv,
    encode_jsonl,
    generate_questions,
    make_benchmark_files,
    make_claim_row,
    make_keyed_row,
    make_trivia_row,
    write_files,
)
from loopback_hub import serve_hub
from tiny import REPOSITORY_ROOT
from tsplat.data.benchmarks import BENCHMARKS, BenchmarkUnavailableError, load_benchmark
from tsplat.data.splits import DONOR_CAP
from tsplat.errors import TsplatError

REAL_DATA = REPOSITORY_ROOT.parent / "shared/data"
LOCAL_FILES, HOSTED_FILES = make_benchmark_files()
ARC_TEST = "arc/ARC-Easy-Test.jsonl"
DONORS = ["arc-challenge", "arc-easy", "openbookqa", "commonsenseqa", "socialiqa", "hellaswag"]
FAMILIES = {
    "reasoning": [*DONORS, "mmlu", "storycloze"],
    "factual": ["factor-wiki", "factor-news", "factor-expert", "vitaminc"],
    "other": ["factor-expert-clean", "triviaqa", "halueval"],
}
NAMES = [name for names in FAMILIES.values() for name in names]


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """Direct all downloads to a loopback server, and into an empty cache."""
    with serve_hub(tmp_path, monkeypatch) as server:
        server.files = dict(HOSTED_FILES)
        yield server


@pytest.fixture
def load_local(tmp_path):
    return lambda name, files=LOCAL_FILES: load_benchmark(name, write_files(tmp_path / "data", files))


def get_test_items(benchmark):
    return benchmark.splits["test"].items


def get_correct_answer(item):
    return item.candidates[item.label]


def test_the_import_needs_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import tsplat.data.benchmarks;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["tsplat"]


def test_donors_and_families_are_the_papers():
    assert [name for name in NAMES if "train" in BENCHMARKS[name].splits] == DONORS
    for family, expected in FAMILIES.items():
        assert [name for name in BENCHMARKS if name in NAMES and BENCHMARKS[name].family == family] == expected


@pytest.mark.parametrize("name", NAMES)
def test_local_files_give_the_correct_answers_with_and_without_gzip(name, load_local, host, tmp_path):
    uncompressed_benchmark = load_local(name)
    assert list(uncompressed_benchmark.splits) == (
        ["train", "val", "test"] if "train" in BENCHMARKS[name].splits else ["test"]
    )
    assert len(get_test_items(uncompressed_benchmark)) == ROW_COUNT
    gzip_files = {f"{file}.gz": gzip.compress(content) for file, content in LOCAL_FILES.items()}
    for split, gzip_split in load_benchmark(name, write_files(tmp_path / "zipped", gzip_files)).splits.items():
        assert (gzip_split.items, gzip_split.source.sha256) == (
            uncompressed_benchmark.splits[split].items,
            uncompressed_benchmark.splits[split].source.sha256,
        )
        assert all(get_correct_answer(item).startswith("correct") for item in gzip_split.items)
        assert {item.completion for item in gzip_split.items} == {
            name.startswith(("hellaswag", "storycloze", "factor"))
        }
        assert str(tmp_path) not in gzip_split.source.location
    assert host.requests == []


@pytest.mark.parametrize("name", [name for name in NAMES if name != "storycloze"])
def test_downloads_give_the_same_items_and_are_kept_for_offline_use(name, load_local, host, monkeypatch):
    local_benchmark, downloaded_benchmark = load_local(name), load_benchmark(name, None)
    assert list(downloaded_benchmark.splits) == list(local_benchmark.splits)
    for split, downloaded_split in downloaded_benchmark.splits.items():
        assert (downloaded_split.items, downloaded_split.source.n_rows) == (
            local_benchmark.splits[split].items,
            local_benchmark.splits[split].source.n_rows,
        )
        hosted_content = HOSTED_FILES[re.sub("@[0-9a-f]{40}", "", downloaded_split.source.location)]
        assert downloaded_split.source.sha256 == hashlib.sha256(hosted_content).hexdigest()
    host.requests.clear()
    assert load_benchmark(name, None) == downloaded_benchmark
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_benchmark(name, None) == downloaded_benchmark
    assert host.requests == []


def test_a_local_subset_is_recorded_and_the_missing_split_is_downloaded(load_local):
    subset_path = "hellaswag/hellaswag_val.activitynet.jsonl"
    splits = load_local("hellaswag", {subset_path: LOCAL_FILES["hellaswag/hellaswag_val.jsonl"]}).splits
    source = splits["test"].source
    assert (source.location, source.n_rows, source.n_published) == (subset_path, ROW_COUNT, 10_042)
    assert splits["train"].source.location.startswith("Rowan/hellaswag@")


def test_the_full_file_is_preferred_to_a_subset_and_no_file_is_read_twice(load_local):
    anatomy_path = "mmlu/test/anatomy_test.csv"
    files = LOCAL_FILES | {
        "halueval/qa_data.first1000.json": b"unread",
        f"{anatomy_path}.gz": gzip.compress(LOCAL_FILES[anatomy_path]),
    }
    assert load_local("halueval", files).splits["test"].source.location == "halueval/qa_data.json"
    assert len(get_test_items(load_local("mmlu", files))) == ROW_COUNT


def test_a_target_loads_without_its_training_split(host):
    del host.files[f"Rowan/hellaswag/data/train{PARQUET}"]
    benchmark = load_benchmark("hellaswag", None)
    assert (list(benchmark.splits), list(benchmark.unavailable)) == (["test"], ["train"])
    assert re.search(r"404.*hellaswag/hellaswag_train\.jsonl.*--data-dir", benchmark.unavailable["train"])


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize(("name", "file"), [("factor-wiki", "factor/wiki_factor.csv"), ("socialiqa", "dev-labels.lst")])
def test_an_unavailable_split_names_its_file_and_directory(name, file, offline, host, tmp_path, monkeypatch):
    host.files.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(BenchmarkUnavailableError, match="HF_HUB_OFFLINE" if offline else "404") as error_info:
        load_benchmark(name, tmp_path)
    assert f"{file} in {tmp_path}" in str(error_info.value)
    assert bool(host.requests) != offline


def test_story_cloze_comes_only_from_its_authors_file(load_local, host):
    with pytest.raises(BenchmarkUnavailableError, match=r"form at https://.*storycloze/test\.csv"):
        load_benchmark("storycloze", None)
    item = get_test_items(load_local("storycloze", {"storycloze/test.csv": LOCAL_FILES[STORY_CLOZE]}))[0]
    assert item.context.startswith("One. Two. Three. Which")
    assert host.requests == []


def test_an_interrupted_transfer_is_not_cached(host):
    host.truncates_responses = True
    with pytest.raises(BenchmarkUnavailableError, match="without sending complete message body"):
        load_benchmark("factor-news", None)
    host.truncates_responses = False
    assert len(get_test_items(load_benchmark("factor-news", None))) == ROW_COUNT


@pytest.mark.parametrize("name", ["mmlu", "factor-news"])
def test_a_rate_limited_download_is_retried(name, host, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    host.rate_limited_count = 3
    assert len(get_test_items(load_benchmark(name, None))) == ROW_COUNT
    assert host.rate_limited_count == 0


@pytest.mark.parametrize("name", ["mmlu", "factor-news"])
def test_an_unreachable_server_is_reported_with_the_download_command(name, host, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    host.stop()
    with pytest.raises(BenchmarkUnavailableError, match=r"cannot reach the server: .*refused.*`tsplat download`"):
        load_benchmark(name, None)


@pytest.mark.parametrize("name", ["mmlu", "triviaqa"])
def test_deleting_a_corrupt_download_allows_a_new_one(name, host):
    host.files = dict.fromkeys(HOSTED_FILES, b"<html>Please sign in</html>")
    with pytest.raises(BenchmarkUnavailableError, match="Delete it") as error_info:
        load_benchmark(name, None)
    Path(re.match("Cannot read (.+?): ", str(error_info.value))[1]).unlink()
    host.files = HOSTED_FILES
    assert len(get_test_items(load_benchmark(name, None))) == ROW_COUNT


def test_an_invalid_name_or_directory_is_rejected(tmp_path):
    with pytest.raises(TsplatError, match="Did you mean 'arc-easy'"):
        load_benchmark("arc_easy", None)
    for path in (tmp_path / "missing", write_files(tmp_path, {"file": b""}) / "file"):
        with pytest.raises(TsplatError, match="is not a directory"):
            load_benchmark("arc-easy", path)


@pytest.mark.parametrize(
    ("name", "file", "content", "cause"),
    [
        ("arc-easy", ARC_TEST, b"", "the file is empty"),
        ("arc-easy", ARC_TEST, LOCAL_FILES[ARC_TEST][:-9], f"line {ROW_COUNT} is not JSON"),
        ("arc-easy", ARC_TEST, b"[1]\n", ""),
        ("arc-easy", ARC_TEST, b'{"id": "q"}\n', "no field 'question'"),
        ("arc-easy", ARC_TEST, encode_jsonl([make_keyed_row("Q", ["a", "b"], "AB", "")]), "'' is not one of A, B"),
        ("arc-easy", f"{ARC_TEST}.gz", gzip.compress(LOCAL_FILES[ARC_TEST])[:-30], "ended before"),
        ("arc-easy", "arc/ARC-Easy-Train.jsonl.gz", b"uncompressed text", "Not a gzipped file"),
        ("socialiqa", "socialiqa/dev-labels.lst", b"1\n2\n", f"expected {ROW_COUNT} labels, .* got 2"),
        ("socialiqa", "socialiqa/dev-labels.lst", b"0\n" * ROW_COUNT, "'0' is not one of 1, 2, 3"),
        ("socialiqa", "socialiqa/dev-labels.lst", None, "No such file"),
        ("mmlu", "mmlu/test/anatomy_test.csv", b"Q,a,b\n", "row 1: expected 6 cells, got 3"),
        ("mmlu", "mmlu/test/anatomy_test.csv", b"caf\xe9,a,b,c,d,A\n", "utf-8"),
        ("factor-news", "factor/news_factor.csv", b'a,b\n1,"cut', "unexpected end"),
        ("factor-news", "factor/news_factor.csv", b"only,a,header\n", "no usable rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_file_is_named_and_not_replaced_by_a_download(name, file, content, cause, load_local, host):
    files = {filename: LOCAL_FILES[filename] for filename in LOCAL_FILES if filename != file.removesuffix(".gz")}
    with pytest.raises(TsplatError, match=f"{re.escape(file)}.*{cause}") as error_info:
        load_local(name, files if content is None else files | {file: content})
    assert not isinstance(error_info.value, BenchmarkUnavailableError)
    assert host.requests == []


@pytest.mark.parametrize("keys", ["1234", "123", "ABC", "ABCDE", "DCBA"])
def test_an_answer_key_is_looked_up_in_the_items_own_keys(keys, load_local):
    row = make_keyed_row("Q", [f"choice {key}" for key in keys], keys, keys[1])
    (item,) = get_test_items(load_local("arc-easy", {ARC_TEST: encode_jsonl([row])}))
    assert (item.label, len(item.candidates)) == (1, len(keys))


def test_cells_that_look_like_nulls_or_numbers_stay_text(load_local):
    choices = ("None", "N/A", "null", "007")
    (item,) = get_test_items(
        load_local("mmlu", {"mmlu/test/formal_logic_test.csv": encode_csv([["NaN", *choices, "D"]])})
    )
    assert (item.context, item.candidates, get_correct_answer(item)) == ("NaN", choices, "007")
    assert item.meta == {"subject": "formal_logic"}


def test_repeated_choices_are_merged_and_unusable_rows_are_counted(load_local):
    rows = [make_keyed_row("Q", choices, "ABC", "B") for choices in (["cat", "cat", "dog"], ["", "a", "b"], ["a"] * 3)]
    test_split = load_local("arc-easy", {ARC_TEST: encode_jsonl(rows)}).splits["test"]
    assert [(item.candidates, item.label, item.merged_count) for item in test_split.items] == [(("cat", "dog"), 0, 1)]
    assert (test_split.source.n_rows, test_split.source.n_unusable) == (3, 2)


def test_a_donor_is_deduplicated_capped_and_split(load_local):
    rows = [
        make_keyed_row(stem, choices, "AB", "AB"[label])
        for _, stem, choices, label in generate_questions("any", 2, DONOR_CAP + 7)
    ]
    splits = load_local(
        "arc-easy", {"arc/ARC-Easy-Train.jsonl": encode_jsonl(rows), ARC_TEST: encode_jsonl(rows[:2])}
    ).splits
    assert [len(split.items) for split in splits.values()] == [9_000, 1_000, 2]
    assert (splits["train"].n_leaked, splits["train"].n_capped) == (2, 5)


@pytest.mark.parametrize("name", ["factor-news", "factor-expert-clean", "vitaminc", "triviaqa", "halueval"])
def test_shuffling_puts_the_correct_answer_at_every_index(name, load_local):
    items = get_test_items(load_local(name))
    assert {item.label for item in items} == set(range(len(items[0].candidates)))


def test_a_shuffle_does_not_depend_on_the_other_rows(load_local):
    all_items = get_test_items(load_local("halueval"))
    remaining_lines = b"".join(LOCAL_FILES["halueval/qa_data.json"].splitlines(keepends=True)[3:])
    assert get_test_items(load_local("halueval", {"halueval/qa_data.json": remaining_lines})) == all_items[3:]


def test_factor_keeps_its_own_spacing_unless_cleaned(load_local):
    published_items, clean_items = (
        get_test_items(load_local("factor-expert"))[:3],
        get_test_items(load_local("factor-expert-clean"))[:3],
    )
    expected = [("On expert 0:", False, "0"), ("On expert 1: ", False, "0"), ("On expert 2:\n", False, "1")]
    for items in (published_items, clean_items):
        assert [(item.context, item.spaced, item.group_id) for item in items] == expected
    assert (get_correct_answer(published_items[0]), get_correct_answer(clean_items[0])) == (
        "correct , and  0 .",
        "correct, and 0.",
    )


def test_vitaminc_pairs_the_first_undisputed_claim_with_three_refuted_ones_at_most(load_local):
    claims = [("both", "SUPPORTS"), ("both", "REFUTES"), ("unsure", "NOT ENOUGH INFO"), ("yes", "SUPPORTS")]
    claims += [("also", "SUPPORTS"), *((claim, "REFUTES") for claim in ("a", "a", "b", "c", "d"))]
    rows = [make_claim_row(f"x{index}", "Seen", claim, label) for index, (claim, label) in enumerate(claims)]
    rows += [
        make_claim_row("y", "Alone", "yes", "SUPPORTS"),
        make_claim_row("a", "Seen", "fever", "REFUTES") | {"FEVER_id": "7"},
    ]
    test_split = load_local("vitaminc", {"vitaminc/test.jsonl": encode_jsonl(reversed(rows))}).splits["test"]
    (item,) = test_split.items
    assert (item.context, sorted(item.candidates), get_correct_answer(item)) == ("Seen", ["a", "b", "c", "yes"], "yes")
    assert (item.group_id, item.source_id, test_split.source.n_rows, test_split.source.n_unusable) == (
        "Page",
        "x3",
        11,
        1,
    )


def test_triviaqa_pairs_the_first_alias_with_the_first_incorrect_answer(load_local):
    rows = [
        make_trivia_row("Kept?", [True, True, False, False, True]),
        make_trivia_row("All correct?", [True] * 5),
        make_trivia_row("Improper?", ["nan", False, False, False, False], improper=True),
    ]
    (item,) = get_test_items(load_local("triviaqa", {"triviaqa/EVOUNA_TQ.json": json.dumps(rows).encode()}))
    assert (sorted(item.candidates), get_correct_answer(item)) == (["chatgpt says so", "correct"], "correct")


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the publishers' files")
@pytest.mark.parametrize(
    ("name", "item_count", "chance", "n_leaked", "is_subset"),
    [
        ("arc-challenge", 1_172, 25.0, 0, False),
        ("arc-easy", 2_376, 25.0, 3, False),
        ("openbookqa", 500, 25.0, 14, False),
        ("commonsenseqa", 1_221, 20.1, 0, False),
        ("socialiqa", 1_954, 33.4, 0, False),
        ("hellaswag", 3_243, 25.0, 0, True),
        ("mmlu", 14_042, 25.0, 0, False),
        ("factor-news", 1_036, 25.0, 0, False),
        ("factor-expert", 236, 25.0, 0, False),
        ("factor-expert-clean", 236, 25.1, 0, False),
        ("vitaminc", 8_116, 47.1, 0, False),
        ("triviaqa", 677, 50.0, 0, False),
        ("halueval", 1_000, 50.0, 0, True),
    ],
)
def test_the_published_files_have_the_expected_item_counts_and_chance_accuracy(
    name, item_count, chance, n_leaked, is_subset, host
):
    host.files.clear()
    splits = load_benchmark(name, REAL_DATA).splits
    test_split = splits["test"]
    assert len({item.id for item in test_split.items}) == len(test_split.items) == item_count
    assert round(100 * sum(1 / len(item.candidates) for item in test_split.items) / item_count, 1) == chance
    assert sum(split.n_leaked for split in splits.values()) == n_leaked
    assert (test_split.source.n_rows < test_split.source.n_published) == is_subset
