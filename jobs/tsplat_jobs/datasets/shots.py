"""Selects the examples of a few-shot prompt."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tsplat.cache.index import list_caches
from tsplat.data.datasets import Datasets
from tsplat.data.items import Item
from tsplat.data.position_bias import has_position_bias
from tsplat.data.splits import find_overlap
from tsplat.errors import ConfigurationError, TsplatError, require_known
from tsplat.io.hashing import compute_digest
from tsplat.model.resolution import Model
from tsplat.model.shots import build_few_shot_template
from tsplat.model.templates import Shots, Template, resolve_template
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.ingest import ensure_datasets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptRequest:
    """The values of `--prompt`, `--shots` and `--shots-from`."""

    prompt: str
    shot_count: int = 0
    source_dataset: str | None = None


def resolve_prompt_request(
    workspace: Workspace, model: Model, request: PromptRequest, dataset_names: Sequence[str], data_dir: Path | None
) -> str:
    """Return the stored template for `request`. All datasets of a cache share its examples.

    The examples are a seeded sample of a training split. Those of the workspace's latest cache with the same number
    of examples are preferred, so that later extractions and other models use the same prompt.

    Args:
        workspace: Holds the datasets.
        model: Provides the tokenizer.
        request: The prompt, and the number and the source of its examples.
        dataset_names: The datasets to extract. No example duplicates one of their validation or test items.
        data_dir: Local benchmark files, for ingesting `request.source_dataset`.

    Raises:
        TsplatError: The prompt is invalid, or no dataset provides enough examples.
    """
    stored_template = resolve_template(request.prompt, lambda: model.tokenizer)
    if not request.shot_count:
        if request.source_dataset:
            raise ConfigurationError("--shots-from needs --shots, the number of examples.")
        return stored_template
    source = request.source_dataset
    if source:
        require_known("dataset", source, ensure_datasets(workspace, [source], data_dir)[0])
    datasets = Datasets(workspace.catalog)
    previous_shots = _find_previous_shots(workspace, datasets, request)
    template = Template.parse(stored_template)
    source_names = [source] if source else [*([previous_shots.dataset] if previous_shots else []), *dataset_names]
    source, training_items = _load_training_items(datasets, source_names, template.lists_choices)

    previous_examples = previous_shots.examples if previous_shots and previous_shots.dataset == source else ()
    previous_ranks = {
        (example.context, tuple(example.candidates), example.label): rank
        for rank, example in enumerate(previous_examples)
    }

    def get_previous_rank(item: Item) -> int:
        return previous_ranks.get((item.context, item.candidates, item.label), request.shot_count)

    scored_items = (
        item
        for name in dataset_names
        for split in datasets.records[name].keys() - {"train"}
        for item in datasets.load_subset(name, split).items
    )
    scored_indices = set(find_overlap(scored_items, training_items))
    # Exact repeats in a split are one example.
    eligible_items = {
        (item.context, item.candidates): item
        for index, item in enumerate(training_items)
        if index not in scored_indices
    }
    items = sorted(
        eligible_items.values(), key=lambda item: (get_previous_rank(item), compute_digest("shot", item.id))
    )[: request.shot_count]
    if len(eligible_items) <= request.shot_count:
        raise TsplatError(
            f"--shots {request.shot_count}: expected more than {request.shot_count} training items of {source} that "
            f"are in no validation or test split, got {len(eligible_items)}. Use fewer, or another --shots-from."
        )
    if previous_examples and get_previous_rank(items[-1]) == request.shot_count:
        logger.warning(
            "An earlier example from %s has changed, or is in a validation or test split. It is replaced, so this "
            "extraction fills a new cache. Extract the other datasets again to use them together.",
            source,
        )
    shuffle_choices = template.lists_choices and has_position_bias(workspace.catalog, source)
    return build_few_shot_template(request.prompt, source, items, model.tokenizer, shuffle_choices)


def _find_previous_shots(workspace: Workspace, datasets: Datasets, request: PromptRequest) -> Shots | None:
    """Return the examples of the latest cache that has the number and any source that `request` specifies."""
    for settings in reversed(list_caches(workspace.catalog)):
        shots = Template.parse(settings.template).shots
        if not shots or len(shots.examples) != request.shot_count or shots.dataset not in datasets.records:
            continue
        if request.source_dataset in (None, shots.dataset):
            return shots
    return None


def _load_training_items(
    datasets: Datasets, names: Sequence[str], allows_completions: bool
) -> tuple[str, Sequence[Item]]:
    """Return the name and the items of the first of `names` whose training split a prompt can be applied to."""
    for name in names:
        if "train" in datasets.records[name]:
            subset = datasets.load_subset(name, "train")
            if subset.is_multiple_choice and (allows_completions or not subset.items[0].completion):
                return name, subset.items
    raise TsplatError(
        f"--shots takes examples from a training split of questions, and none is in {', '.join(dict.fromkeys(names))}. "
        "Name a dataset that has one, as in --shots-from arc-easy."
    )
