"""Chooses the one cache of each model whose results are reported."""

from collections.abc import Sequence
from dataclasses import dataclass

from tsplat.cache.index import filter_by_prompt
from tsplat.cache.settings import CacheSettings
from tsplat.catalog import Catalog
from tsplat.errors import TsplatError
from tsplat_jobs.results import queries
from tsplat_jobs.results.queries import ScoredCache


@dataclass(frozen=True)
class CacheChoice:
    """Which caches a report includes."""

    cache_ids: dict[str, str | None]
    """The cache of each reported model. None if the model has only scores that were recorded without a cache."""
    included: list[CacheSettings]
    """The settings of the caches in `cache_ids`."""
    omitted: list[CacheSettings]
    """The other caches that have results."""


def choose_caches(catalog: Catalog, prompt: str | None = None, id_prefixes: Sequence[str] = ()) -> CacheChoice:
    """Choose each model's selected cache, or the one that matches `prompt` and one of `id_prefixes`.

    A model whose caches all fail to match is omitted. The catalog is not modified.

    Raises:
        TsplatError: No cache with results matches, or several caches of one model do.
    """
    scored_caches = queries.list_scored_caches(catalog)
    caches = [
        cache for cache in queries.list_cache_settings(catalog) if ScoredCache(cache.model, cache.id) in scored_caches
    ]
    cache_ids: dict[str, str | None]
    if prompt is None and not id_prefixes:
        cache_ids = {entry.model: None for entry in scored_caches if entry.cache_id is None}
        cache_ids |= {grid.model: grid.cache_id for grid in queries.list_selected_caches(catalog)}
    else:
        models_with_caches = {cache.model for cache in caches}
        cache_ids = {entry.model: None for entry in scored_caches if entry.model not in models_with_caches}
        cache_ids |= _match_caches(caches, prompt, id_prefixes)
    included = [cache for cache in caches if cache_ids.get(cache.model) == cache.id]
    omitted = [cache for cache in caches if cache not in included]
    return CacheChoice(dict(sorted(cache_ids.items())), included, omitted)


def _match_caches(caches: Sequence[CacheSettings], prompt: str | None, id_prefixes: Sequence[str]) -> dict[str, str]:
    listing = "".join(f"\n  {cache}" for cache in caches) or " none"
    for prefix in id_prefixes:
        if not any(cache.id.startswith(prefix) for cache in caches):
            raise TsplatError(f"No cache with results matches --cache {prefix}. Caches with results:{listing}")
    cache_ids: dict[str, str] = {}
    caches_with_id = [cache for cache in caches if cache.id.startswith(tuple(id_prefixes or [""]))]
    for cache in filter_by_prompt(caches_with_id, prompt, shots=None):
        if cache.model in cache_ids:
            raise TsplatError(f"Several caches of {cache.model} match. Choose one with --cache:{listing}")
        cache_ids[cache.model] = cache.id
    if not cache_ids:
        raise TsplatError(f"No cache with results matches --prompt {prompt!r}. Caches with results:{listing}")
    return cache_ids
