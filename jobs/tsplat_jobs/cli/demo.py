"""`tsplat demo`: the main job on a small model and the bundled question sets."""

import shlex
from pathlib import Path

import tsplat
from tsplat.workspace import Workspace
from tsplat_jobs.cli.formatters import print_query_result
from tsplat_jobs.executor import Executor
from tsplat_jobs.extract.job import ExtractConfig, extract
from tsplat_jobs.train.job import train_grid
from tsplat_jobs.train.plan import GridConfig
from tsplat_readers.learner import TrainingConfig

_DATASET_FILES = {
    f"demo-{name}": Path(__file__).with_name("demo_sets") / f"{name}.csv"
    for name in ("science", "everyday", "geography", "wordy")
}
_METHODS = ("likelihood", "length", "probe", "motion", "three-stream", "ensemble")
_QUERY = "SELECT method, round(ood_accuracy, 3) AS ood_accuracy, n_targets FROM transfer ORDER BY 2 DESC"


def print_demo(workspace: Workspace, executor: Executor, model: str) -> None:
    """Run the five steps, and print each one's result. They share `executor`, so that Ray starts only once."""
    print("1. Audit four bundled question sets (model-labelled) for shortcuts\n", flush=True)
    for name, path in _DATASET_FILES.items():
        tsplat.ingest(workspace, path, name=name, split="70/30")
    audit = tsplat.audit_length(workspace, datasets=list(_DATASET_FILES), tokenizer=[model])
    print(audit)

    print("\n2. Cache the residual stream over the sets that pass\n", flush=True)
    datasets = [name for name in _DATASET_FILES if name not in audit.exclusions]
    extraction = extract(workspace, executor, ExtractConfig(models=[model], datasets=datasets))
    print(extraction)

    print("\n3. Train on one set, and score on all\n", flush=True)
    config = GridConfig(
        models=[model],
        cache_ids=[extraction.splits[0].cache_id],
        donors=datasets[:1],
        targets=datasets,
        methods=_METHODS,
        seeds=[0],
        # With the paper's 64 items a step, these sets would fill only two steps.
        training=TrainingConfig(step_items=16),
    )
    print(train_grid(workspace, executor, config))

    command = shlex.join(["tsplat", "sql", "--workspace", workspace.location])
    print(f'\n4. Query the catalog\n\n  {command} \\\n    "{_QUERY}"\n')
    print_query_result(workspace.sql(_QUERY), "table")
    print(f"\n5. Open the report\n\n  {tsplat.write_report(workspace)}")
    print(
        "\nThese results are an illustration: the model is tiny and the sets are small. For real benchmarks:\n\n"
        f"  tsplat extract --models {shlex.quote(model)} --datasets arc-easy,arc-challenge,openbookqa --limit 300\n"
        "  tsplat train-grid --donors arc-easy --methods likelihood,probe,ensemble"
    )
