"""The API function that makes a dataset of a model's own answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tsplat.data.items import MAX_SAMPLES
from tsplat.data.userfiles import ColumnsArgument, ReadOptions
from tsplat.errors import ConfigurationError
from tsplat.workspace import WorkspaceLike, open_workspace
from tsplat_jobs.api.common import PathLike, ProgressOption, prepare_job, resolve_data_dir
from tsplat_jobs.arguments import Count, NonNegative, validate_arguments
from tsplat_jobs.executor import ExecutorName

if TYPE_CHECKING:
    from tsplat_jobs.generate.job import GenerateResult


@validate_arguments
def generate(
    workspace: WorkspaceLike,
    rows: Any = None,
    *,
    model: PathLike,
    name: str,
    file: PathLike | None = None,
    questions: str | None = None,
    limit: Count | None = None,
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 8,
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.8,
    max_new_tokens: Count | None = None,
    seed: NonNegative = 0,
    grader: str | Callable[[str, list[str]], object] | None = None,
    prompt: str = "qa",
    stop: str | list[str] | None = None,
    split: str | None = None,
    columns: ColumnsArgument | None = None,
    question_template: str | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    workers: Count | None = None,
    gpus: NonNegative | None = None,
    data_dir: PathLike | None = None,
    executor: ExecutorName = "ray",
    address: str | None = None,
    progress: ProgressOption = True,
) -> GenerateResult:
    """Sample a model's answers to questions, grade them against references, and store them as the dataset `name`.

    Samples are kept in the workspace, so a rerun samples only the questions that lack them. `rows`, `file`, `columns`,
    `question_template`, `group_by`, `encoding` and `sheet` are as in `ingest`, with the columns `question` and
    `references`. `dtype`, `workers` and `gpus` are as in `extract`.

    Args:
        model: A preset, hub id or directory.
        name: The dataset to create or update.
        questions: "nq-open", "triviaqa", "gsm8k" or "gsm8k-train", as an alternative to `rows`.
        limit: A seeded sample of the questions. A larger sample contains a smaller one.
        samples: The number of answers to each question.
        temperature: 0 selects the most likely token.
        max_new_tokens: None means 64, or 320 with the numeric grader.
        seed: With a question's text, it determines that question's samples.
        grader: "match", "numeric", `FILE.py:FUNCTION`, or a function from an answer and a list of references to a
            boolean. None means "numeric" for GSM8K, and otherwise "match".
        prompt: "qa", "bare", "chat", or a template with `{question}`.
        stop: Texts that end an answer, as the model's end token does. None means none for "chat", a newline with the
            match grader, and otherwise the start of another question.
        split: As in `ingest`. None follows the `split` column, or means "70/10/20".

    Returns:
        The counts of questions and answers, and the dataset's splits.

    Raises:
        TsplatError: A row is invalid, a worker or the grader failed, or a split has answers of only one label.
    """
    sources = [source for source in (rows, file, questions) if source is not None]
    if len(sources) != 1:
        raise ConfigurationError("Give either --file (in Python, rows) or a built-in set as --questions.")
    read_options = ReadOptions(
        columns=columns, question_template=question_template, group_by=group_by, encoding=encoding, sheet=sheet
    )
    if questions and read_options != ReadOptions():
        raise ConfigurationError("The options for reading a file do not apply to --questions.")
    from tsplat.data.benchmarks.question_sets import DEFAULT_GRADERS
    from tsplat_jobs.generate.graders import load_grader
    from tsplat_jobs.generate.questions import read_built_in_questions, read_question_rows, split_questions

    if questions is None:
        input_rows, source = read_question_rows(sources[0], read_options)
    else:
        input_rows, source = read_built_in_questions(questions, resolve_data_dir(data_dir))
    question_splits = split_questions(input_rows, source, split, limit)
    loaded_grader = load_grader(grader or DEFAULT_GRADERS.get(questions or "", "match"))
    with prepare_job(progress, executor, address) as job_executor:
        from tsplat_jobs.generate.job import GenerateConfig, generate_dataset

        config = GenerateConfig(
            model=str(model),
            name=name,
            grader=loaded_grader,
            samples=samples,
            temperature=temperature,
            max_new_tokens=max_new_tokens or (320 if loaded_grader.name == "numeric" else 64),
            seed=seed,
            prompt=prompt,
            stop=[stop] if isinstance(stop, str) else stop,
            dtype=dtype,
            workers=workers,
            gpus=gpus,
        )
        return generate_dataset(open_workspace(workspace, create=True), job_executor, question_splits, config)
