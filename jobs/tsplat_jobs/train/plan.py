"""Determines a grid's runs and evaluations from its configuration and from what is cached."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tsplat.cache.cache import Cache
from tsplat.cache.index import CacheIndex, ExtractArguments, NotCachedError, find_cache, list_caches
from tsplat.cache.local_shard_cache import LocalShardCache
from tsplat.cache.settings import AUXILIARY_BASELINES, CacheSettings
from tsplat.catalog import queries
from tsplat.data.benchmarks import BENCHMARKS
from tsplat.data.datasets import MIXTURE_SEPARATOR, Datasets
from tsplat.errors import TsplatError, require_known
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.audit import find_workspace_models, list_exclusions, run_audits
from tsplat_jobs.paper import EXPERIMENTS
from tsplat_jobs.scope import Limits, expand_model_names, get_target_cap
from tsplat_jobs.train.runs import Run
from tsplat_readers.learner import TrainingConfig, has_pairs
from tsplat_readers.models.baselines import STEP_BASELINE_KINDS
from tsplat_readers.registry import ScorerConfig, list_variants

logger = logging.getLogger(__name__)

MethodVariant = tuple[str, str, ScorerConfig]
"""A method's name, a variant's name, and its configuration."""


@dataclass(frozen=True, kw_only=True)
class GridConfig:
    """`tsplat.train_grid` documents the fields."""

    models: Sequence[str] = ()
    donors: Sequence[str] = ("all",)
    leave_one_out: bool = False
    targets: Sequence[str] = ("all",)
    methods: Sequence[str] = ()
    variants: Sequence[MethodVariant] = ()
    """A study's variants, in addition to those of `methods`."""
    seeds: Sequence[int] = (0, 1, 2)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    limits: Limits = field(default_factory=Limits)
    paper: bool = False
    prompt: str | None = None
    shots: int | None = None
    cache_ids: Sequence[str] = ()
    local_cache: LocalShardCache | None = None
    memory_gb: float | None = None
    dry_run: bool = False


@dataclass
class Grid:
    """The runs on one cache."""

    settings: CacheSettings
    donors: dict[str, tuple[Cache, Cache]]
    """Each donor's train and val splits."""
    targets: dict[str, Cache]
    runs: list[Run] = field(default_factory=list)
    memory_gb: float | None = None
    """The job's budget for donors in memory, on each node."""

    @cached_property
    def evaluations(self) -> list[tuple[Cache, list[Run]]]:
        """Each run on each test split that it can score, and on its donor's validation split or else on all donors'."""
        validation_evaluations = [
            (val, [run for run in self.runs if run.donor in (name, None)])
            for name, (_, val) in self.donors.items()
            if not val.subset.components
        ]
        evaluations = [(target, self.runs) for target in self.targets.values()] + validation_evaluations
        return [(split, [run for run in runs if run.can_score(split)]) for split, runs in evaluations]

    @property
    def donor_datasets(self) -> list[str]:
        return _split_mixtures(list(self.donors))


def plan_grids(workspace: Workspace, config: GridConfig) -> list[Grid]:
    """Audit the extracted datasets that need it, and return a grid for each model.

    Raises:
        NotCachedError: A requested split has not been extracted.
        TsplatError: A name is unknown, or a cache lacks the states that a method reads.
    """
    catalog = workspace.catalog
    if unaudited_datasets := queries.list_unaudited_datasets(catalog):
        run_audits(workspace, unaudited_datasets, find_workspace_models(workspace))
    variants = [variant for method in dict.fromkeys(config.methods) for variant in list_variants(method)]
    if len({(method, variant) for method, variant, _ in variants}) < len(variants):
        raise TsplatError("Two of these readers have the same class name, which is their name in the results.")
    config = replace(config, variants=[*variants, *config.variants])
    if any(MIXTURE_SEPARATOR in donor and "all" in _split_mixtures([donor]) for donor in config.donors):
        raise TsplatError(f"A mixture names its datasets, as in arc-easy{MIXTURE_SEPARATOR}openbookqa.")
    datasets = Datasets(catalog)
    for name in (*_split_mixtures(config.donors), *config.targets):
        require_known("dataset", name, [*dict.fromkeys((*BENCHMARKS, *datasets.records)), "all"])
    return [_plan_grid(workspace, datasets, config, model) for model in _list_models(workspace, config)]


def _list_models(workspace: Workspace, config: GridConfig) -> list[str]:
    if config.models or config.paper:
        return expand_model_names(workspace, config.models or ["all"], config.paper)
    prefixes = tuple(config.cache_ids or [""])
    models = [settings.model for settings in list_caches(workspace.catalog) if settings.id.startswith(prefixes)]
    if not models:
        raise NotCachedError([("Nothing is cached yet. Start with:", {"models": ["MODEL"]})])
    return list(dict.fromkeys(models))


def _split_mixtures(donors: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.strip() for donor in donors for name in donor.split(MIXTURE_SEPARATOR)))


def _normalize_mixtures(donors: Sequence[str], leave_one_out: bool) -> dict[str, list[str]]:
    """Return each donor's datasets by its name. Both are sorted, so that `a+b` and `b+a` are one donor."""
    mixtures = [_split_mixtures([donor]) for donor in donors]
    if leave_one_out:
        if len(names := _split_mixtures(donors)) < 2:
            raise TsplatError(f"--leave-one-out needs at least two donors, got {len(names)}.")
        mixtures = [[name for name in names if name != left_out] for left_out in names]
    return {MIXTURE_SEPARATOR.join(sorted(names)): sorted(names) for names in mixtures}


def _apply_paper_preset(datasets: Datasets, config: GridConfig, model: str) -> GridConfig:
    experiment = EXPERIMENTS[model]
    donors = [name for name in experiment.donors if "train" in datasets.records.get(name, {})]
    targets = [name for name in experiment.targets if "test" in datasets.records.get(name, {})]
    if missing_datasets := ({*experiment.donors} - {*donors}) | ({*experiment.targets} - {*targets}):
        logger.warning(
            "For %s, the workspace lacks splits that the paper uses, of %s.", model, ", ".join(sorted(missing_datasets))
        )
    return replace(config, donors=donors, targets=targets, seeds=experiment.seeds)


def _plan_grid(workspace: Workspace, datasets: Datasets, config: GridConfig, model: str) -> Grid:
    if config.paper:
        config = _apply_paper_preset(datasets, config, model)
    donors = config.donors if any(scorer.has_donor for _, _, scorer in config.variants) else ()
    for name in _split_mixtures(donors):
        splits = BENCHMARKS[name].splits if name in BENCHMARKS else datasets.records.get(name, ["train"])
        if "train" not in splits:
            raise TsplatError(f"{name} has no training split, so it cannot be a donor.")
    named_splits = [(name, split) for name in _split_mixtures(donors) for split in ("train", "val")]
    named_splits += [(name, "test") for name in config.targets]
    named_splits = [(name, split) for name, split in named_splits if name != "all"]
    settings = find_cache(workspace.catalog, model, named_splits, config.prompt, config.cache_ids, config.shots)

    opener = _SplitOpener(workspace, datasets, config, settings)
    mixtures = _normalize_mixtures(opener.expand_names(donors, "train"), config.leave_one_out and bool(donors))
    train = opener.open_splits(_split_mixtures(list(mixtures)), "train")
    val = opener.open_splits(_split_mixtures(list(mixtures)), "val")
    targets = opener.open_splits(opener.expand_names(config.targets, "test"), "test")
    if opener.missing:
        raise NotCachedError(opener.missing)
    if not targets:
        raise TsplatError(f"{model} has no target cached. Extract a dataset's test split.")
    if donors and not train:
        raise TsplatError(
            f"{model} has no donor cached. Extract a dataset's train and val splits, "
            "or choose --methods likelihood,length, which need none."
        )
    grid = Grid(settings, {}, targets, memory_gb=config.memory_gb)
    for donor, names in mixtures.items():
        grid.donors[donor] = (Cache.mix([train[name] for name in names]), Cache.mix([val[name] for name in names]))
    for variant in config.variants:
        grid.runs += _list_runs(grid, variant, config)
    if config.variants and not grid.runs:
        raise TsplatError("None of these methods applies to these datasets. ensemble, probe and three-stream-plus do.")
    require_step_targets(grid)
    for method in _list_implied_baselines(grid) if config.methods else ():
        if method not in config.methods:
            grid.runs += [run for variant in list_variants(method) for run in _list_runs(grid, variant, config)]
    return grid


def require_step_targets(grid: Grid) -> None:
    """Warn of the targets that runs trained on steps cannot score. Raises `TsplatError` if that is all of them."""
    names = [name for name, target in grid.targets.items() if not target.has_steps]
    if not names or not any(run.reads_steps for run in grid.runs):
        return
    message = (
        f"A detector that is trained on steps is evaluated on steps, and these targets have none: {', '.join(names)}."
    )
    if len(names) == len(grid.targets):
        raise TsplatError(f"{message} `tsplat score` applies it to any answers.")
    logger.warning("Skipped: %s", message)


def _list_implied_baselines(grid: Grid) -> list[str]:
    """Return the baselines that results on labelled answers are reported beside. They read no states."""
    methods = []
    if any(item.has_several_samples for target in grid.targets.values() for item in target.items):
        methods.append("majority-vote")
    if any(run.reads_steps for run in grid.runs):
        methods += [kind.name for kind in STEP_BASELINE_KINDS]
    return methods


class _SplitOpener:
    """Opens one cache's splits, and collects those that are missing so that one error lists them all."""

    def __init__(self, workspace: Workspace, datasets: Datasets, config: GridConfig, settings: CacheSettings) -> None:
        self._datasets, self._config = datasets, config
        self._index = CacheIndex(workspace.catalog, settings, config.local_cache)
        self._exclusions = list_exclusions(workspace.catalog)
        self._baselines = [scorer.kind for _, _, scorer in config.variants if scorer.kind in AUXILIARY_BASELINES]
        self.missing: list[tuple[str, ExtractArguments]] = []

    def expand_names(self, names: Sequence[str], split: str) -> list[str]:
        """Replace "all" by the datasets whose `split` is cached and that no audit excludes."""
        expanded_names = []
        for name in self._index.list_requested_datasets(split) if "all" in names else ():
            if split not in self._datasets.records[name]:
                continue
            if name not in self._exclusions:
                expanded_names.append(name)
            elif name not in names:
                reason = self._exclusions[name]
                logger.warning("Skipped: %s %s is excluded, since %s. To use it, list it by name.", name, split, reason)
        return list(dict.fromkeys([*expanded_names, *(name for name in names if name != "all")]))

    def open_splits(self, names: Sequence[str], split: str) -> dict[str, Cache]:
        caches = {}
        for name in names:
            limit = self._config.limits.get_limit(split)
            if self._config.paper and not limit:
                record = self._datasets.get_record(name, split)
                limit = get_target_cap(self._index.settings.model, record) or record.n_items
            try:
                caches[name] = self._index.open_split(self._datasets, name, split, limit)
                if self._baselines and split != "train":
                    caches[name] = self._index.attach_statistics(self._datasets, caches[name], self._baselines)
            except NotCachedError as error:
                self.missing += error.missing
        return caches


def _list_runs(grid: Grid, method_variant: MethodVariant, config: GridConfig) -> list[Run]:
    """Return one variant's runs, for each donor and seed that it uses."""
    settings, (method, variant, scorer) = grid.settings, method_variant
    selection = scorer.get_required_selection(settings.n_layers)
    if not scorer.can_read_cache(settings, selection):
        raise TsplatError(
            f"{method} reads {selection}, but cache {settings.id} keeps {settings.describe_states()}. "
            "Choose other --methods, or extract again with these methods in --for-methods."
        )
    if not scorer.has_donor:
        run = Run(settings, method, variant, scorer)
        if any(map(run.can_score, grid.targets.values())):
            return [run]
        logger.warning("Skipped: %s compares a question's samples, and no target holds labelled answers.", method)
        return []
    runs = []
    for donor, (train, val) in grid.donors.items():
        run = Run(settings, method, variant, scorer, train, val)
        # A method that reads the question's tokens would read a solution again for each step.
        if train.has_steps and selection.tokens != "all":
            run = replace(run, train=train.view_steps(), val=val.view_steps(), solution_val=val)
        assert run.train
        if scorer.needs_steps and not run.reads_steps:
            continue
        if scorer.needs_pairs and not has_pairs(run.train.items):
            logger.warning(
                "Skipped: %s compares a question's answers, and no item of %s has both labels.", method, donor
            )
        elif scorer.has_seed:
            runs += [replace(run, seed=seed, training=config.training) for seed in dict.fromkeys(config.seeds)]
        else:
            runs.append(run)
    return runs
