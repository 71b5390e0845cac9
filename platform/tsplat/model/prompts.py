"""Converts items to token trees: applies the prompt template, tokenizes, and locates each answer's tokens."""

import operator
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, tee
from string import ascii_uppercase
from typing import Any

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.templates import CHOICES, PROMPTS, QUESTION, Template
from tsplat.tree import TokenTree

# Bounds the memory of the tokenizer's output, which is many times the size of its input.
_CHARACTERS_PER_CALL = 200_000
_MAX_LISTED_ITEMS = 10
# Attention after a shared prefix needs a mask, whose cost exceeds the saving for a prefix below either limit.
_MIN_SHARED_TOKENS = 16
_MIN_SHARED_FRACTION = 1 / 16


def render_item(item: Item, template: str, shuffle_choices: bool = False) -> tuple[str, list[str]]:
    """Return the question's text under the stored `template`, and each answer's with any separating space.

    The answers are in the order of `item.candidates`, without the template's suffix. With `shuffle_choices`,
    `{choices}` lists them in an order that depends on their texts and the question alone.

    Raises:
        TsplatError: The template lists choices, and the item has more than there are letters.
    """
    return _render_item(item, Template.parse(template), shuffle_choices)


def _is_wrapped(item: Item, template: Template) -> bool:
    """Return whether `item` gets the text that precedes the answer in `template`."""
    return item.is_multiple_choice if template.lists_choices else not item.completion


def _render_item(item: Item, template: Template, shuffle_choices: bool) -> tuple[str, list[str]]:
    is_wrapped = _is_wrapped(item, template)
    texts = list(item.candidates)
    if not is_wrapped:
        prompt = item.context
    elif template.lists_choices:
        prompt, texts = _render_choices(item, template, shuffle_choices)
    else:
        prompt = template.preamble + template.text.replace(QUESTION, item.context)
    if template.exact_join and is_wrapped:
        question = prompt.removesuffix(" ")
        return question, [prompt[len(question) :] + text.lstrip(" ") for text in texts]
    question = prompt.rstrip(" ")
    allows_space = bool(question) and not question[-1].isspace()
    answers = []
    for text in texts:
        needs_space = item.spaced or template.lists_choices or prompt != question or text.startswith(" ")
        separator = " " if allows_space and needs_space else ""
        answers.append(separator + text.lstrip(" "))
    return question, answers


def _render_choices(item: Item, template: Template, shuffle_choices: bool) -> tuple[str, list[str]]:
    """Return the text before the answer, which lists the choices, and each candidate's letter or text."""
    if len(item.candidates) > len(ascii_uppercase):
        raise TsplatError(
            f"Item {item.source_id or item.id}: expected at most {len(ascii_uppercase)} choices for a prompt with "
            f"{CHOICES}, got {len(item.candidates)}."
        )
    context = item.context.strip()
    texts = [text.strip() for text in item.candidates]
    shown_texts = sorted(texts, key=lambda text: compute_digest("order", context, text)) if shuffle_choices else texts
    letters = dict(zip(shown_texts, ascii_uppercase, strict=False))
    listing = "\n".join(f"{letter}. {text}" for text, letter in letters.items())
    prompt = context.join(part.replace(CHOICES, listing) for part in template.text.split(QUESTION))
    return template.preamble + prompt, [letters[text] for text in texts] if template.answers_with_letter else texts


def _remove_start_token(template: Template, tokenizer: Any) -> Template:
    start_token = tokenizer.bos_token or ""
    if template.preamble:
        return replace(template, preamble=template.preamble.removeprefix(start_token))
    return replace(template, text=template.text.removeprefix(start_token))


def _get_constant_prefix(template: Template) -> str:
    """Return the text before the first placeholder, without trailing whitespace, which may join the next token."""
    placeholders = (QUESTION, CHOICES) if template.lists_choices else (QUESTION,)
    return (template.preamble + re.split("|".join(map(re.escape, placeholders)), template.text)[0]).rstrip()


def is_prompt_dropped(item: Item, template: str, tokenizer: Any) -> bool:
    """Return whether `template` has text before the answer, other than a start token, that `item` does not get."""
    body_template = _remove_start_token(Template.parse(template), tokenizer)
    return not _is_wrapped(item, body_template) and body_template.preamble + body_template.text != PROMPTS["bare"]


def find_special_token(tokenizer: Any, text: str) -> str | None:
    """Return a special token of `tokenizer` that occurs in `text`, or None."""
    return next((token for token in _list_special_tokens(tokenizer) if token in text), None)


def _list_special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield consecutive texts in batches of at most `_CHARACTERS_PER_CALL` characters, or of one longer text."""
    batch: list[str] = []
    character_count = 0
    for text in texts:
        if batch and character_count + len(text) > _CHARACTERS_PER_CALL:
            yield batch
            batch = []
            character_count = 0
        batch.append(text)
        character_count += len(text)
    if batch:
        yield batch


def count_answer_tokens(tokenizer: Any, items: Sequence[Item]) -> list[list[int]]:
    """Return, for each item, the token count of each candidate's text without the question."""
    lengths = (
        len(token_ids)
        for batch in _batch_texts(text.strip() for item in items for text in item.candidates)
        for token_ids in tokenizer(
            batch, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
        )["input_ids"]
    )
    return [list(islice(lengths, len(item.candidates))) for item in items]


def require_max_length(items: Sequence[Item], trees: Sequence[TokenTree], max_length: int | None, subject: str) -> None:
    """Raise `TsplatError` if a path in `trees` exceeds `max_length` tokens. The message calls the items `subject`."""
    if not max_length:
        return
    descriptions = [
        f"{item.source_id or item.id} ({length:,})"
        for item, tree in zip(items, trees, strict=True)
        if len(tree) > max_length and (length := max(map(len, tree.paths))) > max_length
    ]
    if not descriptions:
        return
    listing = ", ".join(descriptions[:_MAX_LISTED_ITEMS])
    if len(descriptions) > _MAX_LISTED_ITEMS:
        listing += ", ..."
    raise TsplatError(
        f"{len(descriptions):,} {subject} are longer than the model's limit of {max_length:,} tokens: {listing}. "
        f"Extracting with --max-tokens {max_length} truncates questions from the left."
    )


def _count_step_tokens(item: Item, candidate_index: int, token_ends: Sequence[int]) -> list[int]:
    """Return the token count of each step of a candidate. `token_ends` are character indices in its text."""
    boundaries = [0, *(bisect_right(token_ends, step_end) for step_end in item.step_ends[candidate_index])]
    lengths = [end - start for start, end in pairwise(boundaries)]
    if 0 in lengths:
        raise TsplatError(f"The tokenizer gives no tokens for step {lengths.index(0)} of an answer of item {item.id}.")
    return lengths


@dataclass(frozen=True)
class TreeBuilder:
    """Builds token trees with a fast tokenizer and a stored template."""

    tokenizer: Any
    template: str = PROMPTS["bare"]
    max_tokens: int | None = None
    """Truncate questions from the left until every candidate's path is at most this long."""

    def build(self, items: Sequence[Item], shuffle_choices: bool = False) -> list[TokenTree]:
        """Tokenize each candidate together with its question, and merge each item's sequences into a tree.

        `shuffle_choices` is as in `render_item`.

        Raises:
            TsplatError: If an answer has no tokens or exceeds `max_tokens`, or an item's text contains a special token.
        """
        template = Template.parse(self.template)
        # A start token in the template is added as an id, where the tokenizer has not added it already.
        body_template = _remove_start_token(template, self.tokenizer)
        has_start_token = body_template != template
        prefix_character_count = len(_get_constant_prefix(body_template))
        rendered_items, tokenizer_items = tee(_render_item(item, body_template, shuffle_choices) for item in items)
        template_text = body_template.preamble + body_template.text + template.suffix
        encodings = self._encode_texts(
            (question + answer + template.suffix for question, answers in tokenizer_items for answer in answers),
            split_special_tokens=not self._needs_special_tokens(template_text, items),
        )
        start_token_id = self.get_start_token_id()
        trees = []
        for item, (question, answers), bare_lengths in zip(
            items, rendered_items, count_answer_tokens(self.tokenizer, items), strict=True
        ):
            is_wrapped = _is_wrapped(item, template)
            sequences = []
            answer_starts = []
            answer_lengths = []
            step_lengths = []
            for index, (answer, (token_ids, offsets)) in enumerate(zip(answers, encodings, strict=False)):
                positions = [position for position, (_, end) in enumerate(offsets) if end > len(question)]
                answer_length = sum(offsets[position][0] < len(question) + len(answer) for position in positions)
                if not positions or (template.suffix and not answer_length):
                    raise TsplatError(f"The tokenizer gives no tokens for the answer {answer!r} of item {item.id}.")
                # This drops an end-of-text token that the tokenizer appends.
                sequences.append(token_ids[: positions[-1] + 1])
                answer_starts.append(positions[0])
                answer_lengths.append(answer_length)
                # A reader of a suffix's states judges whole answers.
                if item.step_ends and not template.suffix:
                    text_start = len(question) + len(answer) - len(item.candidates[index])
                    token_ends = [
                        offsets[position][1] - text_start for position in range(positions[0], positions[-1] + 1)
                    ]
                    step_lengths.append(_count_step_tokens(item, index, token_ends))
            shared_length = 0
            if is_wrapped:
                shared_length = next(index for index, (_, end) in enumerate(offsets) if end > prefix_character_count)
            needs_start_token = has_start_token if is_wrapped else template.starts_completions
            # An answer's first token has a log-probability only if another token precedes it.
            if (needs_start_token and sequences[0][0] != start_token_id) or 0 in answer_starts:
                sequences = [[start_token_id, *sequence] for sequence in sequences]
                answer_starts = [position + 1 for position in answer_starts]
                shared_length += 1
            max_length = max(map(len, sequences))
            if self.max_tokens and max_length > self.max_tokens:
                if step_lengths:
                    raise TsplatError(
                        f"Item {item.source_id or item.id} exceeds max_tokens={self.max_tokens}. "
                        "Truncating its question would make the score of a step or token depend on later text."
                    )
                sequences, answer_starts = self._truncate_question(
                    item, sequences, answer_starts, max_length - self.max_tokens
                )
                shared_length = 0
            if shared_length < max(_MIN_SHARED_TOKENS, _MIN_SHARED_FRACTION * max_length):
                shared_length = 0
            answer_ends = list(map(operator.add, answer_starts, answer_lengths)) if template.suffix else None
            trees.append(
                TokenTree.merge(
                    sequences, answer_starts, bare_lengths, answer_ends, shared_length, step_lengths or None
                )
            )
        return trees

    def _truncate_question(
        self, item: Item, sequences: list[list[int]], answer_starts: list[int], excess_token_count: int
    ) -> tuple[list[list[int]], list[int]]:
        """Return `sequences` without their first `excess_token_count` tokens, and the new `answer_starts`."""
        if excess_token_count >= min(answer_starts):
            raise TsplatError(
                f"An answer of item {item.id} exceeds max_tokens={self.max_tokens}, even with its question "
                "truncated. Answers are never truncated."
            )
        # A start token is kept.
        start = 1 if sequences[0][0] == self.get_start_token_id() else 0
        return (
            [sequence[:start] + sequence[start + excess_token_count :] for sequence in sequences],
            [position - excess_token_count for position in answer_starts],
        )

    def _encode_texts(
        self, texts: Iterable[str], split_special_tokens: bool
    ) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
        """Yield each text's token ids and character offsets, with one batch in memory at a time."""
        for batch in _batch_texts(texts):
            batch_encoding = self.tokenizer(
                batch,
                split_special_tokens=split_special_tokens,
                return_offsets_mapping=True,
                return_attention_mask=False,
                verbose=False,
            )
            yield from zip(batch_encoding["input_ids"], batch_encoding["offset_mapping"], strict=True)

    def get_start_token_id(self) -> int:
        """Return the token that precedes a text without context."""
        bos_token_id = self.tokenizer.bos_token_id
        return self.tokenizer.eos_token_id if bos_token_id is None else bos_token_id

    def _needs_special_tokens(self, template: str, items: Sequence[Item]) -> bool:
        """Return whether `template` contains special tokens. If so, raise `TsplatError` if an item has one too."""
        special_tokens = _list_special_tokens(self.tokenizer)
        if not any(token in template for token in special_tokens):
            return False
        for item in items:
            text = " ".join((item.context, *item.candidates))
            for token in special_tokens:
                if token in text:
                    raise TsplatError(
                        f"Item {item.id} contains the text {token!r}, which this prompt parses as a special token. "
                        "Change the item, or use a prompt without special tokens."
                    )
        return True
