"""The report's numbers on catalogs of synthetic scores, compared with SQL and with direct counts."""

import csv
import io
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from catalog_builder import TEST_ITEMS, CatalogBuilder, compute_percent, find_columns, find_rows, get_panels

from tsplat.catalog.records import EvaluationRecord
from tsplat.errors import TsplatError
from tsplat_jobs.api import write_report
from tsplat_jobs.paper import REASONING
from tsplat_jobs.report.formats import render_csv
from tsplat_jobs.report.latex import render_latex
from tsplat_jobs.results.comparison import compare_variants
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Number, Table
from tsplat_jobs.results.published import SUMMARY_DONORS, SUMMARY_FACTUAL_TARGETS, get_published_mean
from tsplat_jobs.results.variants import PROBE, THREE_STREAM_PLUS


@pytest.fixture
def builder(workspace, llama):
    return CatalogBuilder(workspace, llama)


def test_the_summary_equals_the_transfer_view_and_baselines_use_the_donors_items(builder):
    likelihood_accuracies = builder.add_run("likelihood", targets=TEST_ITEMS)
    probe_accuracies = {donor: builder.add_run("probe", donor, targets=TEST_ITEMS) for donor in "ab"}
    plus_accuracies = [builder.add_run("three-stream-plus", "a", seed, targets=TEST_ITEMS) for seed in (0, 1)]
    builder.add_run("three-stream-plus", "b", 0, targets=TEST_ITEMS)
    outputs = builder.build_outputs()

    unseen_columns, in_domain_columns = (
        {donor[0]: cells for donor, cells in find_columns(outputs["summary"], scope).items()}
        for scope in ("Unseen", "In-domain")
    )
    query = "SELECT donor, method, avg(id_accuracy) AS id, avg(ood_accuracy) AS ood FROM transfer GROUP BY ALL"
    transfer_rows = builder.catalog.query_rows(query)
    assert len(transfer_rows) == 6
    for row in transfer_rows:
        assert unseen_columns[row["donor"]][row["method"]].value == pytest.approx(100 * row["ood"], abs=1e-9)
        assert in_domain_columns[row["donor"]][row["method"]].value == pytest.approx(100 * row["id"], abs=1e-9)

    remaining_items = TEST_ITEMS["overlapping"][14:]
    expected = np.mean([compute_percent(likelihood_accuracies, items) for items in (TEST_ITEMS["b"], remaining_items)])
    assert unseen_columns["a"]["likelihood"].value == pytest.approx(expected)
    assert find_rows(outputs["summary"], "The targets")[0]["Targets"] == "b (n=60); overlapping (n=30, 14 left out)"
    left_out_counts = {row["Target"]: row["Left out"] for row in find_rows(outputs["grid"], "Test items that occur")}
    assert left_out_counts == {"overlapping": 14, "copied": 10}
    unaffected_row, *_ = find_rows(outputs["grid"], "Your datasets, trained on b")
    assert unaffected_row["overlapping (n=44)"].value == pytest.approx(
        compute_percent(likelihood_accuracies, TEST_ITEMS["overlapping"])
    )

    plus_mean = np.mean(
        [compute_percent(run, items) for run in plus_accuracies for items in (TEST_ITEMS["b"], remaining_items)]
    )
    means = {"likelihood": expected, "three-stream-plus": plus_mean, "probe": unseen_columns["a"]["probe"].value}
    differences = [row for row in find_rows(outputs["paired"], "Differences") if row["Donor"][0] == "a"]
    assert [row["Method"] for row in differences] == [max(means, key=means.get)] * 2
    for row in differences:
        assert row["Unseen"].value == pytest.approx(means[row["Method"]] - means[row["Against"]])

    columns = find_columns(outputs["summary"], "Mean over donors")
    donor_means = {scope: cells["probe"].value for scope, cells in columns.items()}
    assert donor_means == {
        "own: unseen": pytest.approx(np.mean([unseen_columns[donor]["probe"].value for donor in "ab"])),
        "own: in-domain": pytest.approx(
            np.mean([compute_percent(probe_accuracies[name], TEST_ITEMS[name]) for name in "ab"])
        ),
    }


def test_one_accuracy_has_the_stored_interval_in_every_table_and_plot(builder):
    builder.add_run("probe", "a")
    outputs = builder.build_outputs()
    (stored_result,) = builder.catalog.query_rows("FROM results WHERE target = 'b'")
    row = find_rows(outputs["grid"], "Your datasets")[0]
    (panel,) = get_panels(outputs["finding"][0])
    (summary_cells,) = find_columns(outputs["summary"], "Unseen").values()
    cells = [row["b (n=60)"], row["OOD of 1"], summary_cells["probe"], panel.points["probe"][0]]
    assert (
        cells
        == [Number(100 * stored_result["accuracy"], 100 * stored_result["ci_low"], 100 * stored_result["ci_high"])] * 4
    )


@pytest.mark.parametrize(
    ("likelihood_limit", "probe_limit", "motion_limit"), [(None, 10, None), (10, None, None), (None, 20, 10)]
)
def test_methods_scored_on_different_item_counts_get_complete_tables(
    builder, likelihood_limit, probe_limit, motion_limit
):
    accuracies = {
        "likelihood": builder.add_run("likelihood", limit=likelihood_limit),
        "probe": builder.add_run("probe", "a", limit=probe_limit),
        "motion": builder.add_run("motion", "a", 0, limit=motion_limit),
    }
    displayed_cells = set()
    for row in find_rows(builder.build_outputs()["grid"], "Your datasets"):
        for heading, cell in row.items():
            if heading[1:5] == " (n=" and row["Method"] != "(chance)":
                target, item_count = heading[0], int(heading[5:7])
                items = sorted(TEST_ITEMS[target], key=lambda item: item.id)[:item_count]
                assert cell.value == pytest.approx(compute_percent(accuracies[row["Method"]], items))
                displayed_cells.add((row["Method"], target, item_count))
    stored_cells = {
        tuple(row.values()) for row in builder.catalog.query_rows("SELECT method, target, n_items FROM results")
    }
    assert displayed_cells >= stored_cells | {(method, target, 10) for method in accuracies for target in "ab"}


def test_a_method_scored_on_fewer_targets_leaves_the_other_means_intact(builder):
    probe_accuracies = builder.add_run("probe", "b", targets=("a", "overlapping"))
    motion_accuracies = builder.add_run("motion", "b", 0, targets=["a"])
    outputs = builder.build_outputs()
    columns = find_columns(outputs["summary"], "Unseen")
    two_target_column, one_target_column = columns.values()
    expected = np.mean([compute_percent(probe_accuracies, TEST_ITEMS[name]) for name in ("a", "overlapping")])
    assert two_target_column["probe"].value == pytest.approx(expected) and two_target_column["motion"] is None
    assert list(columns)[1] == "b (36 items, 2 epochs, test set 2)"
    assert [one_target_column[name].value for name in ("probe", "motion")] == pytest.approx(
        [compute_percent(run, TEST_ITEMS["a"]) for run in (probe_accuracies, motion_accuracies)]
    )


def test_comparisons_show_steps_and_training_accuracy(builder):
    builder.add_run("probe", "a", train_accuracy=1.0)
    for seed, train_accuracy in enumerate((0.25, 0.35)):
        builder.add_run("three-stream-plus", "a", seed, signal=9, train_accuracy=train_accuracy)
    outputs = builder.build_outputs()
    grid, (difference,) = outputs["grid"], find_rows(outputs["paired"], "Differences")
    # 2 epochs of ceil(36 / 16) steps.
    assert [str(difference[name]) for name in ("Steps", "Train accuracy", "Its train accuracy")] == [
        "6",
        "30.0",
        "100.0",
    ]
    probe_row, plus_row, _ = find_rows(grid, "Your datasets")
    assert (probe_row["Steps"], plus_row["Steps"].value, plus_row["Train accuracy"].value) == (
        None,
        6,
        pytest.approx(30),
    )


def test_an_outdated_run_is_marked_and_is_not_averaged_with_its_replacement(builder):
    builder.add_run("probe", "a")
    builder.add_run("three-stream-plus", "a", 0, algorithm_version=None)
    outputs = builder.build_outputs()
    label = "three-stream-plus (outdated algorithm)"
    assert [row["Method"] for row in find_rows(outputs["grid"], "Your datasets")] == ["probe", label, "(chance)"]
    assert label in [row["Method"] for row in find_rows(outputs["summary"], "Unseen")]
    (outdated_row,) = find_rows(outputs["summary"], "Outdated")
    assert "--donors a --targets a,b --seeds 0 --epochs 2 --methods three-stream-plus" in outdated_row["Command"]

    retrained_accuracies = builder.add_run("three-stream-plus", "a", 0)
    results = ModelResults(builder.catalog, builder.cache.model, builder.cache.id)
    (comparison,) = compare_variants(results, [PROBE, THREE_STREAM_PLUS])
    assert comparison.get_label(THREE_STREAM_PLUS) == "three-stream-plus"
    estimate = comparison.estimate_accuracy(THREE_STREAM_PLUS, comparison.get_unseen_targets())
    assert 100 * estimate.value == pytest.approx(compute_percent(retrained_accuracies, TEST_ITEMS["b"]))


def test_a_format_1_result_that_may_include_training_items_is_withheld_and_listed(builder):
    builder.add_run("probe", "a", targets=["b", "overlapping"])
    (record,) = builder.catalog.select(EvaluationRecord, "FROM evaluation_records WHERE target = 'overlapping'")
    builder.catalog.publish([replace(record, record_id=None, left_out=None, n_items=44)], supersedes=[record.record_id])
    summary = builder.build_outputs()["summary"]
    assert [row["Targets"] for row in find_rows(summary, "The targets")] == ["b (n=60)"]
    assert [(row["Donor"], row["Target"]) for row in find_rows(summary, "Withheld")] == [("a", "overlapping")]
    assert "--donors a --targets overlapping --methods probe" in find_rows(summary, "Withheld")[0]["Command"]


def test_another_cache_is_listed_and_can_be_reported_without_selecting_it(builder, tsplat, tmp_path):
    qa_cache = builder.add_cache("qa")
    runs = {cache.id: builder.add_run("likelihood", targets=["a"], cache=cache) for cache in (builder.cache, qa_cache)}
    expected = {cache_id: compute_percent(run, TEST_ITEMS["a"]) for cache_id, run in runs.items()}
    assert len(set(expected.values())) == 2
    catalog_files = builder.workspace.storage.list_sizes("catalog")

    def read_report(*arguments):
        tables = Path(tsplat(*arguments).strip()).parent / "tables"
        (summary, _), (omitted_row,) = (
            csv.DictReader(io.StringIO((tables / name).read_text())) for name in ("summary-1.csv", "caches-2.csv")
        )
        assert omitted_row["Command"] in tsplat.err
        return pytest.approx(float(summary["no donor"])), omitted_row

    accuracy, omitted_row = read_report("report")
    assert (accuracy, omitted_row["Cache"]) == (expected[builder.cache.id], qa_cache.id)
    for arguments in (shlex.split(omitted_row["Command"])[1:], ("report", "--prompt", "qa")):
        accuracy, omitted_row = read_report(*arguments)
        assert (accuracy, omitted_row["Cache"]) == (expected[qa_cache.id], builder.cache.id)
    assert builder.workspace.storage.list_sizes("catalog") == catalog_files

    builder.add_run("likelihood", targets=["a"], cache=builder.add_cache("qa", bits=8))
    errors = {"Several caches": {"prompt": "qa"}, "--cache zz": {"cache": "zz"}, "--prompt": {"prompt": "Q {question}"}}
    for message, options in errors.items():
        with pytest.raises(TsplatError, match=message):
            write_report(builder.workspace, tmp_path / "unwritten", **options)
    assert not (tmp_path / "unwritten").exists()


def test_the_report_overwrites_no_other_file(tsplat, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "not from an earlier report" in tsplat("report", "--out", tmp_path, code=1)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_empty_sections_come_last_and_show_their_command(builder):
    builder.add_run("likelihood", targets=["a"])
    page = Path(write_report(builder.workspace)).read_text()
    assert page.index('id="provenance"') < page.index("<h2>Nothing here yet")
    assert f"tsplat study depth --models {builder.cache.model} --cache {builder.cache.id}" in page


def test_user_text_is_escaped_in_csv_and_latex():
    text = "=cmd() $\\input{a}$ 5% & "
    table = Table("50% of $x", ["a_b", "n"], [[text, Number(-1.5, -2, 1, 3)]])
    assert list(csv.reader(io.StringIO(render_csv(table)))) == [
        ["a_b", "n", "n low", "n high", "n published"],
        [f"'{text}", "-1.5", "-2", "1", "3"],
    ]
    latex = render_latex(table, "name")
    assert r"\$\textbackslash{}input\{a\}\$ 5\% \&" in latex and r"50\% of \$x" in latex


@pytest.mark.parametrize(
    ("model", "reader", "expected"),
    [
        ("llama-3.1-8b", "probe", (63.7, 46.2)),
        ("qwen2.5-14b", "motion", (68.6, 46.4)),
        ("qwen3-30b-a3b", "three-stream", (82.2, 62.2)),
    ],
)
def test_the_published_cells_average_to_the_papers_summary(model, reader, expected):
    families = (REASONING, SUMMARY_FACTUAL_TARGETS)
    actual = [get_published_mean(model, "grid", SUMMARY_DONORS, reader, targets) for targets in families]
    assert actual == pytest.approx(expected, abs=0.11)
