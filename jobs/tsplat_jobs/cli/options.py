"""The options that several commands share. `tsplat_jobs.api` validates their values."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Workspace = Annotated[
    str | None, Option(envvar="TSPLAT_WORKSPACE", help="A directory or an s3:// URL.  [default: ./tsplat-workspace]")
]
DataDir = Annotated[
    Path | None, Option(envvar="TSPLAT_DATA_DIR", help="Local benchmark files. What it lacks is downloaded.")
]
Executor = Annotated[Literal["ray", "local"], Option(help="Run the work on Ray, or in this process.")]
Address = Annotated[str | None, Option(help="A Ray cluster to join.  [default: $RAY_ADDRESS, or a private local one]")]
Datasets = Annotated[str | None, Option(help="Comma-separated names.  [default: all]")]
Limit = Annotated[int | None, Option(help="A seeded sample of each split. A larger one contains a smaller one.")]
TrainLimit = Annotated[int | None, Option(help="--limit for train and val alone.")]
TestLimit = Annotated[int | None, Option(help="--limit for test alone.")]
Preset = Annotated[Literal["paper"] | None, Option(help="The paper's models, donors, targets, limits and seeds.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and stop.")]
CachedModels = Annotated[str | None, Option(help="[default: those that have a cache]")]
Donors = Annotated[str | None, Option(help="Datasets to train on; a+b is a mixture.  [default: all that are cached]")]
Targets = Annotated[str | None, Option(help="Datasets to score.  [default: all that are cached]")]
TrustCode = Annotated[bool, Option("--trust-code", help="Run the code of a detector that a user wrote.")]
CachedPrompt = Annotated[str | None, Option(help="Selects among a model's caches.")]
CachedShots = Annotated[int | None, Option(help="Selects among a model's caches by the number of examples.")]
CacheId = Annotated[str | None, Option(help="Selects among caches by id, as `status` shows it.")]
ScratchDirectory = Annotated[Path | None, Option(help="A local directory on each node, for copies of shards.")]
ScratchSize = Annotated[float, Option(help="The maximum size of --scratch.")]
MemorySize = Annotated[
    float | None, Option(help="For donors kept in memory, on each node.  [default: 40% of its memory]")
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(help="The model's compute type.  [default: bfloat16 on GPUs, float32 on CPUs]"),
]
Workers = Annotated[
    int | None, Option(help="Workers for each model.  [default: as many as fit the GPUs, or one a node]")
]
Gpus = Annotated[int | None, Option(help="GPUs for each worker.  [default: as the model needs]")]
