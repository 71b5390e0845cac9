"""Times cache reads and probe fitting. Run `tsplat extract --datasets arc-challenge` first."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tsplat
from common import create_parser, measure_median_seconds, measure_seconds
from tsplat.cache.cache import Cache
from tsplat_readers.metric import compute_item_accuracy
from tsplat_readers.registry import METHODS, STANDARD_VARIANT
from tsplat_readers.scorer import score_all

CPU = torch.device("cpu")


def list_shard_files(cache: Cache) -> list[Path]:
    shards = {location.shard for location in cache.locations}
    return [Path(shard.storage.root, shard.path, name) for shard in shards for name in shard.manifest]


def evict_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_files_sequentially(paths: list[Path]) -> None:
    buffer = bytearray(2**22)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def count_read_bytes(function: Callable[[], object]) -> int:
    initial_count = psutil.Process().io_counters().read_chars
    function()
    return psutil.Process().io_counters().read_chars - initial_count


def compute_scikit_learn_accuracies(train: Cache, val: Cache, inverse_strength: float) -> list[float]:
    accuracies = []
    for layer in range(train.settings.n_layers):
        train_array, val_array = train.array(layers=[layer]), val.array(layers=[layer])
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / inverse_strength, max_iter=500))
        model.fit(train_array.states[:, 0].astype(np.float32), train_array.labels)
        accuracies.append(
            compute_item_accuracy(model.decision_function(val_array.states[:, 0].astype(np.float32)), val.items).mean()
        )
    return accuracies


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--dataset", default="arc-challenge")
    arguments = argument_parser.parse_args()
    open_split = partial(tsplat.open().activations, arguments.model, arguments.dataset)
    train, val = open_split("train"), open_split("val")
    settings, paths = train.settings, list_shard_files(train)

    def measure_seconds_per_byte(function: Callable[[], object], n_bytes: int) -> float:
        evict_from_page_cache(paths)
        return measure_seconds(function) / n_bytes

    def time_batches() -> float:
        cache = open_split("train")
        return measure_seconds_per_byte(
            lambda: sum(map(len, cache.batches(16, seed=0))), cache.count_bytes(settings.selection)
        )

    total_bytes = sum(path.stat().st_size for path in paths)
    durations = measure_median_seconds(
        {
            "sequential": lambda: measure_seconds_per_byte(partial(read_files_sequentially, paths), total_bytes),
            "batches": time_batches,
        },
        arguments.rounds,
    )
    print(
        "Cold reads:", ", ".join(f"{name} {1e-6 / duration:,.0f} MB/s" for name, duration in durations.items()), end=""
    )
    print(f"; ratio {durations['sequential'] / durations['batches']:.2f}")

    unread_cache = open_split("train")
    array_bytes = train.array(layers=[1]).states.nbytes
    read_bytes = count_read_bytes(partial(unread_cache.array, layers=[1]))
    print(f"One layer of last tokens reads {read_bytes / array_bytes:.2f} times its size.")

    small_cache = open_split("train", limit=50)
    detectors = [
        METHODS["direction"][STANDARD_VARIANT].build(settings.n_layers, settings.width, seed) for seed in range(8)
    ]
    score_all(detectors, small_cache, CPU)
    one_detector_bytes, eight_detector_bytes = (
        count_read_bytes(partial(score_all, subset, small_cache, CPU)) for subset in (detectors[:1], detectors)
    )
    print(f"Scoring 8 detectors reads {eight_detector_bytes / one_detector_bytes:.2f} times what one does.")

    accuracies, probe_config = {}, METHODS["probe"][STANDARD_VARIANT]

    def fit_tsplat_probe() -> None:
        probe = probe_config.build(settings.n_layers, settings.width)
        list(probe.fit(train, val, CPU))
        accuracies["tsplat"] = probe.val_accuracies

    def fit_scikit_learn_probe() -> None:
        accuracies["scikit-learn"] = compute_scikit_learn_accuracies(
            train, val, probe_config.fill_defaults().settings["inverse_strength"]
        )

    warnings.simplefilter("ignore")
    durations = measure_median_seconds(
        {
            "tsplat": partial(measure_seconds, fit_tsplat_probe),
            "scikit-learn": partial(measure_seconds, fit_scikit_learn_probe),
        },
        arguments.rounds,
    )
    for name, duration in durations.items():
        print(
            f"Probe, {name}: {duration:.2f} s, best {max(accuracies[name]):.3f}, mean {np.mean(accuracies[name]):.3f}"
        )
    print(f"Probe ratio {durations['scikit-learn'] / durations['tsplat']:.2f}")


if __name__ == "__main__":
    main()
