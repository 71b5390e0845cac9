"""The commands that prepare data. Their parameters are the keywords of the API's functions."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

import tsplat
from tsplat.model.resolution import SMALL_MODEL
from tsplat_jobs.cli import file_options, options

app = typer.Typer()


@app.command("demo")
def run_demo(
    workspace: Annotated[str, Option(help="Separate from your own work.")] = "tsplat-demo",
    model: str = SMALL_MODEL,
    executor: options.Executor = "ray",
) -> None:
    """Audit, extract, train and query, on a small model and bundled questions."""
    from tsplat_jobs.cli.demo import print_demo
    from tsplat_jobs.executor import create_executor
    from tsplat_jobs.progress import ProgressBars, report_progress_to

    with report_progress_to(ProgressBars()), create_executor(executor) as job_executor:
        print_demo(tsplat.open(workspace, create=True), job_executor, model)


@app.command()
def ingest(
    context: Context,
    benchmarks: Annotated[list[str] | None, Argument(help="Built-in benchmarks, or all.")] = None,
    file: Annotated[Path | None, Option(help="Your items: JSON, CSV, Parquet or Excel; - is standard input.")] = None,
    hub: Annotated[str | None, Option(help="A Hugging Face dataset: OWNER/NAME[:CONFIG][@REVISION].")] = None,
    name: Annotated[str | None, Option(help="The dataset that the file becomes.")] = None,
    split: Annotated[str | None, Option(help="train, val, test, or a ratio such as 80/10/10.")] = None,
    hub_splits: Annotated[
        str | None, Option(help="The hub's splits to read, as in train=train,test=validation.  [default: by name]")
    ] = None,
    columns: file_options.Columns = None,
    question_template: file_options.QuestionTemplate = None,
    labels: Annotated[Path | None, Option(help="A file with each row's answer, one on a line.")] = None,
    group_by: file_options.GroupBy = None,
    answer_as: Annotated[
        Literal["index0", "index1", "letter", "text"] | None, Option(help="How to read the answer column.")
    ] = None,
    completion: Annotated[bool, Option("--completion", help="The choices continue the question's text.")] = False,
    keep_conflicts: Annotated[
        bool, Option("--keep-conflicts", help="Accept identical questions with different labels.")
    ] = False,
    exclude: Annotated[str | None, Option(help="Leave out the items that these datasets' test splits have.")] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Leave out invalid rows, and count them.")] = False,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    data_dir: options.DataDir = None,
    workspace: options.Workspace = None,
) -> None:
    """Add built-in benchmarks, a hub dataset or a file of your own to the catalog."""
    context.params["benchmarks"] = ",".join(benchmarks or ()) or None
    print(tsplat.ingest(**context.params))


@app.command()
def download(
    context: Context,
    models: Annotated[str | None, Option(help="Presets, hub ids or directories; all is the paper's three.")] = None,
    datasets: Annotated[str | None, Option(help="Comma-separated built-in benchmarks, or all.")] = None,
    data_dir: options.DataDir = None,
    workspace: options.Workspace = None,
) -> None:
    """Download models and benchmarks into HF_HOME, for compute nodes with no network."""
    print(tsplat.download(**context.params))


@app.command()
def audit_length(
    context: Context,
    datasets: options.Datasets = None,
    tokenizer: Annotated[str | None, Option(help="Models.  [default: the workspace's, or else an ungated one]")] = None,
    threshold: Annotated[
        float | None,
        Option(help="Exclude a set when a fair length rule gets this far from chance to perfect.  [default: 0.25]"),
    ] = None,
    length_only: Annotated[bool, Option("--length-only", help="Skip the classifiers and the overlap count.")] = False,
    data_dir: options.DataDir = None,
    workspace: options.Workspace = None,
) -> None:
    """Find the datasets that can be solved without a model."""
    print(tsplat.audit_length(**context.params))
