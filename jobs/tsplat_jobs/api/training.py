"""The API functions that train and evaluate detectors."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    PathLike,
    ProgressOption,
    prepare_job,
    reject_preset_conflicts,
    resolve_limits,
)
from tsplat_jobs.arguments import Count, Indices, Names, NonNegative, validate_arguments
from tsplat_jobs.executor import ExecutorName
from tsplat_jobs.scope import DEFAULT_METHODS, Limits

if TYPE_CHECKING:
    from tsplat_jobs.studies.job import StudyResult
    from tsplat_jobs.train.cross_model import CrossModelResult
    from tsplat_jobs.train.job import GridResult
    from tsplat_jobs.train.plan import GridConfig


def _build_grid_config(epochs: int, scratch: PathLike | None, scratch_gb: float, **fields: Any) -> GridConfig:
    from tsplat.cache.local_shard_cache import LocalShardCache
    from tsplat_jobs.train.plan import GridConfig
    from tsplat_readers.learner import TrainingConfig

    return GridConfig(
        training=TrainingConfig(epochs=epochs),
        local_cache=LocalShardCache(Path(scratch).absolute(), int(scratch_gb * 1e9)) if scratch else None,
        **{name: value for name, value in fields.items() if value is not None},
    )


@validate_arguments
def train_grid(
    workspace: WorkspaceLike,
    *,
    models: Names | None = None,
    donors: Names | None = None,
    leave_one_out: bool = False,
    targets: Names | None = None,
    methods: Names | None = None,
    seeds: Indices | None = None,
    epochs: Count = 7,
    limit: Count | None = None,
    train_limit: Count | None = None,
    test_limit: Count | None = None,
    preset: Literal["paper"] | None = None,
    prompt: str | None = None,
    shots: NonNegative | None = None,
    cache: Names | None = None,
    scratch: PathLike | None = None,
    scratch_gb: Annotated[float, Field(ge=0)] = 100,
    memory_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None,
    dry_run: bool = False,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> GridResult:
    """Train each method on each donor, and score it on each target. Only missing runs and scores are computed.

    Args:
        models: None means those that have a cache.
        donors: The datasets to train on. "a+b" is a mixture. None means all that are cached.
        leave_one_out: Whether to train on the mixture of all donors but one, for each of them.
        targets: The datasets to score. None means all that are cached.
        methods: Built-in methods, or custom readers as "file.py:Class". None means the paper's and its baselines.
        seeds: None means 0, 1 and 2.
        epochs: For methods that train by gradient descent.
        limit: A seeded sample of each split. None means the largest that was extracted.
        train_limit: `limit` for train and val alone.
        test_limit: `limit` for test alone.
        preset: "paper" selects the paper's models, donors, targets, limits and seeds.
        prompt: Selects among a model's caches.
        shots: Selects among them by the number of examples. With `prompt`, None prefers a cache without examples.
        cache: Selects among caches by id, or by a prefix of it.
        scratch: A local directory on each node, for copies of shards.
        scratch_gb: The maximum size of `scratch`.
        memory_gb: The budget on each node for keeping donors in memory. None means 40% of the node's memory.
        dry_run: Whether to return the pending work without running it.

    Returns:
        The transfer tables, and in `results` this grid's rows of that view as a `pyarrow.Table`.

    Raises:
        NotCachedError: A split has not been extracted. The message has the call that extracts it.
        JobError: Some runs failed. The others are stored, and are in the error's `result`.
    """
    reject_preset_conflicts(preset, donors=donors, targets=targets, seeds=seeds)
    opened_workspace = open_workspace(workspace)
    with prepare_job(progress, executor, address) as job_executor:
        if not dry_run:
            job_executor.prestart_task_worker(["tsplat_jobs.train.job", "tsplat_readers.kernels.lstm_cpu"])
        from tsplat_jobs.train import job

        config = _build_grid_config(
            epochs,
            scratch,
            scratch_gb,
            models=models,
            donors=donors,
            leave_one_out=leave_one_out,
            targets=targets,
            methods=methods or DEFAULT_METHODS,
            seeds=seeds,
            limits=resolve_limits(limit, train_limit, test_limit),
            paper=bool(preset),
            prompt=prompt,
            shots=shots,
            cache_ids=cache,
            memory_gb=memory_gb,
            dry_run=dry_run,
        )
        return job.train_grid(opened_workspace, job_executor, config)


@validate_arguments
def run_study(
    workspace: WorkspaceLike,
    name: str,
    *,
    models: Names | None = None,
    donors: Names | None = None,
    targets: Names | None = None,
    seeds: Indices | None = None,
    epochs: Count = 7,
    limit: Count | None = None,
    train_limit: Count | None = None,
    test_limit: Count | None = None,
    prompt: str | None = None,
    shots: NonNegative | None = None,
    cache: Names | None = None,
    scratch: PathLike | None = None,
    scratch_gb: Annotated[float, Field(ge=0)] = 100,
    memory_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None,
    dry_run: bool = False,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> StudyResult:
    """Run the ablation or control `name`, or "all". The keywords are those of `train_grid`, with seed 0 by default.

    Returns:
        The study's tables and plots, for each model.

    Raises:
        JobError: Some runs or measurements failed. The others are stored, and are in the error's `result`.
    """
    opened_workspace = open_workspace(workspace)
    from tsplat_jobs.studies import job

    config = _build_grid_config(
        epochs,
        scratch,
        scratch_gb,
        models=models,
        donors=donors,
        targets=targets,
        seeds=seeds or [0],
        limits=resolve_limits(limit, train_limit, test_limit),
        prompt=prompt,
        shots=shots,
        cache_ids=cache,
        memory_gb=memory_gb,
        dry_run=dry_run,
    )
    with prepare_job(progress, executor, address) as job_executor:
        return job.run_study(opened_workspace, job_executor, name, config)


@validate_arguments
def evaluate(
    workspace: WorkspaceLike,
    run: str,
    *,
    models: Names,
    targets: Names | None = None,
    limit: Count | None = None,
    cache: Names | None = None,
    trust_code: bool = False,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> CrossModelResult:
    """Score a detector on other cached `models` of the same depth and width, and add the rows to `all_results`.

    Args:
        run: A trained run's id, or a prefix of it.
        targets: None means all that are cached.
        limit: A seeded sample of each target.
        cache: Selects among caches by id.
        trust_code: Whether to run a custom reader's stored code.
    """
    opened_workspace = open_workspace(workspace)
    from tsplat_jobs.train.cross_model import evaluate_on_other_models
    from tsplat_jobs.train.plan import GridConfig

    config = GridConfig(models=models, targets=targets or ["all"], limits=Limits(test=limit), cache_ids=cache or ())
    with prepare_job(progress, executor, address) as job_executor:
        return evaluate_on_other_models(opened_workspace, job_executor, run, config, trust_code)
