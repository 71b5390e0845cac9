"""The `extract` job: plans what is missing, checks that it fits, and runs it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tsplat.cache.index import CacheIndex, list_caches, load_sample
from tsplat.cache.settings import AUXILIARY_BASELINES, CacheSettings
from tsplat.data.datasets import Datasets, DatasetSubset
from tsplat.data.splits import SPLITS
from tsplat.errors import TsplatError, require_known
from tsplat.model.prompts import is_prompt_dropped
from tsplat.model.resolution import Model
from tsplat.model.templates import Template, describe_prompt, remove_start_flag, resolve_template
from tsplat.tree import Selection
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.audit import list_exclusions, run_audits
from tsplat_jobs.datasets.generation_prompt import find_generation_prompt
from tsplat_jobs.datasets.ingest import ensure_datasets
from tsplat_jobs.datasets.shots import PromptRequest, resolve_prompt_request
from tsplat_jobs.executor.interface import Executor
from tsplat_jobs.executor.placement import DEFAULT_GPU_MEMORY, get_min_gpu_memory
from tsplat_jobs.extract.plan import SHARDS_PER_WORKER, ModelPlan, plan_baseline
from tsplat_jobs.extract.result import ExtractResult, summarize_plans
from tsplat_jobs.extract.runner import plan_placements, run_plans
from tsplat_jobs.extract.selection import can_pool_for_methods, select_for_methods
from tsplat_jobs.paper import EXPERIMENTS
from tsplat_jobs.scope import Limits, expand_model_names, get_target_cap

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExtractConfig:
    """`tsplat.extract` documents the fields."""

    models: Sequence[str]
    datasets: Sequence[str] = ("all",)
    splits: Sequence[str] = SPLITS
    limits: Limits = field(default_factory=Limits)
    paper: bool = False
    data_dir: Path | None = None
    prompt: str | None = None
    shots: int = 0
    shots_from: str | None = None
    max_tokens: int | None = None
    dtype: str | None = None
    keep_tokens: str = "all"
    keep_layers: Sequence[int] | None = None
    for_methods: Sequence[str] = ()
    baselines: Sequence[str] = ()
    bits: int = 16
    workers: int | None = None
    gpus: int | None = None
    dry_run: bool = False

    def build_settings(self, model: Model, on_gpus: bool) -> CacheSettings:
        """Return the settings of the cache that this configuration fills for `model`, before examples are added."""
        require_known("number of bits", str(self.bits), ("16", "8"))
        if self.for_methods:
            selection = select_for_methods(self.for_methods, model.n_layers)
        else:
            tokens = "answer" if self.keep_tokens == "steps" else self.keep_tokens
            selection = Selection.validate(tokens, self.keep_layers, model.n_layers)
        return CacheSettings(
            model=model.name,
            model_source=model.source,
            model_revision=model.revision,
            weights_id=model.weights_id,
            tokenizer_id=model.tokenizer_id,
            template=resolve_template(self.prompt or "bare", lambda: model.tokenizer),
            max_tokens=self.max_tokens,
            dtype=self.dtype or ("bfloat16" if on_gpus else "float32"),
            tokens="steps" if self.keep_tokens == "steps" else selection.tokens,
            layers=tuple(sorted(set(selection.layers))),
            bits=self.bits,
            n_layers=model.n_layers,
            width=model.width,
        )


def extract(workspace: Workspace, executor: Executor, config: ExtractConfig) -> ExtractResult:
    """Cache the states that `config` selects and the workspace lacks.

    Raises:
        TsplatError: A name or setting is invalid, the resources are insufficient, or a worker failed.
    """
    for split in config.splits:
        require_known("split", split, SPLITS)
    for baseline in config.baselines:
        require_known("baseline", baseline, AUXILIARY_BASELINES)
    model_names = expand_model_names(workspace, config.models, config.paper)
    if config.paper:
        config = replace(config, datasets=[name for model in model_names for name in EXPERIMENTS[model].targets])
    models = [Model.find(name, workspace.model_aliases) for name in model_names]
    if not config.dry_run and config.workers in (None, 1):
        executor.prestart_pool_worker(["tsplat_jobs.extract.worker"], SHARDS_PER_WORKER)
    for model in models:
        # A dry run reports an unloadable model after planning, if the model's layer count and width are known.
        if not (config.dry_run and _has_shape(model)):
            model.require_loadable()
    gpu_memory = get_min_gpu_memory(executor.list_nodes())
    on_gpus = config.gpus != 0 and gpu_memory is not None
    if config.prompt is None:
        config = replace(config, prompt=find_generation_prompt(Datasets(workspace.catalog), config.datasets))
    all_settings = [config.build_settings(model, on_gpus) for model in models]

    dataset_names = _prepare_datasets(workspace, config, models)
    plans = [
        _plan_model(workspace, config, model, settings, dataset_names)
        for model, settings in zip(models, all_settings, strict=True)
    ]
    baselines = [name for name in AUXILIARY_BASELINES if name in (*config.baselines, *config.for_methods)]
    plans += [plan_baseline(plan, baseline) for plan in plans for baseline in baselines]
    result = summarize_plans(plans, gpu_memory or DEFAULT_GPU_MEMORY)
    if config.dry_run:
        try:
            plan_placements(workspace, executor, plans, config.workers, config.gpus)
        except TsplatError as error:
            logger.warning("Without --dry-run, this extraction would fail. %s", error)
    else:
        logger.info("%s", result.describe_totals())
        run_plans(workspace, executor, plans, config.workers, config.gpus)
    return result


def _resolve_pooling(
    workspace: Workspace, config: ExtractConfig, settings: CacheSettings, subsets: Sequence[DatasetSubset]
) -> CacheSettings:
    """Return `settings`, pooled by step if that suffices for `config.for_methods` and a dataset or cache has steps."""
    allows_pooling = settings.bits == 16 and not settings.parsed_template.suffix
    if settings.is_pooled and not allows_pooling:
        raise TsplatError("--keep-tokens steps needs --bits 16 and a prompt that ends in the answer.")
    if not (config.for_methods and allows_pooling and settings.tokens == "answer"):
        return settings
    pooled_settings = replace(settings, tokens="steps")
    has_pooled_cache = any(cache.id == pooled_settings.id for cache in list_caches(workspace.catalog))
    has_steps = has_pooled_cache or any(subset.has_steps for subset in subsets)
    return pooled_settings if has_steps and can_pool_for_methods(config.for_methods, settings.n_layers) else settings


def _has_shape(model: Model) -> bool:
    try:
        return model.n_layers > 0 and model.width > 0
    except AttributeError, TypeError, TsplatError:
        return False


def _prepare_datasets(workspace: Workspace, config: ExtractConfig, models: Sequence[Model]) -> list[str]:
    """Ingest and audit the selected datasets, and return those to extract."""
    names, unavailable_messages = ensure_datasets(
        workspace, config.datasets, config.data_dir, skip_unavailable=config.paper
    )
    for message in unavailable_messages:
        logger.warning("Skipped: %s", message)
    run_audits(workspace, names, models)
    for name, reason in list_exclusions(workspace.catalog).items():
        if name in config.datasets:
            logger.warning("%s is excluded, since %s. Its results will be marked.", name, reason)
        elif name in names:
            names.remove(name)
            logger.warning("Skipped: %s is excluded, since %s. List it in --datasets to extract it.", name, reason)
    return names


def _plan_model(
    workspace: Workspace, config: ExtractConfig, model: Model, settings: CacheSettings, dataset_names: Sequence[str]
) -> ModelPlan:
    if config.shots or config.shots_from:
        request = PromptRequest(config.prompt or "bare", config.shots, config.shots_from)
        template = resolve_prompt_request(workspace, model, request, dataset_names, config.data_dir)
        settings = replace(settings, template=template)
    subsets = list(_load_subsets(config, Datasets(workspace.catalog), settings, dataset_names))
    if not subsets:
        raise TsplatError(f"There is nothing to extract: no chosen dataset has a {' or '.join(config.splits)} split.")
    subsets = _filter_unprompted_subsets(subsets, config.datasets, settings.template, model)
    settings = _resolve_pooling(workspace, config, settings, subsets)
    plan = ModelPlan(model, _open_cache_index(workspace, model, settings, subsets))
    logger.info("Planning %s", plan.settings)
    for subset in subsets:
        plan.add_subset(subset)
    for name in dict.fromkeys(subset.dataset for subset in subsets):
        if plan.index.should_shuffle_choices(name):
            logger.info("The order of the choices in %s predicts the label, so the prompt shuffles them.", name)
    return plan


def _load_subsets(
    config: ExtractConfig, datasets: Datasets, settings: CacheSettings, names: Sequence[str]
) -> Iterator[DatasetSubset]:
    model = settings.model
    for name in names:
        for split, record in datasets.records[name].items():
            if split not in config.splits:
                continue
            if config.paper and name not in (
                EXPERIMENTS[model].targets if split == "test" else EXPERIMENTS[model].donors
            ):
                continue
            limit = config.limits.get_limit(split) or get_target_cap(model, record)
            yield load_sample(datasets, settings, name, split, limit)


def _filter_unprompted_subsets(
    subsets: Sequence[DatasetSubset], requested_names: Sequence[str], template: str, model: Model
) -> list[DatasetSubset]:
    """Return `subsets` without the datasets to which `template` cannot be applied.

    Raises:
        TsplatError: If such a dataset is in `requested_names`, or no other subset remains.
    """
    parsed_template = Template.parse(template)
    unprompted_datasets = {
        subset.dataset: parsed_template.find_mismatch(subset.items[0])
        for subset in subsets
        if is_prompt_dropped(subset.items[0], template, model.tokenizer)
    }
    remaining_subsets = [subset for subset in subsets if not unprompted_datasets.get(subset.dataset)]
    for name, mismatch in unprompted_datasets.items():
        if not mismatch:
            logger.info("%s holds completions, which continue their context without the prompt's leading text.", name)
            continue
        message = (
            f"{name} holds {mismatch} for --prompt '{describe_prompt(template)}' to use. "
            "Extract them with --prompt bare. Text to precede each one goes in the file's `context` column."
        )
        if name in requested_names or not remaining_subsets:
            raise TsplatError(message)
        logger.warning("Skipped: %s", message)
    return remaining_subsets


def _open_cache_index(
    workspace: Workspace, model: Model, settings: CacheSettings, subsets: Sequence[DatasetSubset]
) -> CacheIndex:
    """Return the index of the cache equivalent to `settings` that contains the most items of `subsets`.

    A format-1 cache may have another id for the same weights, or a template that differs only for completions.
    """
    items = [item for subset in subsets for item in subset.items]
    templates = {settings.template}
    if not any(item.completion and item.context for item in items):
        templates.add(remove_start_flag(settings.template))
    equivalent_settings = {}
    for stored_settings in list_caches(workspace.catalog):
        adapted_settings = replace(settings, weights_id=stored_settings.weights_id, template=stored_settings.template)
        if (
            adapted_settings.id == stored_settings.id
            and stored_settings.template in templates
            and model.has_weights_id(stored_settings.weights_id)
        ):
            equivalent_settings[adapted_settings.id] = adapted_settings
    equivalent_caches = [
        CacheIndex(workspace.catalog, adapted_settings)
        for adapted_settings in equivalent_settings.values() or [settings]
    ]
    return max(
        equivalent_caches,
        key=lambda index: (sum(item.id in index.locations for item in items), index.settings == settings),
    )
