"""Converts between `--prompt` values and the template strings that caches and detectors store.

A stored template fixes an item's tokens, and is part of the cache id. One that contains `{question}` is read as
format 1 read it. Later rules never share an id with a format-1 cache: they are flags in the placeholder, as in
`{question:exact,start}`, or, with choices, a suffix or examples, a JSON object that has no such placeholder.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.model.chat import render_chat_prefix, render_generation_prompt

PROMPTS = {
    "bare": "{question}",
    "qa": "Question: {question}\nAnswer:",
    "lettered": "{question}\n{choices}\nAnswer: {letter}",
    "verify": "Question: {question}\nAnswer: {answer}\nIs this answer correct? Yes or No:",
}
"""The `--prompt` value that each name abbreviates. Those of "bare" and "qa" are also their stored templates."""
QUESTION, CHOICES = "{question}", "{choices}"

_EXACT_QUESTION = "{question:exact}"
_FLAGGED_QUESTION = re.compile(r"\{question:(exact|start|exact,start)\}")
# A name in braces, as str.format or Jinja would substitute it. JSON objects and empty braces do not match.
_OTHER_PLACEHOLDER = r"\{(?!question\}) *[^\W\d][\w.\[\]]*(?:![rsa])? *\}"
_CHOICES_PLACEHOLDER = re.compile(r"(?<![\\{])\{choices\}")
_ANSWER_PLACEHOLDER = re.compile(r"(?<![\\{])\{(answer|letter)\}")
_SHOTS_PLACEHOLDER = re.compile(r"(?<![\\{])\{shots\}")
_FEW_SHOT_LABEL = re.compile(r"(?P<prompt>.+) \((?P<shots>\d+)-shot, from (?P<dataset>[\w.-]+)\)")


@dataclass(frozen=True)
class Example:
    """A training item that a few-shot prompt shows with its correct answer. The fields are those of `Item`."""

    context: str
    candidates: Sequence[str]
    label: int


@dataclass(frozen=True)
class Shots:
    """The origin of a few-shot template."""

    prompt: str
    """The `--prompt` value, on one line."""
    dataset: str
    examples: Sequence[Example]


@dataclass(frozen=True)
class Template:
    """A parsed template. `str()` gives its stored form."""

    text: str
    """What precedes the answer. Contains `{question}` once."""
    exact_join: bool = False
    """The answer follows `text` directly. Otherwise one space joins them, or none after a newline."""
    starts_completions: bool = False
    """Completions get the start token that the template begins with, as questions do."""
    lists_choices: bool = False
    """`{choices}` in `text` is a placeholder, and not literal text."""
    answers_with_letter: bool = False
    """Each candidate is represented by its letter in `{choices}`."""
    suffix: str = ""
    """Literal text after the answer."""
    preamble: str = ""
    """Literal text before `text`: the rendering of `shots`."""
    shots: Shots | None = None

    @classmethod
    def parse(cls, stored_template: str) -> Self:
        """Parse a stored template of any format."""
        if QUESTION in stored_template:
            return cls(stored_template)
        if match := _FLAGGED_QUESTION.search(stored_template):
            return cls(stored_template.replace(match[0], QUESTION, 1), "exact" in match[1], "start" in match[1])
        if not stored_template.startswith('{"text": ['):
            return cls(stored_template)
        fields = json.loads(stored_template)
        fields["text"] = QUESTION.join(fields["text"])
        if shots := fields.get("shots"):
            examples = [Example(**example) for example in shots["examples"]]
            fields["shots"] = Shots(shots["prompt"], shots["dataset"], examples)
        return cls(**fields)

    def __str__(self) -> str:
        if self.lists_choices or self.suffix or self.shots:
            fields = {name: value for name, value in asdict(self).items() if value}
            fields["text"] = self.text.split(QUESTION)
            # The JSON escape keeps literal text from matching a placeholder in `parse`.
            return json.dumps(fields).replace("{question", "\\u007bquestion")
        flags = []
        if self.exact_join:
            flags.append("exact")
        if self.starts_completions:
            flags.append("start")
        return self.text.replace(QUESTION, f"{{question:{','.join(flags)}}}") if flags else self.text

    @property
    def shot_count(self) -> int:
        return len(self.shots.examples) if self.shots else 0

    def find_mismatch(self, item: Item) -> str | None:
        """Describe `item` if it lacks the choices or the question that the template needs, or else return None."""
        if item.samples:
            return "labelled answers, which have no choices" if self.lists_choices else None
        if item.is_multiple_choice or (self.suffix and not self.lists_choices and not self.shots):
            return None
        return "statements, which have no question"


def resolve_template(prompt: str, get_tokenizer: Callable[[], Any]) -> str:
    """Return the template that a new cache stores for a `--prompt` value, without examples.

    Args:
        prompt: A key of `PROMPTS`, "chat", or a user's template.
        get_tokenizer: Loads the model's tokenizer. Not called for the keys of `PROMPTS`.

    Raises:
        TsplatError: If `prompt` is unknown or has an invalid placeholder, or the chat template is unusable.
    """
    if prompt in PROMPTS:
        return str(_parse_prompt(prompt))
    if prompt == "chat":
        template = _resolve_chat_template(get_tokenizer())
    else:
        _reject_unknown_placeholders(prompt)
        template = _parse_prompt(prompt)
    return str(replace(template, starts_completions=_supplies_start_token(template.text, get_tokenizer())))


def matches_prompt(stored_template: str, prompt: str, get_tokenizer: Callable[[], Any]) -> bool:
    """Return whether a `--prompt` value gives `stored_template`, now or in format 1, with any number of examples.

    `prompt` may also be a result of `describe_prompt`. `get_tokenizer` is called only for "chat".

    Raises:
        TsplatError: `prompt` is unknown.
    """
    if _FEW_SHOT_LABEL.fullmatch(prompt):
        return prompt == describe_prompt(stored_template)
    if _find_placeholder_error(prompt):
        # Format 1 read these placeholders as literal text.
        return stored_template == prompt.replace("\\n", "\n")
    if shots := Template.parse(stored_template).shots:
        if "chat" in (prompt, shots.prompt):
            return prompt == shots.prompt
        return _parse_prompt(prompt) == _parse_prompt(shots.prompt)
    if prompt == "chat":
        tokenizer = get_tokenizer()
        return stored_template == render_generation_prompt(tokenizer) or stored_template == resolve_template(
            prompt, lambda: tokenizer
        )
    if stored_template == prompt.replace("\\n", "\n") or prompt == format_prompt(stored_template):
        return True
    return remove_start_flag(stored_template) == str(_parse_prompt(prompt))


def format_prompt(stored_template: str) -> str:
    """Return the `--prompt` value for a stored template, on one line."""
    template = Template.parse(remove_start_flag(stored_template))
    if template.shots:
        return template.shots.prompt
    for name in PROMPTS:
        if template == _parse_prompt(name):
            return name
    if not template.lists_choices and not template.suffix:
        return _escape_text(str(template))
    text = _escape_text(template.text)
    if template.lists_choices:
        text = text.replace(f"\\{CHOICES}", CHOICES)
    separator = "" if template.exact_join or template.text[-1].isspace() else " "
    placeholder = "{letter}" if template.answers_with_letter else "{answer}"
    return text + separator + placeholder + _escape_text(template.suffix)


def describe_prompt(stored_template: str) -> str:
    """Return `format_prompt`, followed by the number and the dataset of any examples."""
    prompt = format_prompt(stored_template)
    if shots := Template.parse(stored_template).shots:
        return f"{prompt} ({len(shots.examples)}-shot, from {shots.dataset})"
    return prompt


def parse_prompt_description(description: str) -> dict[str, object]:
    """Return the keyword arguments of `tsplat.extract` for a result of `describe_prompt`, or a `--prompt` value."""
    if match := _FEW_SHOT_LABEL.fullmatch(description):
        return {"prompt": match["prompt"], "shots": int(match["shots"]), "shots_from": match["dataset"]}
    return {"prompt": description}


def remove_start_flag(stored_template: str) -> str:
    """Return the stored template that gives questions the same tokens, and completions no start token of its own."""
    return str(replace(Template.parse(stored_template), starts_completions=False))


def get_prompt_header(prompt: str) -> str:
    """Return the text before `{shots}` in a `--prompt` value, or "" if it has no such placeholder."""
    header, *remainder = _SHOTS_PLACEHOLDER.split(prompt.replace("\\n", "\n"))
    return _unescape_text(header) if remainder else ""


def _escape_text(text: str) -> str:
    return re.sub(_OTHER_PLACEHOLDER, r"\\\g<0>", text).replace("\n", "\\n")


def _unescape_text(text: str) -> str:
    return re.sub(rf"\\({_OTHER_PLACEHOLDER})", r"\1", text)


def _parse_prompt(prompt: str) -> Template:
    source = PROMPTS.get(prompt, prompt.replace("\\n", "\n"))
    if source.count(QUESTION) + source.count(_EXACT_QUESTION) != 1:
        raise TsplatError(
            f"Unknown prompt {prompt!r}. Expected {', '.join(PROMPTS)}, chat, or a template with one {{question}}."
        )
    if expectation := _find_placeholder_error(source):
        raise TsplatError(f"--prompt: expected {expectation}, got {source!r}.")
    text, *answer_parts = _ANSWER_PLACEHOLDER.split(_SHOTS_PLACEHOLDER.sub("", source))
    template = replace(Template.parse(_unescape_text(text)), lists_choices=bool(_CHOICES_PLACEHOLDER.search(text)))
    if not answer_parts:
        return template
    placeholder_name, suffix = answer_parts
    template = replace(template, answers_with_letter=placeholder_name == "letter", suffix=_unescape_text(suffix))
    # The default join is used where it gives the same text, so that equivalent prompts share a cache.
    if re.search(r"\S \Z", template.text):
        return replace(template, text=template.text.removesuffix(" "), exact_join=False)
    return replace(template, exact_join=not template.text.endswith("\n"))


def _find_placeholder_error(source: str) -> str | None:
    """Return what was expected of a placeholder in the template `source` that is repeated or out of order, or None."""
    shots, choices, answers = (
        list(pattern.finditer(source)) for pattern in (_SHOTS_PLACEHOLDER, _CHOICES_PLACEHOLDER, _ANSWER_PLACEHOLDER)
    )
    item_positions = [source.find(QUESTION if QUESTION in source else _EXACT_QUESTION)]
    item_positions += [match.start() for match in choices]
    if len(shots) > 1 or len(answers) > 1 or (choices and source.count(CHOICES) > 1):
        return "at most one {shots}, one {choices}, and one {answer} or {letter}"
    if shots and shots[0].start() > min(item_positions):
        return "{shots} before {question} and {choices}"
    if answers and answers[0].start() < max(item_positions):
        return f"{answers[0][0]} after {QUESTION} and {CHOICES}"
    if answers and answers[0][1] == "letter" and not choices:
        return "{choices} in a template with {letter}"
    return None


def _reject_unknown_placeholders(prompt: str) -> None:
    for pattern in (_SHOTS_PLACEHOLDER, _CHOICES_PLACEHOLDER, _ANSWER_PLACEHOLDER):
        prompt = pattern.sub("", prompt)
    if placeholders := re.findall(rf"(?<!\\){_OTHER_PLACEHOLDER}", prompt):
        raise TsplatError(
            f"--prompt has an unknown placeholder: {', '.join(dict.fromkeys(placeholders))}. Expected {QUESTION}, "
            f"{CHOICES}, {{answer}}, {{letter}} or {{shots}}. For literal text, write \\{placeholders[0]}."
        )


def _resolve_chat_template(tokenizer: Any) -> Template:
    prefix = render_chat_prefix(tokenizer)
    # The first template whose default join gives the same text, so that a correct format-1 cache keeps its id.
    for text in (render_generation_prompt(tokenizer), prefix):
        if text:
            stripped_text = text.rstrip(" ")
            if prefix == (stripped_text if stripped_text[-1:].isspace() else stripped_text + " "):
                return Template(text)
    return Template(prefix, exact_join=True)


def _supplies_start_token(text: str, tokenizer: Any) -> bool:
    """Return whether `text` begins with a start token that the tokenizer does not add itself."""
    start_token = tokenizer.bos_token
    if not start_token or not text.startswith(start_token):
        return False
    # Some chat models name their turn marker as bos_token. It belongs to the prompt, which completions do not take.
    if text.count(start_token) > 1 and start_token != tokenizer.eos_token:
        return False
    return bool(tokenizer("a")["input_ids"][0] != tokenizer.bos_token_id)
