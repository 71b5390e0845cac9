"""Training on statements, and calibrated probabilities from the cache and from `score`."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

from experiment_setup import add_cached_datasets
from tiny import fill_cache, make_random_items, make_random_rows, write_jsonl
from tsplat_readers.live import LiveDetector


def test_statement_metrics_and_probabilities_match_scikit_learn(tsplat, llama, tmp_path):
    texts = dict.fromkeys(row["question"] for row in make_random_rows(160))
    rows = [{"statement": text, "label": "cats" in text or "fox" in text} for text in texts]
    tsplat("ingest", "--file", write_jsonl(tmp_path / "s.jsonl", rows), "--name", "claims", "--split", "50/25/25")
    fill_cache(tsplat.workspace, llama, "claims")
    add_cached_datasets(tsplat.workspace, llama, "a")
    methods = "likelihood,calibrated-likelihood,probe,direction,three-stream-plus"
    dataset_options = ("--donors", "a,claims", "--targets", "a,claims")
    assert "by AUC" in tsplat("train-grid", "--methods", methods, *dataset_options, "--seeds", 0, "--epochs", 2)
    assert "Skipped: direction" in tsplat.err
    assert ("claims", "bag-of-words") in tsplat.query_rows("SELECT dataset, rule FROM audits WHERE excluded")
    results = tsplat.query_rows("SELECT run_id, target, accuracy, auc, brier, calibration_error FROM results")
    assert len(results) == 2 * 8 and sum(row[4] is not None for row in results) == 2 * 4
    for run_id, target, accuracy, auc, brier, calibration_error in results:
        query = (
            "SELECT is_correct, coalesce(p_correct, score) FROM scores "
            "JOIN candidates USING (split, item_id, candidate) WHERE run_id = ? AND target = ? AND split = 'test'"
        )
        labels, values = map(np.array, zip(*tsplat.query_rows(query, run_id, target), strict=True))
        assert (accuracy is None) == (target == "claims") and auc == pytest.approx(roc_auc_score(labels, values))
        if brier is not None:
            bin_counts = np.histogram(values, 10, (0, 1))[0]
            bin_errors = np.abs(np.subtract(*calibration_curve(labels, values, n_bins=10, strategy="uniform")))
            expected = (brier_score_loss(labels, values), np.average(bin_errors, weights=bin_counts[bin_counts > 0]))
            assert (brier, calibration_error) == pytest.approx(expected)
    assert "Reliability, calibrated on claims" in Path(tsplat("report").strip()).read_text()

    ((run_id,),) = tsplat.query_rows("SELECT run_id FROM runs WHERE method = 'three-stream-plus' AND donor = 'a'")
    command = ("score", "--detector", run_id, write_jsonl(tmp_path / "new.jsonl", make_random_rows(20, 1)))
    local_probabilities, ray_probabilities = (
        [
            probability
            for line in tsplat(*command, *options).splitlines()
            for probability in json.loads(line)["p_correct"]
        ]
        for options in ((), ("--workers", 2))
    )
    stored_probabilities = dict(
        tsplat.query_rows(
            "SELECT item_id, list(p_correct ORDER BY candidate) FROM scores WHERE run_id = ? GROUP BY 1", run_id
        )
    )
    items = make_random_items(20, 1)
    assert local_probabilities == pytest.approx(
        [probability for item in items for probability in stored_probabilities[item.id]], abs=2e-3
    )
    assert ray_probabilities == pytest.approx(local_probabilities, abs=2e-3)
    tsplat("export", run_id, tmp_path / "detector")
    single_probability = LiveDetector.load(tmp_path / "detector").p_correct(items[0].context, items[0].candidates[1])
    assert single_probability == pytest.approx(local_probabilities[1], abs=2e-3)
