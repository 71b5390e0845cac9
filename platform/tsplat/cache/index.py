"""Indexes a workspace's caches, their extraction requests, and the shard location of each item."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tsplat.cache.cache import Cache, ShardLocation
from tsplat.cache.local_shard_cache import LocalShardCache
from tsplat.cache.settings import ENTROPY, CacheSettings
from tsplat.cache.shard_reader import Shard
from tsplat.cache.statistics import get_auxiliary_settings
from tsplat.catalog import Catalog, queries
from tsplat.catalog.records import ExtractionRecord
from tsplat.data.datasets import Datasets, DatasetSubset
from tsplat.data.position_bias import has_position_bias
from tsplat.data.splits import SPLITS, find_overlap
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.shots import list_example_items
from tsplat.model.templates import parse_prompt_description

ExtractArguments = Mapping[str, object]
"""Keyword arguments of `tsplat.extract`."""
_SHUFFLED_MARKER = ":shuffled"
"""Follows the id of an item that is stored with shuffled choices, since another dataset may show it unshuffled."""


def _format_python_call(arguments: ExtractArguments) -> str:
    return f"tsplat.extract({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


class NotCachedError(TsplatError):
    """Requested states have not been extracted. `missing` pairs each reason with the extraction that resolves it."""

    def __init__(self, missing: Sequence[tuple[str, ExtractArguments]]) -> None:
        super().__init__(missing)
        self.missing = missing

    def format_message(self, format_call: Callable[[ExtractArguments], str]) -> str:
        """Return each reason, followed by its extraction as `format_call` formats it."""
        return "\n".join(f"{reason}\n  {format_call(arguments)}" for reason, arguments in self.missing)

    def __str__(self) -> str:
        return self.format_message(_format_python_call)


@dataclass(frozen=True)
class CacheEntry:
    """One cache under one model name."""

    settings: CacheSettings
    requested_splits: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a dataset and a split."""

    def __str__(self) -> str:
        return f"{self.settings} ({', '.join(sorted({dataset for dataset, _ in self.requested_splits}))})"


def _list_entries(catalog: Catalog) -> list[CacheEntry]:
    entries: dict[tuple[str, str], CacheEntry] = {}
    sql = "SELECT * EXCLUDE (item_ids) FROM active_extraction_records ORDER BY record_id"
    for row in catalog.query_rows(sql):
        entry = entries.setdefault((row["model"], row["cache_id"]), CacheEntry(CacheSettings.from_row(row)))
        entry.requested_splits.add((row["dataset"], row["split"]))
    return list(entries.values())


def list_caches(catalog: Catalog) -> list[CacheSettings]:
    """Return each model's caches, oldest first. A cache appears once for each name of its model."""
    return [entry.settings for entry in _list_entries(catalog)]


def filter_by_prompt(caches: Sequence[CacheSettings], prompt: str | None, shots: int | None) -> list[CacheSettings]:
    """Return the caches with `prompt` and with `shots` examples. None matches any.

    If only `prompt` is given, a model's few-shot caches are omitted where it has a zero-shot one.
    """
    caches = [settings for settings in caches if prompt is None or settings.has_prompt(prompt)]
    if shots is not None:
        return [settings for settings in caches if settings.parsed_template.shot_count == shots]
    zero_shot_models = {settings.model for settings in caches if prompt and not settings.parsed_template.shots}
    return [
        settings for settings in caches if not settings.parsed_template.shots or settings.model not in zero_shot_models
    ]


def find_cache(
    catalog: Catalog,
    model: str,
    splits: Sequence[tuple[str, str]],
    prompt: str | None,
    cache_ids: Sequence[str],
    shots: int | None = None,
) -> CacheSettings:
    """Return the one cache of `model` that matches the arguments.

    Args:
        catalog: The workspace's catalog.
        model: The model's name in the catalog.
        splits: Pairs of a dataset and a split. Among several caches, the one that has them all is chosen.
        prompt: If not None, the cache's prompt.
        cache_ids: If not empty, the cache's id starts with one of these.
        shots: If not None, the number of examples in the cache's prompt.

    Raises:
        NotCachedError: No cache matches.
        TsplatError: Several caches match.
    """
    entries = _list_entries(catalog)
    model_entries = [entry for entry in entries if entry.settings.model == model and not entry.settings.control]
    id_prefixes = tuple(cache_ids or [""])
    caches = [entry.settings for entry in model_entries if entry.settings.id.startswith(id_prefixes)]
    matching_caches = filter_by_prompt(caches, prompt, shots)
    matching_entries = [entry for entry in model_entries if entry.settings in matching_caches]
    complete_entries = [entry for entry in matching_entries if entry.requested_splits.issuperset(splits)]
    if len(complete_entries or matching_entries) == 1:
        return (complete_entries or matching_entries)[0].settings
    listing = "".join(f"\n  {entry}" for entry in model_entries)
    if matching_entries:
        if complete_entries:
            problem = f"Several caches match for {model}"
        else:
            problem = f"No single cache of {model} has all the requested splits, and caches cannot be combined"
        raise TsplatError(f"{problem}. Choose one by its prompt or its id (--prompt, --shots, --cache):{listing}")

    arguments: dict[str, object] = {
        "models": [model],
        "datasets": list(dict.fromkeys(dataset for dataset, _ in splits)) or ["all"],
        "splits": list(dict.fromkeys(split for _, split in splits) or SPLITS),
    }
    if prompt:
        arguments |= parse_prompt_description(prompt)
    if shots:
        arguments["shots"] = shots
    listing = listing or "".join(f"\n  {name}" for name in dict.fromkeys(entry.settings.model for entry in entries))
    availability_text = f" It has only:{listing}\n" if entries else " "
    reason = f"The workspace has no such cache of {model}.{availability_text}To create one:"
    raise NotCachedError([(reason, arguments | {"workspace": catalog.storage.url})])


def _find_examples(settings: CacheSettings, subset: DatasetSubset) -> list[int]:
    """Return the indices of the items whose answers the cache's prompt shows."""
    shots = settings.parsed_template.shots
    return find_overlap(list_example_items(shots), subset.items) if shots else []


def load_sample(
    datasets: Datasets, settings: CacheSettings, dataset: str, split: str, limit: int | None
) -> DatasetSubset:
    """Return the smallest sample of a split that has `limit` items besides the prompt's examples, or all of it."""
    sample_size = limit
    while True:
        subset = datasets.load_subset(dataset, split, sample_size)
        if limit is None or sample_size == (required_size := limit + len(_find_examples(settings, subset))):
            return subset
        sample_size = required_size


def _remove_examples(settings: CacheSettings, subset: DatasetSubset) -> DatasetSubset:
    """Return a training `subset` without the prompt's examples. Raises `TsplatError` if another split has one."""
    example_indices = _find_examples(settings, subset)
    if not example_indices:
        return subset
    items = [item for index, item in enumerate(subset.items) if index not in example_indices]
    if subset.split != "train" or not items:
        raise TsplatError(
            f"{len(example_indices)} of {len(subset.items)} items of {subset.dataset} {subset.split} are examples in "
            f"the prompt of cache {settings.id}, which shows their answers. Extract again with {subset.dataset} in "
            "--datasets, which selects other examples."
        )
    # The version is unchanged, since runs are current while it is. The item count still determines the items.
    return replace(subset, items=items)


class CacheIndex:
    """A snapshot of one cache's shards and requests.

    Attributes:
        shards: By record id.
        locations: By item id, in either order of choices.
        entries: By the ids of `list_entry_ids`.
    """

    def __init__(self, catalog: Catalog, settings: CacheSettings, local_cache: LocalShardCache | None = None) -> None:
        self._catalog = catalog
        self.settings = settings
        self.shards: dict[str, Shard] = {}
        self.locations: dict[str, ShardLocation] = {}
        self.entries: dict[str, ShardLocation] = {}
        self._position_biases: dict[str, bool] = {}
        self._auxiliary_indexes: dict[str, CacheIndex] = {}
        for record in queries.list_shards(catalog, settings.id):
            shard = Shard(catalog.storage, settings, record.path, json.loads(record.files), local_cache)
            self.shards[str(record.record_id)] = shard
            for index, (entry_id, path_tokens) in enumerate(zip(record.item_ids, record.item_path_tokens, strict=True)):
                item_id = entry_id.removesuffix(_SHUFFLED_MARKER)
                location = ShardLocation(shard, index, path_tokens, has_shuffled_choices=item_id != entry_id)
                self.entries.setdefault(entry_id, location)
                self.locations.setdefault(item_id, location)
        self._requests = [
            request for request in queries.list_requests(catalog, settings.id) if request.model == settings.model
        ]

    def should_shuffle_choices(self, dataset: str) -> bool:
        """Return whether the prompt lists choices, and their order in `dataset` would reveal the label."""
        if not self.settings.parsed_template.lists_choices:
            return False
        if dataset not in self._position_biases:
            self._position_biases[dataset] = has_position_bias(self._catalog, dataset)
        return self._position_biases[dataset]

    def list_entry_ids(self, subset: DatasetSubset) -> list[str]:
        """Return the id under which each item of `subset` is stored."""
        marker = _SHUFFLED_MARKER if self.should_shuffle_choices(subset.dataset) else ""
        return [item.id + marker for item in subset.items]

    def record_request(self, subset: DatasetSubset) -> None:
        """Record that `subset` is requested, so that `open_split` can detect an interrupted extraction."""
        marker = _SHUFFLED_MARKER if self.should_shuffle_choices(subset.dataset) else ""
        extraction_id = compute_digest(self.settings.model, self.settings.id, subset.id + marker)
        if all(request.extraction_id != extraction_id for request in self._requests):
            record = ExtractionRecord(
                **self.settings.to_row(),
                extraction_id=extraction_id,
                dataset=subset.dataset,
                split=subset.split,
                version=subset.version,
                n_items=len(subset.items),
                item_ids=self.list_entry_ids(subset),
            )
            self._catalog.publish([record])

    def list_requested_datasets(self, split: str) -> list[str]:
        """Return the datasets whose `split` was ever requested, in any version."""
        return list(dict.fromkeys(request.dataset for request in self._requests if request.split == split))

    def open_split(self, datasets: Datasets, dataset: str, split: str, limit: int | None = None) -> Cache:
        """Return the states of `limit` items of a split, or by default of the largest request.

        A training split omits the prompt's examples and their duplicates, which do not count toward `limit`.

        Raises:
            NotCachedError: Some of those items have not been extracted.
            TsplatError: A validation or test item is an example of the prompt.
        """
        requests = (request for request in self._requests if (request.dataset, request.split) == (dataset, split))
        latest_request = next((request for request in requests if request.latest), None)
        has_limit = limit is not None
        if not has_limit and latest_request and not latest_request.is_whole_split:
            limit = latest_request.n_items
        problem = "has not been extracted"
        if split in datasets.records.get(dataset, {}):
            if has_limit:
                sample = load_sample(datasets, self.settings, dataset, split, limit)
            else:
                # A request's item count includes the examples.
                sample = datasets.load_subset(dataset, split, limit)
            subset = _remove_examples(self.settings, sample)
            locations = [self.entries[entry_id] for entry_id in self.list_entry_ids(subset) if entry_id in self.entries]
            if len(locations) == len(subset.items):
                return Cache(self.settings, subset, locations)
            if latest_request and latest_request.outdated:
                problem = "has changed since it was extracted"
            elif latest_request:
                problem = f"has only {len(locations):,} of {len(subset.items):,} items extracted"
            limit = len(subset.items)
        arguments = self._build_extract_arguments(datasets, dataset, split, limit)
        raise NotCachedError([(f"For {self.settings.model}, {dataset} {split} {problem}. Run:", arguments)])

    def open_auxiliary_index(self, baseline: str) -> "CacheIndex":
        """Return the index of the auxiliary cache of `baseline`, one of `AUXILIARY_BASELINES`."""
        if baseline not in self._auxiliary_indexes:
            settings = get_auxiliary_settings(self.settings, baseline)
            self._auxiliary_indexes[baseline] = CacheIndex(self._catalog, settings)
        return self._auxiliary_indexes[baseline]

    def attach_statistics(self, datasets: Datasets, cache: Cache, baselines: Sequence[str]) -> Cache:
        """Return a result of `open_split` whose reads include the statistics of `baselines`.

        Raises:
            NotCachedError: Some have not been extracted. The extraction that it names stores no states.
        """
        subset = cache.subset
        sources_by_baseline = {}
        for baseline in baselines:
            index = self.open_auxiliary_index(baseline)
            sources = [
                location if baseline == ENTROPY and location.shard.has_entropies else index.entries.get(entry_id)
                for location, entry_id in zip(cache.locations, index.list_entry_ids(subset), strict=True)
            ]
            if all(sources):
                sources_by_baseline[baseline] = list(filter(None, sources))
        if missing_baselines := [baseline for baseline in baselines if baseline not in sources_by_baseline]:
            reason = (
                f"For {self.settings.model}, {subset.dataset} {subset.split} lacks the statistics of "
                f"{', '.join(missing_baselines)}. To add them, without storing any states again, run:"
            )
            arguments = self._build_extract_arguments(datasets, subset.dataset, subset.split, len(cache))
            raise NotCachedError([(reason, arguments | {"baselines": missing_baselines})])
        locations = [
            replace(location, statistics={name: sources[position] for name, sources in sources_by_baseline.items()})
            for position, location in enumerate(cache.locations)
        ]
        return replace(cache, locations=locations)

    def _build_extract_arguments(
        self, datasets: Datasets, dataset: str, split: str, limit: int | None
    ) -> dict[str, object]:
        """Return the arguments of `tsplat.extract` that add `limit` items of a split to this cache."""
        arguments = {
            "models": [self.settings.model],
            "datasets": [dataset],
            "splits": [split],
            **self.settings.to_extract_arguments(),
        }
        record = datasets.records.get(dataset, {}).get(split)
        if limit and (record is None or limit < record.n_items):
            arguments["limit"] = limit
        return arguments | {"workspace": self._catalog.storage.url}
