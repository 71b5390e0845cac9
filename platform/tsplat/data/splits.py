"""Builds a dataset's train, val and test splits, and removes the duplicates between them."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = (
    {name: name for name in SPLITS}
    | dict.fromkeys(("validation", "valid", "dev"), "val")
    | {"training": "train", "testing": "test"}
)
DONOR_CAP = 10_000

# NFKC leaves these unchanged: single quotes, double quotes, dashes, the CJK full stop, and invisible characters.
_ASCII_EQUIVALENTS = (
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2039\u203a\u02bc\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2012\u2013\u2014\u2015\u2212", "-")
    | {"\u3002": "."}
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
)
_TYPOGRAPHIC_CHARACTER = re.compile(f"[{''.join(_ASCII_EQUIVALENTS)}]")
# The escapes are the Arabic question mark and the Devanagari full stop.
_PUNCTUATION = ".?!:;,\u061f\u0964"
_FINAL_CHARACTERS = _PUNCTUATION + " "
# Punctuation before a digit is kept, since 1.5 is not 15.
_SEPARATOR = re.compile(rf" |[{_PUNCTUATION}](?!\d)")


@dataclass(frozen=True, kw_only=True)
class Source:
    """The provenance of a split's rows."""

    location: str
    """File names, or a repository and revision."""
    sha256: str
    """The hash of the file or in-memory rows. For several files, the hash of their concatenated hashes."""
    n_rows: int
    n_published: int | None = None
    """The row count of the publisher's complete file, if known. If it exceeds `n_rows`, the split is a subset."""
    n_unusable: int = 0
    """The number of benchmark rows that are not valid items, such as those with an empty choice."""
    generation: str | None = None
    """JSON of the settings with which `generate` sampled and graded the answers."""


@dataclass(frozen=True, kw_only=True)
class Split:
    """The items of one split, and those that `assemble_splits` removed from it."""

    items: list[Item]
    source: Source
    leaked: Sequence[Item] = ()
    """Items dropped because a later split has the same question and choices, or the same group."""
    restated: Sequence[Item] = ()
    """Items dropped because a later split has the same question and correct answer, with other distractors."""
    n_capped: int = 0
    """The number of items dropped by the cap on training items."""
    held_out: bool = False
    """Whether this split was taken from the training split, because the input had none of its own."""

    @property
    def n_leaked(self) -> int:
        """The length of `leaked`."""
        return len(self.leaked)

    @property
    def version(self) -> str:
        """A hash of the ids, labels and groups of `items`, independent of their order."""
        return compute_digest(sorted((item.id, item.annotation, item.group_id or "") for item in self.items))


def combine_hashes(hashes: Sequence[str]) -> str:
    """Return `Source.sha256` for files with the SHA-256 values `hashes`."""
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def check_dataset_name(name: str) -> None:
    """Raise a `TsplatError` if `name` is not a valid dataset name."""
    if name == "all" or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise TsplatError(
            f"{name!r} cannot name a dataset. Use up to 64 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit, and not the word 'all'."
        )


def normalize_text(text: str) -> str:
    """Remove differences in Unicode form, quote and dash style, letter case, whitespace and final punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = _TYPOGRAPHIC_CHARACTER.sub(lambda match: _ASCII_EQUIVALENTS[match[0]], text)
    text = " ".join(text.casefold().split())
    return text.rstrip(_FINAL_CHARACTERS) or text


def compute_duplicate_keys(item: Item) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the normalized question with its sorted choices, and with its correct answer alone.

    Two items are duplicates if they share either key. Both keys of labelled answers are the question alone.
    """
    question = normalize_text(item.context)
    if item.samples:
        return (question,), (question,)
    choices = [normalize_text(text) for text in item.candidates]
    return (question, *sorted(choices)), (question, choices[item.label])


def _compute_statement_keys(item: Item) -> list[str]:
    """Return the context joined with each candidate, without the whitespace and punctuation that a join may alter."""
    context, *candidates = (_SEPARATOR.sub("", normalize_text(text)) for text in (item.context, *item.candidates))
    return [context + candidate for candidate in candidates]


def find_overlap(training_items: Iterable[Item], target_items: Sequence[Item]) -> list[int]:
    """Find the target items that duplicate a training item.

    Questions are duplicates if they share a key of `compute_duplicate_keys`. A statement also duplicates a question
    that, joined with any of its candidates, has the statement's text, whichever of the two is the training item.
    Labelled answers duplicate any item with their question.

    Args:
        training_items: The items that a run trained or validated on. Iterated once.
        target_items: The items to check.

    Returns:
        Ascending indices into `target_items`.
    """
    has_target_statements = not all(item.is_multiple_choice for item in target_items)
    duplicate_keys: set[tuple[str, ...]] = set()
    questions: set[str] = set()
    statement_keys: set[str] = set()
    joined_question_keys: set[str] = set()
    for item in training_items:
        item_keys = compute_duplicate_keys(item)
        duplicate_keys.update(item_keys)
        questions.add(item_keys[0][0])
        if not item.is_multiple_choice:
            statement_keys.update(_compute_statement_keys(item))
        elif has_target_statements:
            joined_question_keys.update(_compute_statement_keys(item))

    def is_duplicate(item: Item) -> bool:
        item_keys = compute_duplicate_keys(item)
        question = item_keys[0][0]
        if not duplicate_keys.isdisjoint((*item_keys, (question,))) or (item.samples and question in questions):
            return True
        if not item.is_multiple_choice:
            return any(key in statement_keys or key in joined_question_keys for key in _compute_statement_keys(item))
        return bool(statement_keys) and not statement_keys.isdisjoint(_compute_statement_keys(item))

    return [index for index, item in enumerate(target_items) if is_duplicate(item)]


def _find_linked_components(items: Sequence[Item]) -> list[list[int]]:
    """Return the connected components of item indices, where a shared group or duplicate key is an edge."""
    parents = list(range(len(items)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_index_by_key: dict[object, int] = {}
    for index, item in enumerate(items):
        for key in (*compute_duplicate_keys(item), item.group_id):
            if key is not None:
                parents[find_root(index)] = find_root(first_index_by_key.setdefault(key, index))
    components = defaultdict(list)
    for index in range(len(items)):
        components[find_root(index)].append(index)
    return list(components.values())


def partition_items(items: Sequence[Item], weights: Sequence[float]) -> list[list[Item]]:
    """Partition items by a hash of their content, so that the assignment does not depend on their order.

    Items that share a `group_id` or a key of `compute_duplicate_keys` are assigned to the same partition.

    Args:
        items: The items to assign.
        weights: The approximate relative size of each partition.

    Returns:
        For each weight, its items in their original order. A partition may be empty.
    """

    def compute_sort_key(component: list[int]) -> str:
        # `--limit` samples the smallest ids, so this order must be independent of the order of ids.
        return compute_digest("divide", min(items[index].id for index in component))

    boundaries = [len(items) * cumulative_weight / sum(weights) for cumulative_weight in accumulate(weights)]
    partitions: list[list[int]] = [[] for _ in weights]
    assigned_count = 0
    for component in sorted(_find_linked_components(items), key=compute_sort_key):
        midpoint = assigned_count + len(component) / 2
        partition_index = next(index for index, boundary in enumerate(boundaries) if midpoint <= boundary)
        partitions[partition_index] += component
        assigned_count += len(component)
    return [[items[index] for index in sorted(partition)] for partition in partitions]


def assemble_splits(input_splits: Mapping[str, Split], cap: int | None = None) -> dict[str, Split]:
    """Remove leaked items, cap the training split, and hold out a tenth of it if there is no `val` split.

    Args:
        input_splits: Splits by name, as read from their files.
        cap: The maximum number of training items, including the held-out ones.

    Returns:
        The splits in the order of `SPLITS`, with item ids that are unique within each.

    Raises:
        TsplatError: Kinds of items are mixed, or a split would be empty or have only one label.
    """
    kinds = {item.kind for split in input_splits.values() for item in split.items}
    if len(kinds) > 1:
        raise TsplatError(f"Cannot mix {' and '.join(sorted(kinds))} in one dataset. Ingest them under separate names.")
    splits = _remove_leaks(input_splits)
    if "train" in splits and cap is not None:
        splits["train"] = _apply_cap(splits["train"], cap)
    if "train" in splits and "val" not in splits:
        train_items, val_items = partition_items(splits["train"].items, (9, 1))
        splits["train"] = replace(splits["train"], items=train_items)
        splits["val"] = Split(items=val_items, source=splits["train"].source, held_out=True)
    for name, split in splits.items():
        _check_split(name, split)
    return {name: splits[name] for name in SPLITS if name in splits}


def _remove_leaks(input_splits: Mapping[str, Split]) -> dict[str, Split]:
    """Remove from each split the items that share a group or a duplicate key with a split later in `SPLITS`."""
    splits: dict[str, Split] = {}
    later_keys: set[object] = set()
    for name in sorted(input_splits, key=SPLITS.index, reverse=True):
        retained_items: list[Item] = []
        leaked_items: list[Item] = []
        restated_items: list[Item] = []
        split_keys: set[object] = set()
        for item in input_splits[name].items:
            # A single split cannot leak, so its texts need no normalization.
            choices_key, answer_key = compute_duplicate_keys(item) if len(input_splits) > 1 else (None, None)
            split_keys.update((choices_key, answer_key, item.group_id))
            if choices_key in later_keys or item.group_id in later_keys:
                leaked_items.append(item)
            elif answer_key in later_keys:
                restated_items.append(item)
            else:
                retained_items.append(item)
        later_keys |= split_keys - {None}
        splits[name] = replace(
            input_splits[name], items=_make_ids_unique(retained_items), leaked=leaked_items, restated=restated_items
        )
    return splits


def _apply_cap(split: Split, cap: int) -> Split:
    if len(split.items) <= cap:
        return split
    shuffled_ids = sorted((item.id for item in split.items), key=lambda item_id: compute_digest("cap", item_id))
    sampled_ids = set(shuffled_ids[:cap])
    sampled_items = [item for item in split.items if item.id in sampled_ids]
    return replace(split, items=sampled_items, n_capped=len(split.items) - cap)


def _check_split(name: str, split: Split) -> None:
    if not split.items:
        has_leaks = split.leaked or split.restated
        cause = "every item also occurs in a later split" if has_leaks else "there are too few items or groups"
        raise TsplatError(f"The {name} split would be empty: {cause}.")
    if len({label for item in split.items for label in item.labels}) == 1:
        labels = "correct answers or incorrect ones" if split.items[0].samples else "true statements or false ones"
        raise TsplatError(f"The {name} split would lack either {labels}. It needs both.")


def _make_ids_unique(items: Sequence[Item]) -> list[Item]:
    """Rename exact duplicates to `<id>-2`, `<id>-3` and so on. They are kept because published counts include them."""
    id_counts: Counter[str] = Counter()
    unique_items = []
    for item in items:
        id_counts[item.id] += 1
        occurrence = id_counts[item.id]
        unique_items.append(item if occurrence == 1 else replace(item, id=f"{item.id}-{occurrence}"))
    return unique_items
