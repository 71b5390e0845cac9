"""Renders a model's chat template into the text that precedes the assistant's answer."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import cycle
from string import ascii_letters
from typing import Any

from tsplat.errors import TsplatError

# Templates that print the current date would otherwise give another cache every day.
_FIXED_DATE = datetime(2025, 1, 1)
# transformers passes only plain data to a template, so a macro shadows its strftime_now. Jinja trims the newline.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set result = namespace(text=part) %}"
    "{% for directive, value in tsplat_date_fields.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
_QUESTION_SENTINEL = "tsplat_question_sentinel"
_ANSWER_SENTINEL = "tsplat_answer_sentinel"
_SAMPLE_QUESTION, _SAMPLE_ANSWER = 'Is "A" < B?\nIt\'s unclear.', 'Yes, "A" is.\nIt\'s less.'


def render_chat_prefix(tokenizer: Any) -> str:
    """Render a user turn of `{question}` and an assistant turn, up to the start of the assistant's text.

    Raises:
        TsplatError: If the tokenizer has no chat template, or it does not print each turn's text once, unchanged.
    """
    if not tokenizer.chat_template:
        raise TsplatError("This model has no chat template. Choose another --prompt.")
    causes = []
    # Multimodal templates take a message's content as a list of typed parts.
    for as_parts in (False, True):
        try:
            rendering = _render_turns(tokenizer, ["{question}", _ANSWER_SENTINEL], as_parts)
            sample_rendering = _render_turns(tokenizer, [_SAMPLE_QUESTION, _SAMPLE_ANSWER], as_parts)
        except TsplatError as error:
            causes.append(str(error))
            continue
        prefix = rendering.partition(_ANSWER_SENTINEL)[0]
        expected = prefix.replace("{question}", _SAMPLE_QUESTION) + _SAMPLE_ANSWER
        if prefix.count("{question}") == 1 and sample_rendering.startswith(expected):
            return prefix
        causes.append("it does not print the question once and then the answer, both unchanged")
    raise TsplatError(
        f"--prompt chat cannot use this model's chat template: {causes[0]}. Pass a template with {{question}} instead."
    )


def render_chat_history(tokenizer: Any, turns: Sequence[str]) -> tuple[str, str]:
    """Render alternating user and assistant `turns`, followed by one more turn of each.

    Returns:
        The text before the last question, and the text between that question and its answer.

    Raises:
        TsplatError: The chat template does not print every turn's text.
    """
    for as_parts in (False, True):
        with suppress(TsplatError):
            rendering = _render_turns(tokenizer, [*turns, _QUESTION_SENTINEL, _ANSWER_SENTINEL], as_parts)
            history, _, last_turns = rendering.partition(_QUESTION_SENTINEL)
            if _ANSWER_SENTINEL in last_turns and all(text.strip() in history for text in turns):
                return history, last_turns.partition(_ANSWER_SENTINEL)[0]
    raise TsplatError("--shots cannot use this model's chat template, which omits or alters earlier turns.")


def render_generation_prompt(tokenizer: Any) -> str | None:
    """Render a user turn of `{question}` with the generation prompt, which format 1 stored for `--prompt chat`.

    Returns:
        The text, or None if the tokenizer has no chat template that accepts such a turn.
    """
    with suppress(TsplatError):
        return _render_turns(tokenizer, ["{question}"], as_parts=False)
    return None


def _render_turns(tokenizer: Any, texts: list[str], as_parts: bool) -> str:
    """Render `texts` as alternating user and assistant turns. A single text is followed by the generation prompt."""
    from jinja2 import TemplateError

    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in zip(cycle(("user", "assistant")), texts, strict=False)
    ]
    directives = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in ascii_letters]
    try:
        return tokenizer.apply_chat_template(
            messages,
            chat_template=_DATE_MACRO + tokenizer.get_chat_template(),
            tokenize=False,
            add_generation_prompt=len(texts) == 1,
            tsplat_date_fields={directive: _FIXED_DATE.strftime(directive) for directive in directives},
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise TsplatError(f"rendering raised {type(error).__name__} ({error})") from error
