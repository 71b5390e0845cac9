"""The commands that extract states and show prompts. Their parameters are the keywords of the API's functions."""

from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

import tsplat
from tsplat_jobs.cli import options

app = typer.Typer()

ShotsSource = Annotated[
    str | None,
    Option(
        help="The dataset that gives the examples.  [default: as in earlier caches, or the first with a train split]"
    ),
]


@app.command()
def extract(
    context: Context,
    models: Annotated[str | None, Option(help="Presets, hub ids or directories; all is the paper's three.")] = None,
    datasets: options.Datasets = None,
    splits: str = "train,val,test",
    limit: options.Limit = None,
    train_limit: options.TrainLimit = None,
    test_limit: options.TestLimit = None,
    preset: options.Preset = None,
    prompt: Annotated[
        str | None,
        Option(
            help="bare, qa, chat, lettered, verify, or a template with {question}, {choices} and {answer}."
            "  [default: bare, or the one that generated the datasets]"
        ),
    ] = None,
    shots: Annotated[int, Option(help="Solved training examples before each question.")] = 0,
    shots_from: ShotsSource = None,
    max_tokens: Annotated[int | None, Option(help="Truncate questions from the left to fit this length.")] = None,
    dtype: options.Dtype = None,
    keep_tokens: Annotated[
        Literal["all", "answer", "steps", "last", "none"], Option(help="Whose states to store.")
    ] = "all",
    keep_layers: Annotated[str | None, Option(help="Which layers to store, from 0.  [default: all]")] = None,
    for_methods: Annotated[str | None, Option(help="Store only the tokens and layers that these methods read.")] = None,
    baselines: Annotated[
        str | None, Option(help="Also compute what pmi, entropy or p-true read. This adds no states to a cache.")
    ] = None,
    bits: Annotated[int, Option(help="For each stored value: 16 or 8.")] = 16,
    workers: options.Workers = None,
    gpus: options.Gpus = None,
    dry_run: options.DryRun = False,
    data_dir: options.DataDir = None,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Run models over datasets, and cache their states and likelihoods. A rerun does only what is missing."""
    print(tsplat.extract(**context.params))


@app.command("show")
def show_item(
    dataset: str,
    item: Annotated[str, Argument(help="The row's own id, an item id, or a position from 0.")],
    split: Annotated[str | None, Option(help="[default: any for an id, test for a position]")] = None,
    model: Annotated[str | None, Option(help="[default: the latest cache's]")] = None,
    prompt: Annotated[str | None, Option(help="[default: the latest cache's]")] = None,
    shots: Annotated[int | None, Option(min=0, help="[default: 0 with --prompt, or else the latest cache's]")] = None,
    shots_from: ShotsSource = None,
    data_dir: options.DataDir = None,
    workspace: options.Workspace = None,
) -> None:
    """Print an item's prompt, tokens and answer span."""
    from tsplat_jobs.datasets.show import describe_item

    opened_workspace = tsplat.open(workspace, create=True)
    print(describe_item(opened_workspace, dataset, item, split, model, prompt, data_dir, shots, shots_from))
