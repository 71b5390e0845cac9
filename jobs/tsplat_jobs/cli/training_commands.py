"""The commands that train detectors and report on them. Their parameters are the keywords of the API's functions."""

from typing import Annotated

import typer
from typer import Argument, Context, Option

import tsplat
from tsplat_jobs.cli import options

app = typer.Typer()


@app.command()
def train_grid(
    context: Context,
    models: options.CachedModels = None,
    donors: options.Donors = None,
    leave_one_out: Annotated[
        bool, Option("--leave-one-out", help="Train on the mixture of all donors but one, for each of them.")
    ] = False,
    targets: options.Targets = None,
    methods: Annotated[
        str | None,
        Option(
            help="Built-in methods, which any unknown name lists, or your own as FILE.py:CLASS.  "
            "[default: likelihood,length,probe,motion,three-stream]"
        ),
    ] = None,
    seeds: Annotated[str | None, Option(help="[default: 0,1,2]")] = None,
    epochs: int = 7,
    limit: options.Limit = None,
    train_limit: options.TrainLimit = None,
    test_limit: options.TestLimit = None,
    preset: options.Preset = None,
    prompt: options.CachedPrompt = None,
    shots: options.CachedShots = None,
    cache: options.CacheId = None,
    scratch: options.ScratchDirectory = None,
    scratch_gb: options.ScratchSize = 100,
    memory_gb: options.MemorySize = None,
    dry_run: options.DryRun = False,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Train detectors on each donor, score them on each target, and print the table."""
    print(tsplat.train_grid(**context.params))


@app.command("study")
def run_study(
    context: Context,
    name: Annotated[str, Argument(help="ablation, depth, controls, ... or all. Any other name lists them.")],
    models: options.CachedModels = None,
    donors: options.Donors = None,
    targets: options.Targets = None,
    seeds: str = "0",
    epochs: int = 7,
    limit: options.Limit = None,
    train_limit: options.TrainLimit = None,
    test_limit: options.TestLimit = None,
    prompt: options.CachedPrompt = None,
    shots: options.CachedShots = None,
    cache: options.CacheId = None,
    scratch: options.ScratchDirectory = None,
    scratch_gb: options.ScratchSize = 100,
    memory_gb: options.MemorySize = None,
    dry_run: options.DryRun = False,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Run one of the paper's ablations or controls over the cache, and print its tables."""
    print(tsplat.run_study(**context.params))


@app.command("report")
def write_report(
    context: Context,
    out: Annotated[str | None, Option(help="The output directory.  [default: report, in the workspace]")] = None,
    prompt: Annotated[
        str | None, Option(help="Report the caches with this prompt.  [default: the caches that `results` shows]")
    ] = None,
    cache: Annotated[str | None, Option(help="Report these caches, by id, at most one for each model.")] = None,
    workspace: options.Workspace = None,
) -> None:
    """Write the catalog's results as one HTML page, with figures as SVG and PDF, and tables as CSV and LaTeX."""
    print(tsplat.write_report(**context.params))
