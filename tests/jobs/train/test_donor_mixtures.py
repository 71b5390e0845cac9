"""Training on mixtures of donors."""

from pathlib import Path

from experiment_setup import add_cached_datasets
from tiny import add_dataset, make_random_items


def test_leave_one_out_trains_on_each_mixture(tsplat, llama):
    add_cached_datasets(tsplat.workspace, llama, "a", "b", "c", keep_tokens="last")
    tsplat("train-grid", "--methods", "probe", "--leave-one-out")
    assert tsplat.query_rows("SELECT donor, target, n_train FROM results WHERE is_ood ORDER BY ALL") == [
        ("a+b", "c", 72),
        ("a+c", "b", 72),
        ("b+c", "a", 72),
    ]
    tsplat("train-grid", "--methods", "probe", "--donors", "c+a")
    assert "Runs to train: 0" in tsplat.err
    assert "a+c (72 items)" in Path(tsplat("report").strip()).read_text()
    add_dataset(tsplat.workspace, "a", train=make_random_items(30, 9), test=make_random_items(20, 1))
    assert tsplat.query_rows("SELECT DISTINCT donor FROM results") == [("b+c",)]
