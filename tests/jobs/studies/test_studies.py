"""Every study on a tiny model, and the report in a browser."""

import csv
import importlib
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numba
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from conftest import Command
from tiny import REPOSITORY_ROOT, add_dataset, fill_cache, make_random_items
from tsplat.data.items import make_item
from tsplat.io.hashing import compute_digest
from tsplat.workspace import Workspace
from tsplat_jobs import api, studies
from tsplat_jobs.report.sections import build_sections
from tsplat_jobs.results.caches import choose_caches
from tsplat_jobs.results.comparison import compare_grid, compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Table
from tsplat_jobs.results.variants import THREE_STREAM
from tsplat_jobs.studies import STUDIES, base
from tsplat_readers import registry
from tsplat_readers.analysis import representations

MODEL = "llama-3.1-8b"
UNESCAPED_TEXT = "=cmd() <script>document.title='x'</script> $\\input{a}$ 5% & "
TARGETS = ("arc-challenge", "openbookqa", "vitaminc")
OPTIONS = ("--donors", "arc-challenge", "--targets", ",".join(TARGETS), "--epochs", 1)


@dataclass(frozen=True)
class CompletedStudies:
    """A workspace after `train-grid` and `study all`. Tests that add runs use `copy_workspace`."""

    tsplat: Command
    stdout: str
    stderr: str
    results: ModelResults

    def build_tables(self, study):
        return [output for output in STUDIES[study].build_outputs(self.results) if isinstance(output, Table)]

    def copy_workspace(self, directory, *ignored_patterns):
        shutil.copytree(self.tsplat.workspace.location, directory, ignore=shutil.ignore_patterns(*ignored_patterns))
        return Workspace(directory)


def load_results(workspace):
    return ModelResults(workspace.catalog, MODEL, choose_caches(workspace.catalog).cache_ids[MODEL])


@pytest.fixture(scope="module")
def completed(module_tsplat, llama):
    # Compiling UMAP takes far longer than interpreting it on 14 points.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.config, "DISABLE_JIT", True)
        importlib.import_module("umap")
    tsplat, workspace = module_tsplat, module_tsplat.workspace
    Path(workspace.location, "tsplat.toml").write_text(f'[models]\n"{MODEL}" = "{llama}"')
    add_dataset(workspace, "arc-challenge", "reasoning", train=make_random_items(20, 1), test=make_random_items(20, 2))
    add_dataset(workspace, "openbookqa", "reasoning", test=make_random_items(16, 4))
    claims = [item.candidates[:2] for item in make_random_items(7, 3)]
    pairs = [
        make_item(f"{UNESCAPED_TEXT}{index} {label}", pair, label)
        for index, pair in enumerate(claims)
        for label in (0, 1)
    ]
    add_dataset(workspace, "vitaminc", "factual", test=pairs)
    for name in TARGETS:
        fill_cache(workspace, MODEL, name, shard_items=100)
    tsplat("train-grid", *OPTIONS, "--seeds", "0,1")
    stdout = tsplat("study", "all", *OPTIONS)
    return CompletedStudies(tsplat, stdout, tsplat.err, load_results(workspace))


@pytest.fixture(scope="module")
def page_path(completed, tmp_path_factory):
    """The report, written from a copy of the workspace that has only the catalog."""
    workspace = completed.copy_workspace(tmp_path_factory.mktemp("report") / "copy", "activations", "detectors")
    return Path(Command(workspace)("report").strip())


def test_every_study_runs_and_shared_runs_are_trained_once(completed):
    tsplat = completed.tsplat
    assert "Runs in all: 25." in completed.stderr and "Trained already: 3." in completed.stderr
    assert all(study.title in completed.stdout for study in STUDIES.values())
    assert tsplat.query_rows("SELECT count(*) = count(DISTINCT run_id) FROM run_records") == [(True,)]
    assert tsplat.query_rows("SELECT count(*) = count(DISTINCT (method, seed, target)) FROM results") == [(True,)]
    catalog_files = tsplat.workspace.storage.list_sizes("catalog")
    assert tsplat("study", "all", *OPTIONS) == completed.stdout
    assert tsplat.workspace.storage.list_sizes("catalog") == catalog_files


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_is_presented_without_the_others(completed, study):
    outputs = STUDIES[study].build_outputs(completed.results)
    assert outputs and all(output.caption in completed.stdout for output in outputs)


def test_measure_ids_extend_those_of_format_1_with_later_algorithm_versions(completed):
    query = "SELECT DISTINCT measure_id, analysis, cache_id, run_id, target, version, n_items FROM measures"
    measures = completed.tsplat.query_rows(query)
    assert sorted(analysis for _, analysis, *_ in measures) == ["context", "layers", "layers", "layers", "wording"]
    for measure_id, analysis, cache_id, run_id, target, version, n_items in measures:
        subset_id = compute_digest(target, "test", version, n_items)
        versions = ["three-stream-plus/2"] if analysis == "wording" else []
        assert measure_id == compute_digest(analysis, MODEL, cache_id, subset_id, run_id, *versions)


def test_wording_is_measured_again_after_an_algorithm_version_changes(workspace, llama, monkeypatch):
    add_dataset(workspace, "mine", train=make_random_items(20, 1), test=make_random_items(20, 2))
    settings = fill_cache(workspace, llama, "mine", shard_items=100)
    options = {"seeds": [0], "epochs": 1, "executor": "local", "progress": False}

    def build_r2_values():
        outputs = STUDIES["wording"].build_outputs(ModelResults(workspace.catalog, settings.model, settings.id))
        return [output.rows[-1][2].value for output in outputs if isinstance(output, Table)]

    with monkeypatch.context() as patch:
        # Version 1 is stored as format 1 stored it, with no version in `figures`, and with a recognizable R².
        patch.setitem(registry.KINDS, "plus", replace(registry.KINDS["plus"], algorithm_version=1))
        patch.setattr(base, "_format_version_key", lambda method: "unused")
        patch.setattr(representations, "measure_wording_leakage", lambda *_: {"r2": 7.0, "retrieval": 1.0})
        api.run_study(workspace, "wording", **options)
    assert build_r2_values() == [7.0]

    api.train_grid(workspace, methods="three-stream-plus", **options)
    assert build_r2_values() == []

    api.run_study(workspace, "wording", **options)
    query = "SELECT figures['r2'] FROM measure_records WHERE subject = 'three-stream-plus' ORDER BY record_id"
    old_r2, new_r2 = workspace.sql(query)[0].to_pylist()
    assert old_r2 == 7.0 and new_r2 <= 1
    assert build_r2_values() == [new_r2]


def test_the_summary_equals_the_transfer_view_and_no_section_is_empty(completed, page_path):
    for table_name, column in (("summary-1", "ood_accuracy"), ("summary-2", "id_accuracy")):
        _, *rows, _ = csv.reader((page_path.parent / f"tables/{table_name}.csv").read_text().splitlines())
        expected = dict(completed.tsplat.query_rows(f"SELECT method, 100 * avg({column}) FROM transfer GROUP BY 1"))
        assert len(expected) == 9
        assert {method: float(accuracy) for method, accuracy, *_ in rows} == pytest.approx(expected)
    assert "Nothing here yet" not in page_path.read_text()


def test_each_variant_scores_differently(completed):
    query = "SELECT sum(score) FROM scores JOIN runs USING (run_id) WHERE seed = 0 GROUP BY run_id"
    score_sums = completed.tsplat.query_rows(query)
    assert len(set(score_sums)) == len(score_sums) == 24


def test_the_controls_have_separate_caches(completed):
    tsplat = completed.tsplat
    token_counts = dict(tsplat.query_rows("SELECT control, sum(n_tokens) FROM all_extractions GROUP BY 1"))
    assert token_counts["no-question"] < token_counts[None] / 2 and token_counts["random-weights"] == token_counts[None]
    assert tsplat.workspace.activations(MODEL, "openbookqa").settings.control is None
    assert tsplat.query_rows("SELECT count(DISTINCT cache_id) FROM results") == [(1,)]
    assert choose_caches(tsplat.workspace.catalog).omitted == []


def test_late_fusion_and_codes_agree_with_sql_over_the_scores(completed):
    tsplat = completed.tsplat
    source = (
        "FROM scores JOIN runs USING (run_id) JOIN candidates USING (item_id, candidate) WHERE target = 'openbookqa'"
    )
    columns = ", ".join(
        f"max(details['{name}']) FILTER (is_correct) > max(details['{name}']) FILTER (NOT is_correct)"
        for name in ("motion", "direction", "region")
    )
    is_correct = np.array(tsplat.query_rows(f"SELECT {columns} {source} AND method = 'late-fusion' GROUP BY item_id"))
    _, *streams, fused_cell, oracle, motion_only_count, _, _ = completed.build_tables("late-fusion")[0].rows[1]
    assert [cell.value for cell in (*streams, oracle)] == pytest.approx(
        [*100 * is_correct.mean(0), 100 * is_correct.any(1).mean()]
    )
    assert motion_only_count == (is_correct == [True, False, False]).all(1).sum()
    query = "SELECT 100 * ci_low, 100 * ci_high FROM results WHERE method = 'late-fusion' AND target = 'openbookqa'"
    assert [(fused_cell.low, fused_cell.high)] == tsplat.query_rows(query)

    votes = tsplat.query_rows(
        f"SELECT greatest(sum(is_correct::INT), sum(1 - is_correct::INT)), count(*) {source} "
        "AND method = 'three-stream' AND variant = 'standard' AND seed = 0 GROUP BY details['code']"
    )
    _, n_codes, _, vote, *_ = completed.build_tables("codes")[0].rows[1]
    assert (n_codes.value, vote.value) == pytest.approx((len(votes), 100 * np.divide(*np.sum(votes, 0, dtype=float))))


def test_published_means_cover_only_the_targets_that_are_present(completed):
    table = completed.build_tables("ablation")[0]
    row = dict(zip(table.header, table.rows[3], strict=True))
    assert row["Avg of 2"].published == pytest.approx((74.7 + 79.4) / 2) and row["OOD of 1"].published == 79.4
    query = "SELECT avg(accuracy) FROM results WHERE method = 'three-stream' AND family = 'reasoning'"
    assert row["Avg of 2"].value == pytest.approx(100 * completed.tsplat.query_rows(query)[0][0])
    cells = [cell for row in completed.build_tables("depth")[0].rows for cell in row if isinstance(cell, Number)]
    assert not any(cell.published for cell in cells)


def test_runs_of_other_sizes_are_not_mixed_into_a_comparison(completed, tmp_path):
    workspace = completed.copy_workspace(tmp_path / "copy")
    Command(workspace)("study", "codes", *OPTIONS, "--limit", 10)
    results = load_results(workspace)
    for (comparison,) in (compare_grid(results), compare_variants(results, [THREE_STREAM])):
        evaluations = [run.evaluations["openbookqa"] for run in comparison.runs[THREE_STREAM]]
        assert {(evaluation.n_train, evaluation.n_items) for evaluation in evaluations} == {(18, 16)}


def test_the_documented_module_and_one_registry_entry_add_a_study(workspace, llama, tmp_path, monkeypatch, capsys):
    (source,) = re.findall(r"```python\n(.*?)```", REPOSITORY_ROOT.joinpath("docs/studies.md").read_text(), re.S)
    (tmp_path / "narrow.py").write_text(source)
    monkeypatch.setattr(studies, "__path__", [*studies.__path__, str(tmp_path)])
    monkeypatch.setitem(STUDIES, "narrow", studies.load_study("narrow"))
    add_dataset(workspace, "mine", train=make_random_items(20, 1), test=make_random_items(20, 2))
    fill_cache(workspace, llama, "mine")

    result = api.run_study(workspace, "narrow", epochs=1, executor="local", progress=False)
    assert capsys.readouterr().out == ""
    accuracies, differences, _ = result.tables
    query = "SELECT 100 * accuracy FROM all_results WHERE split = 'test' ORDER BY variant"
    standard_accuracy, narrow_accuracy = workspace.sql(query)[0].to_pylist()
    actual = {row[0]: row[accuracies.header.index("mine (n=20)")].value for row in accuracies.rows[:2]}
    assert result.n_runs == 2 and actual == {"motion": standard_accuracy, "motion (width-64)": narrow_accuracy}
    assert differences.rows[0][differences.header.index("In-domain")].value == pytest.approx(
        standard_accuracy - narrow_accuracy
    )
    sections = build_sections(workspace.catalog, choose_caches(workspace.catalog))
    assert [section.outputs for section in sections if section.name == "narrow"] == [result.tables]


def test_a_failed_measurement_is_an_error_and_the_other_tables_are_printed(tsplat, llama):
    for name, item_count in (("large", 20), ("single", 1)):
        add_dataset(tsplat.workspace, name, test=make_random_items(item_count, 2))
        fill_cache(tsplat.workspace, llama, name)
    assert "layers on single: " in tsplat("study", "layers", "--targets", "large,single", code=1)
    assert "large (n=20)" in tsplat.out and "single (n=1" not in tsplat.out


def test_the_page_renders_offline_in_a_browser(page_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, requested_urls = browser.new_page(offline=True), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 12 and min(widths) > 300
        assert [url for url in requested_urls if not url.startswith("data:")] == [page_path.as_uri()]
        assert page.title() == "tsplat report" and page.locator("script").count() == 0
        grid_text = page.locator("#grid").inner_text()
        assert "published 74.2" in grid_text and "rebuilt" in grid_text
        page.locator("#items summary", has_text="VitaminC").click(position={"x": 5, "y": 5})
        assert UNESCAPED_TEXT in page.locator("#items").inner_text()
        links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
        assert all((page_path.parent / link).exists() for link in links if not link.startswith("#"))
