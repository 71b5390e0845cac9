"""The API functions that fill caches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from tsplat.data.splits import SPLITS
from tsplat.errors import ConfigurationError
from tsplat.model.resolution import SMALL_MODEL
from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import (
    PathLike,
    ProgressOption,
    prepare_job,
    reject_preset_conflicts,
    resolve_data_dir,
    resolve_limits,
)
from tsplat_jobs.arguments import Count, Layers, Names, NonNegative, validate_arguments
from tsplat_jobs.executor import ExecutorName

if TYPE_CHECKING:
    from tsplat_jobs.extract.result import ExtractResult


@validate_arguments
def extract(
    workspace: WorkspaceLike,
    *,
    models: Names | None = None,
    datasets: Names | None = None,
    splits: Names | None = None,
    limit: Count | None = None,
    train_limit: Count | None = None,
    test_limit: Count | None = None,
    preset: Literal["paper"] | None = None,
    prompt: str | None = None,
    shots: NonNegative = 0,
    shots_from: str | None = None,
    max_tokens: Annotated[int, Field(ge=2)] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    keep_tokens: Literal["all", "answer", "steps", "last", "none"] = "all",
    keep_layers: Layers | None = None,
    for_methods: Names | None = None,
    baselines: Names | None = None,
    bits: int = 16,
    workers: Count | None = None,
    gpus: NonNegative | None = None,
    dry_run: bool = False,
    data_dir: PathLike | None = None,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> ExtractResult:
    """Run models over datasets, and cache their states and likelihoods. Only missing items are computed.

    With `executor="local"` the last model remains loaded for the next call, until `unload_model`.

    Args:
        models: Presets, hub ids or directories. "all" is the paper's three.
        datasets: None means all that no audit excludes.
        splits: None means train, val and test.
        limit: A seeded sample of each split. A larger sample contains a smaller one.
        train_limit: `limit` for train and val alone.
        test_limit: `limit` for test alone.
        preset: "paper" selects the paper's models, datasets and limits.
        prompt: "bare", "qa", "chat", "lettered", "verify", or a template with `{question}` and optionally `{choices}`,
            `{answer}` or `{letter}`, and `{shots}`. None means the one that generated all of `datasets`, or "bare".
        shots: The number of solved examples before each question. They are never trained on or scored.
        shots_from: The dataset whose training split gives the examples. None means that of the workspace's latest
            cache with as many examples, or else the first of `datasets` that has such a split.
        max_tokens: Truncates questions from the left to fit this length.
        dtype: The compute type. None means bfloat16 on GPUs and float32 on CPUs.
        keep_tokens: The tokens whose states are stored. "steps" stores each step's mean and last state.
        keep_layers: The layers to store, from 0 or, if negative, from the end. None means all.
        for_methods: Stores only the tokens and layers that these methods read, as `train_grid` names them. With
            step-labelled data, it pools by step if the methods allow it.
        baselines: Also computes what these of "pmi", "entropy" and "p-true" read, as `for_methods` does. It stores no
            states, and can be added to an existing cache.
        bits: For each stored value, 16 or 8.
        workers: Workers for each model. None means the maximum that fits the GPUs, or else one per node.
        gpus: GPUs for each worker. None means as many as the model needs.
        dry_run: Whether to return the plan without running it.

    Returns:
        For each model and split, the cache id and the new items, tokens and bytes.

    Raises:
        TsplatError: A model cannot be loaded, the memory or disk is too small, or a worker failed.
    """
    if not models and not preset:
        raise ConfigurationError(f"Name a model, as in --models {SMALL_MODEL}, or --models all for the paper's three.")
    reject_preset_conflicts(preset, datasets=datasets)
    if for_methods and (keep_tokens != "all" or keep_layers is not None):
        raise ConfigurationError("--for-methods sets --keep-tokens and --keep-layers itself.")
    from tsplat_jobs.extract import job

    config = job.ExtractConfig(
        models=models or ["all"],
        datasets=datasets or ["all"],
        splits=splits or SPLITS,
        limits=resolve_limits(limit, train_limit, test_limit),
        paper=bool(preset),
        data_dir=resolve_data_dir(data_dir),
        prompt=prompt,
        shots=shots,
        shots_from=shots_from,
        max_tokens=max_tokens,
        dtype=dtype,
        keep_tokens=keep_tokens,
        keep_layers=keep_layers,
        for_methods=for_methods or (),
        baselines=baselines or (),
        bits=bits,
        workers=workers,
        gpus=gpus,
        dry_run=dry_run,
    )
    with prepare_job(progress, executor, address) as job_executor:
        return job.extract(open_workspace(workspace, create=True), job_executor, config)


def unload_model() -> None:
    """Free the model that `extract` keeps loaded with `executor="local"`."""
    from tsplat_jobs.extract import worker

    worker.unload_model()
