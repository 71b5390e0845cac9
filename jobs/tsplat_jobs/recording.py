"""`tsplat record`: adds externally computed scores to the catalog's results."""

import json
import logging
from collections.abc import Mapping, Sequence
from unicodedata import normalize

import numpy as np

from tsplat.cache.index import find_cache, list_caches
from tsplat.cache.settings import CacheSettings
from tsplat.catalog import Catalog, queries
from tsplat.catalog.records import EvaluationRecord, RunRecord, ScoreRow
from tsplat.data.datasets import MIXTURE_SEPARATOR, Datasets, DatasetSubset
from tsplat.data.items import Item
from tsplat.data.userfiles.errors import format_excerpt
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.resolution import canonicalize_name
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.overlap import OverlapIndex
from tsplat_jobs.train.evaluation import EvaluationRequest, summarize_scores
from tsplat_readers.registry import STANDARD_VARIANT, require_new_name

logger = logging.getLogger(__name__)

Scores = Mapping[str, Sequence[float]]
_METRICS = ("n_items", "accuracy", "ci_low", "ci_high", "chance", "n_ties", "auc")


def _match_scores(scores_by_id: Scores, datasets: Datasets, target: str) -> tuple[DatasetSubset, np.ndarray]:
    """Return the scored test subset and its [candidate] scores, concatenated in item order."""
    # Normalize ids to NFC, since some programs write accents as combining characters.
    scores = {normalize("NFC", str(id)): values for id, values in scores_by_id.items()}
    items = datasets.load_subset(target, "test").items
    keys = {item.id: normalize("NFC", item.source_id or item.id) for item in items}
    if len(set(keys.values())) < len(keys) or len(scores.keys() & keys) > len(scores.keys() & keys.values()):
        keys = {id: id for id in keys}
    missing_ids = [key for key in keys.values() if key not in scores]
    subset = datasets.load_subset(target, "test", len(items) - len(missing_ids) or None)
    if any(keys[item.id] not in scores for item in subset.items):
        raise TsplatError(
            f"Scores must cover the test split of {target}, or the sample of it that --limit takes, by item id or by "
            f"the rows' own ids. {len(missing_ids):,} of its {len(items):,} items have none: "
            f"{format_excerpt(missing_ids, 200)}"
        )
    unknown_ids = sorted(scores.keys() - keys.values())
    if missing_ids and unknown_ids:
        _reject_mistyped_ids(unknown_ids, missing_ids, datasets, target)
    scores_by_item = [_select_candidate_scores(item, scores[keys[item.id]]) for item in subset.items]
    for item, item_scores in zip(subset.items, scores_by_item, strict=True):
        if len(item_scores) != len(item.candidates):
            raise TsplatError(
                f"Item {keys[item.id]}: expected {len(item.candidates)} scores, one for each different choice, "
                f"got {len(item_scores)}. A line that scores repeated choices needs the `candidates` key of `score`."
            )
    if unknown_ids:
        logger.warning(
            "Left out %d ids that are not in the test split of %s: %s",
            len(unknown_ids),
            target,
            format_excerpt(unknown_ids),
        )
    return subset, np.concatenate(scores_by_item, dtype=float)


def _select_candidate_scores(item: Item, scores: Sequence[float]) -> Sequence[float]:
    """If `scores` has an entry for each sample of `item`, return that of each candidate's first sample."""
    if not item.samples or len(scores) != len(item.samples):
        return scores
    return [scores[item.samples.index(index)] for index in range(len(item.candidates))]


def _reject_mistyped_ids(unknown_ids: list[str], missing_ids: list[str], datasets: Datasets, target: str) -> None:
    """Raise `TsplatError` unless all `unknown_ids` belong to other splits, since one may be a typo of a missing id."""
    other_split_ids = {
        normalize("NFC", key)
        for split in datasets.load_original_splits(target, "test").values()
        for item in split.items
        for key in (item.id, item.source_id or item.id)
    }
    if mistyped_ids := [key for key in unknown_ids if key not in other_split_ids]:
        raise TsplatError(
            f"The scores have ids that {target} lacks, {format_excerpt(mistyped_ids, 200)}, and {len(missing_ids):,} "
            f"of its test items have no scores: {format_excerpt(missing_ids, 200)}. Correct those ids, or remove "
            "their rows to record a --limit sample."
        )


def _reject_misspelled_model(catalog: Catalog, model: str) -> None:
    """Raise `TsplatError` if `model` differs from a known name only by case or a missing path prefix.

    Other unknown names are valid, since the scores may come from a model that tsplat cannot run.
    """
    known_names = queries.list_model_names(catalog)
    for name in known_names:
        if model not in known_names and f"/{name}".casefold().endswith(f"/{model}".casefold()):
            raise TsplatError(
                f"model={model!r} differs from the stored name {name!r} only by case or path prefix. Pass {name!r}."
            )


def _find_cache(
    catalog: Catalog, model: str, target: str, prompt: str | None, cache: str | None
) -> CacheSettings | None:
    """Return the settings of the cache to record the scores under, or None if `model` has no cache."""
    has_cache = any(settings.model == model for settings in list_caches(catalog))
    if not has_cache and prompt is None and cache is None:
        return None
    return find_cache(catalog, model, [(target, "test")], prompt, [cache] if cache else [])


def record_scores(
    workspace: Workspace,
    scores: Scores,
    *,
    model: str,
    method: str,
    target: str,
    donor: str | None = None,
    seed: int | None = None,
    prompt: str | None = None,
    cache: str | None = None,
) -> dict[str, float]:
    """Add scores that were computed elsewhere to the results, replacing any recorded under the same names.

    Args:
        workspace: Holds the target.
        scores: For each test item's id, or its row's own id, one score per candidate or per sample.
        model: The name of the scored model.
        method: A name that no built-in method has.
        target: The dataset whose test split was scored.
        donor: The dataset or mixture that the method was trained on. Items that overlap it are left out.
        seed: The method's seed.
        prompt: Selects the cache to record under. `prompt` or `cache` is required if several contain the target.
        cache: That cache's id, or a prefix of it.

    Returns:
        The metrics, by their column names in `results`.

    Raises:
        TsplatError: The scores do not cover the split or a sample of it, or a name is unknown or ambiguous.
    """
    require_new_name(method)
    catalog, datasets = workspace.catalog, Datasets(workspace.catalog)
    model, donors = (
        canonicalize_name(model, workspace.model_aliases),
        sorted(donor.split(MIXTURE_SEPARATOR)) if donor else [],
    )
    versions = [f"{name}/train/{datasets.get_record(name, 'train').version}" for name in donors]
    _reject_misspelled_model(catalog, model)
    settings = _find_cache(catalog, model, target, prompt, cache)
    subset, flat_scores = _match_scores(scores, datasets, target)
    existing_runs = queries.list_method_runs(catalog, model, method)
    if any(run.path for run in existing_runs):
        raise TsplatError(f"{method} names a reader that the grid has trained. Choose another name.")

    cache_id = settings.id if settings else None
    run = RunRecord(
        run_id=compute_digest("recorded", model, method, versions, seed, *filter(None, [cache_id])),
        model=model,
        method=method,
        variant=STANDARD_VARIANT,
        donor=MIXTURE_SEPARATOR.join(donors) or None,
        seed=seed,
        config=json.dumps({"kind": "recorded"}),
        cache_id=cache_id,
        grid_cache_id=cache_id,
        prompt=settings.to_row()["prompt"] if settings else None,
        donors=donors,
        donor_versions=versions,
    )
    overlap = OverlapIndex(catalog)
    request = EvaluationRequest(run, overlap.find_left_out(versions, subset))
    evaluation, score_rows = summarize_scores(request, subset, {"score": flat_scores})

    # A run without a cache is listed with every cache's results, so it conflicts with the runs of all caches.
    replaced_run_ids = [
        existing_run.run_id
        for existing_run in existing_runs
        if (existing_run.donor, existing_run.seed) == (run.donor, seed)
        and (not cache_id or existing_run.cache_id in (cache_id, None))
    ]
    replaced_ids = queries.list_record_ids(catalog, EvaluationRecord, target=[target], run_id=replaced_run_ids)
    overlap.publish()
    if run.run_id not in replaced_run_ids:
        catalog.publish([run])
    catalog.publish([evaluation], supersedes=replaced_ids, bulk=(ScoreRow.TABLE, score_rows))
    if request.left_out:
        logger.warning("Left out %d items that are in the training data of %s.", len(request.left_out), run.donor)
    if cache_id and cache_id != queries.get_selected_cache_id(catalog, model):
        logger.warning("`results` shows another cache than %s, so these scores are in `all_results`.", cache_id)
    metrics = {name: getattr(evaluation, name) for name in _METRICS}
    return {name: value for name, value in metrics.items() if value is not None}
