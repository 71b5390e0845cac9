"""Builds the stored template of a few-shot prompt, which contains the text of its examples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tsplat.data.items import Item, make_labels
from tsplat.errors import TsplatError
from tsplat.model.chat import render_chat_history
from tsplat.model.prompts import find_special_token, render_item
from tsplat.model.templates import (
    PROMPTS,
    QUESTION,
    Example,
    Shots,
    Template,
    format_prompt,
    get_prompt_header,
    resolve_template,
)

_EXAMPLE_SEPARATOR = "\n\n"


def build_few_shot_template(
    prompt: str, dataset: str, items: Sequence[Item], tokenizer: Any, shuffle_choices: bool = False
) -> str:
    """Return the stored template that shows `items` with their correct answers before each question.

    Args:
        prompt: A `--prompt` value. An example ends with its answer, without the template's suffix.
        dataset: The name of the dataset that `items` come from.
        items: The examples, in order.
        tokenizer: The model's tokenizer.
        shuffle_choices: As in `render_item`.

    Raises:
        TsplatError: `prompt` is invalid, or an item contains a special token.
    """
    stored_template = resolve_template(prompt, lambda: tokenizer)
    template = Template.parse(stored_template)
    for item in items:
        if special_token := find_special_token(tokenizer, " ".join((item.context, *item.candidates))):
            raise TsplatError(
                f"Example {item.source_id or item.id} of {dataset} contains the special token {special_token!r}. "
                "Change the item, or choose another dataset with --shots-from."
            )
    header = get_prompt_header(prompt)
    if prompt == "chat":
        turns = [text for item in items for text in (item.context, item.candidates[item.label])]
        preamble, assistant_header = render_chat_history(tokenizer, turns)
        template = replace(template, text=QUESTION + assistant_header, exact_join=True)
    else:
        preamble = header or _get_start_text(template.text, tokenizer)
        template = replace(template, text=template.text.removeprefix(preamble))
        for item in items:
            question, answers = render_item(item, str(template), shuffle_choices)
            preamble += question + answers[item.label] + _EXAMPLE_SEPARATOR
    # Equivalent spellings of a prompt share a cache.
    keeps_spelling = header or prompt == "chat" or prompt in PROMPTS
    prompt_name = prompt.replace("\n", "\\n") if keeps_spelling else format_prompt(stored_template)
    examples = [Example(item.context, list(item.candidates), item.label) for item in items]
    return str(replace(template, preamble=preamble, shots=Shots(prompt_name, dataset, examples)))


def list_example_items(shots: Shots) -> list[Item]:
    """Return the examples as items without ids, for `find_overlap`."""
    return [
        Item("", example.context, tuple(example.candidates), make_labels(example.label, len(example.candidates)))
        for example in shots.examples
    ]


def _get_start_text(text: str, tokenizer: Any) -> str:
    """Return the start token if `text` begins with it and does not also mark turns with it, or else ""."""
    start_token = tokenizer.bos_token or ""
    return start_token if text.startswith(start_token) and text.count(start_token) == 1 else ""
