"""The finding, the paired comparisons and the heatmap: their numbers, and what is drawn."""

from itertools import combinations

import numpy as np
import pytest
from catalog_builder import TEST_ITEMS, CatalogBuilder, compute_percent, find_rows, get_panels
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

from tiny import add_dataset, make_random_items
from tsplat.data.datasets import STATEMENT_FAMILY, Datasets
from tsplat.data.items import make_statement
from tsplat_jobs.report.formats import render_plot
from tsplat_jobs.report.sections import build_sections
from tsplat_jobs.results.caches import choose_caches
from tsplat_jobs.results.interval_plot import Marker, Panel, draw_intervals
from tsplat_jobs.results.outputs import Number
from tsplat_jobs.results.plots import draw_heatmap
from tsplat_jobs.results.targets import ItemSet, Target, TargetSubset
from tsplat_readers.metric import get_candidate_labels

MINUS = " \N{MINUS SIGN} "


@pytest.fixture
def builder(workspace, llama):
    return CatalogBuilder(workspace, llama)


def make_statements(item_count, seed):
    items = make_random_items(item_count, seed)
    return [make_statement(item.context, index % 3 == 0) for index, item in enumerate(items)]


def test_the_report_opens_with_unseen_accuracy_and_compares_each_pair_once(builder):
    runs = {
        "likelihood": builder.add_run("likelihood", signal=0),
        "probe": builder.add_run("probe", "a", signal=9),
        "motion": builder.add_run("motion", "a", 0),
        "three-stream": builder.add_run("three-stream", "a", 0),
    }
    expected = {method: compute_percent(run, TEST_ITEMS["b"]) for method, run in runs.items()}
    finding, paired, *_ = build_sections(builder.catalog, choose_caches(builder.catalog))

    (plot,) = finding.outputs
    (panel,), row_labels, _ = plot.draw.args
    assert {method: number.value for method, (number, _) in panel.points.items()} == pytest.approx(expected)
    assert row_labels == sorted(expected, key=lambda method: -expected[method])
    assert panel.chance == pytest.approx(np.mean([100 / len(item.candidates) for item in TEST_ITEMS["b"]]))
    assert (panel.points["probe"][1], panel.points["likelihood"][1]) == (Marker.BEST, Marker.UNTRAINED)
    assert "probe, trained on a, has a mean selection accuracy of 100.0%" in finding.paragraphs[0]
    assert "outside the noise" in finding.paragraphs[0]
    files = render_plot(plot)
    assert files == render_plot(plot) and files["pdf"].startswith(b"%PDF") and b"/Type3" not in files["pdf"]

    # The probe is the best method, so `three-stream - probe` would repeat `best - three-stream`.
    (panel,) = get_panels(paired.outputs[0])
    expected_differences = {f"best{MINUS}{method}": 100 - expected[method] for method in runs if method != "probe"}
    expected_differences[f"three-stream{MINUS}motion"] = expected["three-stream"] - expected["motion"]
    assert {label: number.value for label, (number, _) in panel.points.items()} == pytest.approx(expected_differences)
    assert panel.points[f"three-stream{MINUS}motion"][1] == Marker.WITHIN_NOISE
    assert panel.points[f"best{MINUS}likelihood"][1] == Marker.DISTINGUISHED


def test_the_finding_names_a_method_that_its_panel_omits(builder):
    builder.add_run("probe", "a")
    builder.add_run("motion", "a", 0, limit=10)
    (plot,) = builder.build_outputs()["finding"]
    (panel,) = get_panels(plot)
    assert list(panel.points) == ["probe"] and "not scored on all of its items: motion." in plot.caption


def test_a_mixture_is_compared_with_single_donors_on_the_items_that_neither_trains_on(builder):
    targets, signals = ("a", "b", "overlapping"), {"a": 0, "b": 1, "a+b": 2}
    runs = {donor: builder.add_run("probe", donor, targets=targets, signal=signal) for donor, signal in signals.items()}
    builder.add_run("likelihood", targets=targets)
    outputs = builder.build_outputs()["mixtures"]

    # Donor b alone is scored on all 44 items, 14 of which the mixture trains on.
    items = TEST_ITEMS["overlapping"][14:]
    expected = [compute_percent(runs["a+b"], items) - compute_percent(runs[donor], items) for donor in "ab"]
    rows = find_rows(outputs, "Mixture a+b")
    assert [(row["Single donor"][0], row["Method"], row["Items"]) for row in rows] == [
        ("a", "probe", 30),
        ("b", "probe", 30),
    ]
    assert any(expected) and [row["Difference"].value for row in rows] == pytest.approx(expected)
    assert [panel.points["probe"][0] for panel in get_panels(outputs[0])] == [row["Difference"] for row in rows]


def test_the_finding_on_statements_is_the_stored_auc(builder):
    add_dataset(builder.workspace, "claims", STATEMENT_FAMILY, test=make_statements(30, 6))
    builder.datasets = Datasets(builder.catalog)
    builder.add_run("likelihood", targets=["claims"])
    builder.add_run("probe", "a", targets=["claims"])
    (plot,) = builder.build_outputs()["finding"]
    (panel,) = get_panels(plot)
    expected = {row["method"]: 100 * row["auc"] for row in builder.catalog.query_rows("FROM results")}
    assert {method: number.value for method, (number, _) in panel.points.items()} == expected
    assert panel.chance == 50 and plot.caption.startswith("Mean AUC on unseen targets")


def test_the_auc_interval_agrees_with_a_direct_bootstrap():
    items, rng = make_statements(150, 7), np.random.default_rng(0)
    target = Target(TargetSubset("claims", items), ItemSet(150, frozenset(range(30))), STATEMENT_FAMILY, False, "")
    is_true = get_candidate_labels(target.items)
    scores = np.round(rng.normal(size=120) + is_true, 1)
    replicates = []
    for indices in rng.integers(120, size=(2000, 120)):
        resampled_scores, resampled_labels = scores[indices], is_true[indices]
        margins = np.subtract.outer(resampled_scores[resampled_labels], resampled_scores[~resampled_labels])
        replicates.append((np.sign(margins).mean() + 1) / 2)
    estimate = target.estimate_auc(scores)
    assert estimate.value == pytest.approx(roc_auc_score(is_true, scores))
    assert estimate.interval == pytest.approx(np.quantile(replicates, [0.025, 0.975]), abs=0.012)


@pytest.mark.parametrize(("method_count", "donor_count", "model_count"), [(2, 1, 1), (2, 1, 3), (15, 6, 2)])
def test_no_text_overlaps_or_leaves_the_figure(method_count, donor_count, model_count):
    labels = ["calibrated-likelihood (outdated algorithm)", *(f"method {index}" for index in range(1, method_count))]
    points = {label: (Number(40 + index, 35, 60), Marker.TRAINED) for index, label in enumerate(labels)}
    title = "Trained on ARC-C+ARC-E+OBQA+CSQA+SIQA\n5,000 items, 3 epochs, 12 targets"
    models = [f"HuggingFaceTB/SmolLM2-{index}-Instruct" for index in range(model_count)]
    figure = Figure()
    draw_intervals(
        [Panel(model, title, points, 25) for model in models for _ in range(donor_count)], labels, "x", figure
    )
    figure.draw_without_rendering()

    texts = [*figure.texts, *figure.legends[0].texts]
    for axes in figure.axes:
        texts += [*axes.texts, *axes.get_yticklabels(), axes._left_title]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for box in boxes)
    assert not any(box.overlaps(other_box) for box, other_box in combinations(boxes, 2))
    assert all(list(axes.lines[0].get_xdata()) == [25, 25] for axes in figure.axes)


def test_a_heatmap_cell_within_noise_is_hatched_whatever_its_value():
    differences = [Number(9, -1, 19), Number(2, 1, 3), Number(-2, -3, -1), Number(2, 3e-6, 4)]
    figure = Figure()
    draw_heatmap({(0, index): number for index, number in enumerate(differences)}, ["a"], list("bcde"), (), figure)
    (axes,) = figure.axes
    assert [bool(cell.get_hatch()) for cell in axes.patches] == [True, False, False, True]
    assert [text.get_weight() for text in axes.texts] == ["normal", "bold", "bold", "normal"]
