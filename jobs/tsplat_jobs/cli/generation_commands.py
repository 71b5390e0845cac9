"""The command that samples a model's answers. Its parameters are the keywords of `tsplat.generate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Context, Option

import tsplat
from tsplat_jobs.cli import file_options, options

app = typer.Typer()


@app.command()
def generate(
    context: Context,
    model: Annotated[str, Option(help="A preset, hub id or directory.")],
    name: Annotated[str, Option(help="The dataset that the answers become.")],
    file: Annotated[Path | None, Option(help="Rows of question and references; - is standard input.")] = None,
    questions: Annotated[str | None, Option(help="Built-in: nq-open, triviaqa, gsm8k or gsm8k-train.")] = None,
    limit: Annotated[int | None, Option(help="A seeded sample of the questions.")] = None,
    samples: Annotated[int, Option(help="Answers to each question.")] = 8,
    temperature: Annotated[float, Option(help="0 selects the most likely token.")] = 0.8,
    max_new_tokens: Annotated[int | None, Option(help="[default: 64, or 320 with the numeric grader]")] = None,
    seed: int = 0,
    grader: Annotated[
        str | None, Option(help="match, numeric or FILE.py:FUNCTION.  [default: match, or numeric for GSM8K]")
    ] = None,
    prompt: Annotated[str, Option(help="qa, bare, chat, or a template with {question}.")] = "qa",
    stop: Annotated[
        list[str] | None, Option(help="A text that ends an answer; repeatable.  [default: by prompt and grader]")
    ] = None,
    split: Annotated[str | None, Option(help="train, val, test, or a ratio.  [default: 70/10/20]")] = None,
    columns: Annotated[
        str | None, Option(help="Columns by role, as in question=q,references=answer.aliases.  [default: inferred]")
    ] = None,
    question_template: file_options.QuestionTemplate = None,
    group_by: file_options.GroupBy = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    dtype: options.Dtype = None,
    workers: options.Workers = None,
    gpus: options.Gpus = None,
    data_dir: options.DataDir = None,
    executor: options.Executor = "ray",
    address: options.Address = None,
    workspace: options.Workspace = None,
) -> None:
    """Sample a model's answers to questions, grade them, and store them as a dataset. A rerun resumes."""
    context.params["stop"] = stop or None
    print(tsplat.generate(**context.params))
