"""`tsplat show`: one item as the model reads it."""

from pathlib import Path

from tsplat.cache.index import list_caches
from tsplat.data.datasets import Datasets
from tsplat.data.items import Item
from tsplat.data.position_bias import has_position_bias
from tsplat.errors import TsplatError, require_known
from tsplat.model.prompts import TreeBuilder, is_prompt_dropped, render_item
from tsplat.model.resolution import SMALL_MODEL, Model
from tsplat.model.templates import PROMPTS, Template, describe_prompt, format_prompt
from tsplat.workspace import Workspace
from tsplat_jobs.datasets.generation_prompt import find_generation_prompt
from tsplat_jobs.datasets.ingest import ensure_datasets
from tsplat_jobs.datasets.shots import PromptRequest, resolve_prompt_request
from tsplat_readers.metric import has_selection


def describe_item(
    workspace: Workspace,
    dataset: str,
    key: str,
    split: str | None = None,
    model_name: str | None = None,
    prompt: str | None = None,
    data_dir: Path | None = None,
    shots: int | None = None,
    shots_from: str | None = None,
) -> str:
    """Return an item's text, tokens and answer span, as the model reads it.

    Args:
        workspace: Holds the dataset. A built-in benchmark is ingested if necessary.
        dataset: The dataset's name.
        key: The row's own id, an item id, or else a position from 0.
        split: None searches every split for an id, and takes a position in the last split.
        model_name: None means the latest cache's model.
        prompt: None means that cache's prompt or, without a cache, the default of `extract`.
        data_dir: Local benchmark files.
        shots: The number of examples. None means 0 with `prompt`, and otherwise that cache's examples.
        shots_from: As in `tsplat.extract`.
    """
    require_known("dataset", dataset, ensure_datasets(workspace, [dataset], data_dir)[0])
    datasets = Datasets(workspace.catalog)
    matches = _find_items(datasets, dataset, key, split)
    caches = [settings for settings in list_caches(workspace.catalog) if not settings.control]
    model = Model.find(model_name or (caches[-1].model if caches else SMALL_MODEL), workspace.model_aliases)
    cache = next((settings for settings in reversed(caches) if settings.model == model.name), None)
    template = cache.template if cache else PROMPTS["bare"]
    if not cache:
        prompt = prompt or find_generation_prompt(datasets, [dataset])
    if prompt or shots is not None or shots_from:
        request = PromptRequest(prompt or format_prompt(template), shots or 0, shots_from)
        template = resolve_prompt_request(workspace, model, request, [dataset], data_dir)
    parsed_template = Template.parse(template)
    shuffle_choices = parsed_template.lists_choices and has_position_bias(workspace.catalog, dataset)
    builder = TreeBuilder(model.tokenizer, template, cache.max_tokens if cache else None)
    lines = [f"Tokenizer of {model.name}, prompt {describe_prompt(template)}. The answer's tokens follow the bar."]
    if parsed_template.suffix:
        lines.append("A second bar precedes the suffix, whose states are stored with the answer's.")
    if shuffle_choices:
        lines.append(f"The order of the choices in {dataset} predicts the label, so the prompt shuffles them.")
    for split_name, item in matches:
        mismatch = parsed_template.find_mismatch(item)
        if prompt and mismatch and is_prompt_dropped(item, template, model.tokenizer):
            raise TsplatError(f"{dataset} holds {mismatch} for --prompt {prompt!r} to use.")
        lines += ["", *_format_item(builder, item, f"{dataset} {split_name}", shuffle_choices)]
    return "\n".join(lines)


def _find_items(datasets: Datasets, dataset: str, key: str, split: str | None) -> list[tuple[str, Item]]:
    """Return the items that match `key`, each with its split."""
    subsets = [
        datasets.load_subset(dataset, name) for name in ([split] if split else reversed(datasets.records[dataset]))
    ]
    matches = [(subset.split, item) for subset in subsets for item in subset.items if key in (item.id, item.source_id)]
    if matches:
        return matches
    default_subset = subsets[0]
    if key.isdecimal() and int(key) < len(default_subset.items):
        return [(default_subset.split, default_subset.items[int(key)])]
    raise TsplatError(
        f"{dataset} has no item {key!r}. Give an id, "
        f"or a position in its {default_subset.split} split, from 0 to {len(default_subset.items) - 1}."
    )


def _format_item(builder: TreeBuilder, item: Item, heading: str, shuffle_choices: bool) -> list[str]:
    (tree,) = builder.build([item], shuffle_choices)
    question, answers = render_item(item, builder.template, shuffle_choices)
    suffix = Template.parse(builder.template).suffix
    source_id_suffix = f", own id {item.source_id!r}" if item.source_id else ""
    lines = [f"{heading}, item {item.id}{source_id_suffix}: {tree.path_tokens} tokens, {len(tree)} stored"]
    if is_prompt_dropped(item, builder.template, builder.tokenizer):
        omitted_text = "text before the answer" if suffix else "text"
        item_kind = "completions" if has_selection([item]) else "statements"
        lines.append(f"The prompt's {omitted_text} is not applied to {item_kind}.")
    for index, (answer, path) in enumerate(zip(answers, tree.paths, strict=True)):
        span = tree.get_answer_span(index)
        tokens = [repr(builder.tokenizer.decode([token_id])) for token_id in tree.token_ids[path].tolist()]
        suffix_tokens = ["|", *tokens[span.stop :]] if suffix else []
        label = " (right)" if item.labels[index] else ""
        lines += [
            "",
            f"Candidate {index}{label}: {question + answer + suffix!r}",
            f"  answer span {span.start}:{span.stop}",
            "  " + " ".join([*tokens[: span.start], "|", *tokens[span], *suffix_tokens]),
        ]
    return lines
