"""Times commands from process start to exit.

- `queries`: `sql` and `status`, on a catalog with ten times the paper's runs.
- `ingestion`: `ingest` of large files.
- `workers`: `extract` with one worker and with two.
- `startup`: `extract` and `train-grid` on a tiny random model, with each executor and against `--baseline`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import MISSING, fields
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any

import pyarrow as pa

from common import create_parser, measure_seconds
from tsplat.catalog import Catalog
from tsplat.catalog.records import (
    EvaluationRecord,
    ExtractionRecord,
    GridRecord,
    Record,
    RunRecord,
    ShardRecord,
    SplitRecord,
)
from tsplat.io.hashing import compute_digest, make_unique_name
from tsplat.workspace import Workspace
from tsplat_jobs.executor.ray_startup import WORKER_SETTINGS
from tsplat_jobs.paper import EXPERIMENTS, Experiment

_ITEMS_PER_SPLIT = 2500
"""Gives the three models about 150,000 items in total, as in the paper."""


def run_command(workspace: str, *command_arguments: object, prefix: tuple[str, ...] = ()) -> None:
    command = [*prefix, sys.executable, "-m", "tsplat_jobs", *map(str, command_arguments)]
    # A user's shell lacks the workers' allocator settings, which `create_parser` has applied to this process.
    environment = {name: value for name, value in os.environ.items() if name not in WORKER_SETTINGS}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment | {"TSPLAT_WORKSPACE": workspace})


def make_record[R: Record](record_type: type[R], **values: Any) -> R:
    """Return a record with None in the required columns that `values` omits."""
    required_columns = {field.name: None for field in fields(record_type) if field.default is MISSING}
    return record_type(**required_columns | values)


def fill_cache_records(catalog: Catalog, model: str, dataset: str, split: str) -> None:
    item_ids = [compute_digest(dataset, split, index) for index in range(_ITEMS_PER_SPLIT)]
    request = {"dataset": dataset, "split": split, "version": "v", "n_items": _ITEMS_PER_SPLIT, "item_ids": item_ids}
    catalog.publish(
        [make_record(ExtractionRecord, model=model, cache_id=model, extraction_id=make_unique_name(), **request)]
    )
    sizes = dict.fromkeys(("item_tokens", "item_bytes"), [80] * 50)
    shards = [
        make_record(ShardRecord, record_id=make_unique_name(), cache_id=model, path="shard", item_ids=ids, **sizes)
        for ids in batched(item_ids, 50, strict=True)
    ]
    for records in batched(shards, 10, strict=True):
        catalog.publish(records)


def fill_grid_records(catalog: Catalog, model: str, experiment: Experiment, seed_offset: int) -> None:
    run_fields = {
        "model": model,
        "cache_id": model,
        "grid_cache_id": model,
        "variant": "standard",
        "donor_versions": [],
    }
    runs = [
        make_record(
            RunRecord,
            run_id=make_unique_name(),
            method=method,
            donor=donor,
            donors=[donor],
            seed=seed + seed_offset,
            **run_fields,
        )
        for donor in experiment.donors
        for method in ("probe", "motion", "three-stream")
        for seed in (experiment.seeds[:1] if method == "probe" else experiment.seeds)
    ]
    for run in runs:
        catalog.publish([run])
    for target in experiment.targets:
        evaluation_fields = {
            "target": target,
            "split": "test",
            "version": "v",
            "n_items": _ITEMS_PER_SPLIT,
            "accuracy": 0.5,
            "left_out": [],
        }
        catalog.publish(
            [
                make_record(EvaluationRecord, evaluation_id=make_unique_name(), run_id=run.run_id, **evaluation_fields)
                for run in runs
            ]
        )
    catalog.compact()


def fill_catalog(catalog: Catalog) -> None:
    """Publish synthetic records as the jobs do: the paper's caches, and its grid with ten times the runs."""
    for name in EXPERIMENTS["llama-3.1-8b"].targets:
        dataset = {"dataset": name, "version": "v", "family": "reasoning"}
        catalog.publish([make_record(SplitRecord, split=split, **dataset) for split in ("train", "test")])
    for model, experiment in EXPERIMENTS.items():
        catalog.publish([GridRecord(model=model, cache_id=model)])
        for split, names in (("train", experiment.donors), ("test", experiment.targets)):
            for name in names:
                fill_cache_records(catalog, model, name, split)
        for repeat in range(10):
            fill_grid_records(catalog, model, experiment, seed_offset=10 * repeat)


def time_queries(directory: str, arguments: argparse.Namespace) -> None:
    workspace = Workspace(directory, create=True)
    fill_catalog(workspace.catalog)
    print(f"{len(workspace.storage.list_sizes('catalog')):,} files, {len(workspace.sql('FROM results')):,} results")
    queries = ("SELECT model, method, avg(accuracy) FROM results GROUP BY ALL", "FROM transfer")
    for command_arguments in (["--help"], ["status"], *(["sql", query] for query in queries)):
        durations = [measure_seconds(partial(run_command, directory, *command_arguments)) for _ in range(5)]
        print(*command_arguments, f"{statistics.median(durations):.2f} s")


def time_ingestion(directory: str, arguments: argparse.Namespace) -> None:
    for item_count in (100_000, 1_000_000):
        with (path := Path(directory, "items.jsonl")).open("w") as file:
            for index in range(item_count):
                choices = [f"the answer with the number {index + offset}" for offset in range(4)]
                row = {"question": f"Which of these is the one that question {index} asks for?", "choices": choices}
                print(json.dumps(row | {"answer": "A"}), file=file)
        duration = measure_seconds(
            partial(run_command, directory, "ingest", "--file", path, "--name", f"set{item_count}")
        )
        print(f"ingest {item_count:,} items: {duration:.1f} s")


def time_workers(directory: str, arguments: argparse.Namespace) -> None:
    token_rates = []
    for worker_count, cores in ((1, "0"), (2, "0,1")):
        location = f"{directory}/{worker_count}"
        command = ("extract", "--models", arguments.model, "--workers", worker_count)
        command += ("--limit=240", "--datasets=arc-challenge", "--splits=test")
        duration = measure_seconds(partial(run_command, location, *command, prefix=("taskset", "-c", cores)))
        query = "SELECT sum(list_sum(item_tokens)) / epoch(max(finished_at) - min(started_at)) FROM shards"
        token_rates.append(Workspace(location).sql(query)[0][0].cast(pa.float64()).as_py())
        print(
            f"{worker_count} workers: {token_rates[-1]:.0f} tokens a second once loaded; "
            f"the command took {duration:.0f} s"
        )
    print(f"Ratio {token_rates[1] / token_rates[0]:.2f}")


def time_startup(directory: str, arguments: argparse.Namespace) -> None:
    """Time `extract` and `train-grid` with each executor, on a model and dataset so small that overhead dominates.

    With `--baseline`, that checkout runs the same commands with its default executor, interleaved with this one's.
    """
    repository = Path(__file__).resolve().parents[1]
    sys.path.append(str(repository / "tests"))
    from tiny import make_random_rows, save_model, write_jsonl

    model = save_model("llama", Path(directory, "model"))
    rows = [row | {"split": "train"} for row in make_random_rows(20, 1)]
    rows += [row | {"split": "test"} for row in make_random_rows(10, 2)]
    dataset_path = write_jsonl(Path(directory, "items.jsonl"), rows)
    commands = {
        "extract": ("--models", model, "--datasets", "mine"),
        "train-grid": ("--donors", "mine", "--targets", "mine", "--methods", "three-stream", "--seeds=0", "--epochs=1"),
    }
    variants: dict[str, tuple[Path, list[str]]] = {"baseline": (arguments.baseline, [])} if arguments.baseline else {}
    variants |= {executor: (repository, ["--executor", executor]) for executor in ("ray", "local")}
    durations: dict[str, dict[str, list[float]]] = {variant: defaultdict(list) for variant in variants}
    for round_index, (variant, (source_directory, executor_flags)) in product(
        range(arguments.rounds), variants.items()
    ):
        python_path = os.pathsep.join(
            str(source_directory.resolve() / name) for name in ("platform", "readers", "jobs")
        )
        run_variant = partial(
            run_command, f"{directory}/{variant}-{round_index}", prefix=("env", f"PYTHONPATH={python_path}")
        )
        run_variant("ingest", "--file", dataset_path, "--name", "mine")
        for name, flags in commands.items():
            durations[variant][name].append(measure_seconds(partial(run_variant, name, *flags, *executor_flags)))
    total_seconds = {}
    for variant, durations_by_command in durations.items():
        median_seconds = {name: statistics.median(values) for name, values in durations_by_command.items()}
        total_seconds[variant] = sum(median_seconds.values())
        columns = [f"{name} {seconds:.1f} s" for name, seconds in median_seconds.items()]
        columns.append(f"total {total_seconds[variant]:.1f} s")
        if arguments.baseline:
            columns.append(f"speedup {total_seconds['baseline'] / total_seconds[variant]:.2f}")
        print(f"{variant}: {', '.join(columns)}")


if __name__ == "__main__":
    timing_functions = {
        "queries": time_queries,
        "ingestion": time_ingestion,
        "workers": time_workers,
        "startup": time_startup,
    }
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("timing", choices=timing_functions)
    argument_parser.add_argument("--baseline", type=Path, help="For startup: another checkout to compare with.")
    arguments = argument_parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        timing_functions[arguments.timing](directory, arguments)
