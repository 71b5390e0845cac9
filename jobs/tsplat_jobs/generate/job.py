"""Plans the prompts that have no stored samples, runs them on an executor, and ingests the graded answers."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import batched

import torch

from tsplat.cache.settings import CacheSettings
from tsplat.data.items import Item, LabelledAnswer, make_answer_item, make_question
from tsplat.data.splits import Split
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.generation import Prompt, Sample, Sampler, SamplingSettings
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import Model
from tsplat.model.templates import QUESTION, Template
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.ingest import IngestResult, check_custom_name, store_splits, summarize_datasets
from tsplat_jobs.display import JobResult, Section, format_percent
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, WorkerPool
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.executor.placement import get_min_gpu_memory, plan_placement
from tsplat_jobs.extract.job import ExtractConfig
from tsplat_jobs.extract.worker import get_engine
from tsplat_jobs.generate.graders import Grader, parse_reference
from tsplat_jobs.generate.sample_store import SampleStore
from tsplat_jobs.progress import ProgressTracker

logger = logging.getLogger(__name__)

_CPU_WORK_SAMPLES = 256
_GPU_WORK_SAMPLES = 2048
"""The samples of one unit of work, which is what an interruption loses for each worker."""


@dataclass(frozen=True, kw_only=True)
class GenerateConfig:
    """`tsplat.generate` documents the fields."""

    model: str
    name: str
    grader: Grader
    samples: int
    temperature: float
    max_new_tokens: int
    seed: int
    prompt: str
    stop: Sequence[str] | None = None
    dtype: str | None = None
    workers: int | None = None
    gpus: int | None = None


@dataclass(frozen=True, kw_only=True)
class GenerateResult(JobResult):
    dataset: IngestResult
    question_count: int
    sample_count: int
    """The samples with text."""
    correct_count: int
    truncated_count: int
    """The samples that `max_new_tokens` ended."""
    empty_count: int
    """The samples without text, which the dataset leaves out."""

    def list_sections(self) -> Sequence[Section]:
        lines = [
            f"{self.sample_count:,} answers to {self.question_count:,} questions, "
            f"{format_percent(self.correct_count / self.sample_count)}% correct."
        ]
        if self.truncated_count:
            lines.append(f"{self.truncated_count:,} reached --max-new-tokens, and were graded as they are.")
        if self.empty_count:
            lines.append(f"{self.empty_count:,} more were empty, and are left out.")
        return ["\n".join(lines), *self.dataset.list_sections()]


def generate_dataset(
    workspace: Workspace, executor: Executor, questions: Mapping[str, Split], config: GenerateConfig
) -> GenerateResult:
    """Sample and grade answers to `questions`, whose candidates are their references, and store them as a dataset.

    Raises:
        TsplatError: A setting is invalid, a worker or the grader failed, or a split has answers of only one label.
    """
    check_custom_name(config.name)
    items = [item for split in questions.values() for item in split.items]
    _check_references(config.grader, items)
    model = Model.find(config.model, workspace.model_aliases)
    model.require_loadable()
    on_gpus = config.gpus != 0 and get_min_gpu_memory(executor.list_nodes()) is not None
    settings = ExtractConfig(models=[], prompt=config.prompt, dtype=config.dtype).build_settings(model, on_gpus)
    sampling = _resolve_sampling(config, settings.parsed_template)
    identity = {"weights_id": settings.weights_id, "tokenizer_id": settings.tokenizer_id, "dtype": settings.dtype}
    identity_fields = identity | asdict(sampling) | {"template": settings.template, "seed": config.seed}
    store = SampleStore(workspace.storage, compute_digest(identity_fields))

    samples_by_question = store.load_samples()
    missing_questions = list(dict.fromkeys(item.context for item in items if item.context not in samples_by_question))
    logger.info("Questions to answer: %s of %s.", f"{len(missing_questions):,}", f"{len(items):,}")
    if missing_questions:
        prompts = build_prompts(model, settings.template, missing_questions, config.seed, config.max_new_tokens)
        _sample_prompts(executor, model, settings, sampling, prompts, store, config)
        samples_by_question = store.load_samples()

    provenance = {"model": model.name, "model_revision": model.revision, "prompt": config.prompt}
    generation = json.dumps(provenance | identity_fields | {"grader": config.grader.name})
    splits = {
        name: Split(
            items=_grade_questions(split.items, samples_by_question, config.grader),
            source=replace(split.source, generation=generation),
        )
        for name, split in questions.items()
    }
    try:
        store_splits(workspace, config.name, splits)
    except TsplatError as error:
        raise TsplatError(
            f"{error} The samples are kept, so a run with another --grader or --split, or with more "
            "questions, reuses them."
        ) from None
    stored_items = [item for split in splits.values() for item in split.items]
    samples = [sample for item in items for sample in samples_by_question[item.context]]
    return GenerateResult(
        dataset=summarize_datasets(workspace, [config.name]),
        question_count=len(stored_items),
        sample_count=sum(len(item.samples) for item in stored_items),
        correct_count=sum(item.labels[index] for item in stored_items for index in item.samples),
        truncated_count=sum(sample.is_truncated for sample in samples if sample.text),
        empty_count=sum(not sample.text for sample in samples),
    )


def _check_references(grader: Grader, items: Sequence[Item]) -> None:
    """Raise `TsplatError` before sampling if the grader fails, or cannot accept any answer to a question."""
    grader.grade_answer(items[0].candidates[0], items[0].candidates)
    for item in items if grader.name == "numeric" else ():
        if not any(map(parse_reference, item.candidates)):
            raise TsplatError(
                f"--grader numeric: expected a number in the references of {item.context[:60]!r}, "
                f"got {item.candidates[0][:60]!r}."
            )


def _resolve_sampling(config: GenerateConfig, template: Template) -> SamplingSettings:
    if template.lists_choices or template.suffix:
        raise TsplatError(f"--prompt: expected a prompt that ends where the answer starts, got {config.prompt!r}.")
    stop_texts = config.stop
    if stop_texts is None and config.prompt == "chat":
        stop_texts = []
    elif stop_texts is None:
        # A base model continues with another question, whose line starts as the prompt's question does.
        question_marker = template.text.partition(QUESTION)[0].rpartition("\n")[2].rstrip()
        stop_texts = [f"\n{question_marker}" if question_marker else "\n\n"]
        if config.grader.name == "match":
            stop_texts = ["\n"]
    return SamplingSettings(
        sample_count=config.samples,
        temperature=config.temperature,
        max_new_tokens=config.max_new_tokens,
        stop_texts=[text.replace("\\n", "\n") for text in stop_texts if text],
    )


def build_prompts(
    model: Model, template: str, questions: Sequence[str], seed: int, max_new_tokens: int
) -> dict[str, Prompt]:
    """Return each question's prompt, with the tokens that `extract` puts before an answer. The longest is first.

    Raises:
        TsplatError: A prompt and `max_new_tokens` exceed the model's context.
    """
    trees = TreeBuilder(model.tokenizer, template).build([make_question(question, ["A"]) for question in questions])
    prompts = {
        question: Prompt(tree.token_ids[: tree.answer_starts[0]].tolist(), int(compute_digest(seed, question), 16))
        for question, tree in zip(questions, trees, strict=True)
    }
    sorted_questions = sorted(prompts, key=lambda question: (-len(prompts[question].token_ids), question))
    max_length = len(prompts[sorted_questions[0]].token_ids)
    if model.max_sequence_length and max_length + max_new_tokens > model.max_sequence_length:
        raise TsplatError(
            f"The prompt for {sorted_questions[0][:60]!r} has {max_length:,} tokens. With --max-new-tokens "
            f"{max_new_tokens}, that exceeds the model's limit of {model.max_sequence_length:,}."
        )
    return {question: prompts[question] for question in sorted_questions}


def _create_worker(
    settings: CacheSettings, sampling: SamplingSettings, resources: Resources
) -> Callable[[Sequence[Prompt]], list[list[Sample]]]:
    sampler = Sampler(get_engine(settings, int(resources.gpus)), settings.find_model().tokenizer, sampling)

    def sample_answers(prompts: Sequence[Prompt]) -> list[list[Sample]]:
        torch.set_num_threads(resources.cpus)
        return sampler.sample_answers(prompts)

    return sample_answers


def _sample_prompts(
    executor: Executor,
    model: Model,
    settings: CacheSettings,
    sampling: SamplingSettings,
    prompts: Mapping[str, Prompt],
    store: SampleStore,
    config: GenerateConfig,
) -> None:
    """Sample the answers to `prompts`, which are by question, and save each unit of work as it finishes."""
    placement = plan_placement(model, settings.dtype, executor, config.workers, config.gpus)
    if not executor.is_remote:
        model.download()
    work_samples = _GPU_WORK_SAMPLES if placement.resources.gpus else _CPU_WORK_SAMPLES
    work_count = max(placement.worker_count, math.ceil(len(prompts) * sampling.sample_count / work_samples))
    question_batches = list(batched(prompts, math.ceil(len(prompts) / work_count), strict=False))
    inputs = [[prompts[question] for question in questions] for questions in question_batches]
    pool = WorkerPool(model.name, partial(_create_worker, settings, sampling), inputs, placement)
    with (
        ProgressTracker("Generating", len(prompts), "questions") as progress,
        closing(executor.run_pools(JobContext(), [pool])) as result_lists,
    ):
        for results in result_lists:
            for result in results:
                store.save_samples(dict(zip(question_batches[result.index], result.value, strict=True)))
                progress.advance(len(result.value))


def _grade_questions(
    questions: Sequence[Item], samples_by_question: Mapping[str, Sequence[Sample]], grader: Grader
) -> list[Item]:
    """Return an item for each of `questions` that has a non-empty sample. Each distinct text is graded once."""
    items = []
    for question in questions:
        texts = [sample.text for sample in samples_by_question[question.context] if sample.text]
        grades = {text: grader.grade_answer(text, question.candidates) for text in dict.fromkeys(texts)}
        if texts:
            items.append(
                make_answer_item(
                    question.context,
                    [LabelledAnswer(text, *grades[text]) for text in texts],
                    group_id=question.group_id,
                    source_id=question.source_id,
                    meta={**question.meta, "references": question.candidates},
                )
            )
    return items
