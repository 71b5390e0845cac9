"""The commands that use a trained detector, or scores from elsewhere."""

import json
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

import tsplat
from tsplat.errors import TsplatError
from tsplat_jobs.cli import file_options, options
from tsplat_jobs.display import TextTable

logger = logging.getLogger(__name__)

_NULLABLE_FIELDS = ("id", "p_correct")
"""`score` prints these as null, and omits any other field that is None."""

app = typer.Typer()
RunId = Annotated[str, Argument(help="A trained run's id, or a prefix of it.")]


@app.command("export")
def export_detector(run: RunId, output_directory: Path, workspace: options.Workspace = None) -> None:
    """Copy a detector to a directory that works on any machine."""
    logger.info("Exported to %s.", tsplat.export_detector(workspace, run, output_directory))


@app.command("score")
def score_file(
    context: Context,
    rows: Annotated[
        Path,
        Argument(
            metavar="FILE", help="Questions with choices, answers or steps, as for `ingest`; - is standard input."
        ),
    ],
    detector: Annotated[str, Option(help="A run's id, or an exported directory.")],
    per: Annotated[Literal["step", "token"] | None, Option(help="Also score each step or token of an answer.")] = None,
    columns: file_options.Columns = None,
    question_template: file_options.QuestionTemplate = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    model: Annotated[str | None, Option(help="Where the detector's model is, if it has moved.")] = None,
    other_model: Annotated[bool, Option("--other-model", help="Accept any --model of the same shape.")] = False,
    completion: Annotated[
        bool | None,
        Option(help="Whether the choices continue the question's text.  [default: as in the detector's donor]"),
    ] = None,
    trust_code: options.TrustCode = False,
    workers: Annotated[int | None, Option(help="Ray actors.  [default: none, or all of --address]")] = None,
    executor: Annotated[
        Literal["ray", "local"] | None, Option(help="[default: ray with --workers or --address, or else local]")
    ] = None,
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Score new answers with a trained detector, and print one JSON line for each row."""
    from tsplat.data.userfiles import FailedRow

    failed_rows = []
    for row in tsplat.score(**context.params):
        if isinstance(row, FailedRow):
            failed_rows.append(row)
        print(
            json.dumps(
                {name: value for name, value in vars(row).items() if value is not None or name in _NULLABLE_FIELDS}
            )
        )
    if failed_rows:
        raise TsplatError(
            f"Rows that were not scored: {len(failed_rows):,}. Each has an `error` in its output line. "
            f"The first is line {failed_rows[0].line}: {failed_rows[0].error}"
        )


@app.command()
def evaluate(
    context: Context,
    run: RunId,
    models: Annotated[str, Option(help="Other cached models of the same depth and width.")],
    targets: options.Targets = None,
    limit: options.Limit = None,
    cache: options.CacheId = None,
    trust_code: options.TrustCode = False,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Score a detector on another model than the one it was trained for."""
    print(tsplat.evaluate(**context.params))


@app.command("record")
def record_scores(
    context: Context,
    scores: Annotated[
        Path, Argument(metavar="FILE", help="Rows with id and scores, as `score` prints them; - is standard input.")
    ],
    model: Annotated[str, Option(help="The model that the scores are about.")],
    method: Annotated[str, Option(help="A name of your own.")],
    target: Annotated[str, Option(help="The dataset whose test split was scored.")],
    donor: Annotated[str | None, Option(help="The dataset that the method was trained on, if any.")] = None,
    seed: int | None = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    prompt: options.CachedPrompt = None,
    cache: options.CacheId = None,
    workspace: options.Workspace = None,
) -> None:
    """Add scores that were computed elsewhere to the results."""
    metrics = tsplat.record_scores(**context.params)
    print(TextTable(list(metrics), [[f"{value:.4g}" if value % 1 else int(value) for value in metrics.values()]]))
