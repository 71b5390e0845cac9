"""`Item`: the common representation of benchmark rows and users' rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest

MAX_CHOICES = 100
MAX_TEXT_CHARACTERS = 100_000
MAX_SAMPLES = 1_024
NO_CORRECT_CANDIDATE = -1
NO_ERROR = -1
"""The `first_error` of an answer whose steps are all correct."""
STEP_TERMINATOR = "\n"
"""It follows the last step too, so that a step's tokens do not depend on whether another step follows."""


class InvalidItemError(TsplatError):
    """A row is not a valid item. The reader that catches this adds the row's location."""


@dataclass(frozen=True, slots=True)
class Item:
    """A context with its candidate answers, any number of which are correct.

    `make_item` builds the case of exactly one correct candidate, `make_statement` that of one candidate, and
    `make_answer_item` the general one.
    """

    id: str
    """A hash of the model's input. It excludes the labels, so correcting a label invalidates no cached states."""
    context: str
    candidates: tuple[str, ...]
    labels: tuple[bool, ...]
    """[candidate] whether it is correct."""
    completion: bool = False
    """Whether the candidates continue the context, in which case no prompt template is applied."""
    spaced: bool = True
    """Whether to insert a space between context and candidate if neither has whitespace at the boundary."""
    group_id: str | None = None
    """Items with the same value are assigned to the same split and are resampled together."""
    source_id: str | None = None
    """The value of the row's `id` column."""
    meta: Mapping[str, object] = field(default_factory=dict)
    """The row's other columns, as JSON values."""
    merged_count: int = field(default=0, compare=False)
    """The number of duplicate choices that were removed."""
    samples: tuple[int, ...] = ()
    """[sample] the candidate index of each labelled answer, in their order. Empty for choices and statements."""
    final_answers: tuple[str, ...] = ()
    """[candidate] the result that `majority-vote` compares, or "" if it states none. Empty to compare the texts."""
    step_ends: tuple[tuple[int, ...], ...] = ()
    """[candidate][step] the index after the step's last character in the candidate. Empty without steps."""
    first_errors: tuple[int, ...] = ()
    """[candidate] the index of the first incorrect step, or `NO_ERROR`. Empty without steps."""

    @property
    def label(self) -> int:
        """The index of the first correct candidate, or `NO_CORRECT_CANDIDATE`."""
        return self.labels.index(True) if True in self.labels else NO_CORRECT_CANDIDATE

    @property
    def is_multiple_choice(self) -> bool:
        """Whether exactly one of several candidates is correct by construction.

        Then only differences between the item's candidates are informative. Otherwise each label is independent.
        """
        return not self.samples and len(self.candidates) > 1

    @property
    def kind(self) -> str:
        """What a dataset of such items holds, for messages. A dataset has one kind."""
        if self.samples:
            return "step-labelled solutions" if self.step_ends else "labelled answers"
        return "questions" if self.is_multiple_choice else "statements"

    @property
    def has_several_samples(self) -> bool:
        """Whether there are samples to select from. Step-labelled solutions are rarely samples of one model."""
        return len(self.samples) > 1 and not self.step_ends

    @property
    def sample_counts(self) -> list[int]:
        """[candidate] the number of samples with its text. It is 1 for choices and statements."""
        if not self.samples:
            return [1] * len(self.candidates)
        return [self.samples.count(index) for index in range(len(self.candidates))]

    @property
    def annotation(self) -> object:
        """The labels in the form that a split's version hashes. That of choices and statements is fixed by format 1."""
        return (self.labels, self.samples, self.final_answers, self.first_errors) if self.samples else self.label

    def get_steps(self, candidate_index: int) -> list[str]:
        """Return the texts of a candidate's steps. The item must have `step_ends`."""
        text, boundaries = self.candidates[candidate_index], (0, *self.step_ends[candidate_index])
        return [text[start:end].removesuffix(STEP_TERMINATOR) for start, end in pairwise(boundaries)]

    def get_answer(self, candidate_index: int) -> "LabelledAnswer":
        """Return a candidate with its annotations, as `make_answer_item` takes it."""
        return LabelledAnswer(
            self.candidates[candidate_index],
            self.labels[candidate_index],
            self.final_answers[candidate_index] if self.final_answers else None,
            self.step_ends[candidate_index] if self.step_ends else (),
            self.first_errors[candidate_index] if self.step_ends else NO_ERROR,
        )


@dataclass(frozen=True, slots=True)
class LabelledAnswer:
    """One sample of an answer to a question."""

    text: str
    is_correct: bool
    final_answer: str | None = None
    """As in `Item.final_answers`. None to compare the text."""
    step_ends: tuple[int, ...] = ()
    first_error: int = NO_ERROR

    @classmethod
    def from_steps(cls, steps: Sequence[str], first_error: int, final_answer: str | None = None) -> "LabelledAnswer":
        """Join `steps`, each followed by `STEP_TERMINATOR`. The answer is correct if `first_error` is `NO_ERROR`.

        Raises:
            InvalidItemError: There are no steps, a step is empty, or `first_error` is out of range.
        """
        stripped_steps = [step.strip() for step in steps]
        if not stripped_steps:
            raise InvalidItemError("expected at least 1 step, got none")
        if "" in stripped_steps:
            raise InvalidItemError(f"the step at index {stripped_steps.index('')} is empty")
        if not NO_ERROR <= first_error < len(steps):
            raise InvalidItemError(
                f"expected a first_error from 0 to {len(steps) - 1}, or {NO_ERROR} for none, got {first_error}"
            )
        texts = [step + STEP_TERMINATOR for step in stripped_steps]
        return cls(
            "".join(texts), first_error == NO_ERROR, final_answer, tuple(accumulate(map(len, texts))), first_error
        )


def make_labels(correct_index: int, candidate_count: int) -> tuple[bool, ...]:
    """Return `Item.labels` with the candidate at `correct_index` correct, or with none for `NO_CORRECT_CANDIDATE`."""
    return tuple([index == correct_index for index in range(candidate_count)])


def _check_length(*texts: str) -> None:
    if (max_length := max(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise InvalidItemError(f"expected at most {MAX_TEXT_CHARACTERS:,} characters in a text, got {max_length:,}")


def make_statement(text: str, is_true: bool = True, context: str = "", completion: bool = True) -> Item:
    """Build an item with a single candidate.

    Args:
        text: The statement.
        is_true: Its label.
        context: Text that precedes the statement.
        completion: If False, `context` is a question to which the prompt template is applied.

    Raises:
        InvalidItemError: `text` is empty, or `text` or `context` is too long.
    """
    _check_length(context, text)
    if not text.strip():
        raise InvalidItemError("`statement` is empty")
    item_id = compute_digest(context, (text,), completion, True)
    return Item(item_id, context, (text,), (bool(is_true),), completion)


def make_item(
    context: str,
    choices: Sequence[str],
    label: int,
    *,
    completion: bool = False,
    spaced: bool = True,
    group_id: str | None = None,
    source_id: str | None = None,
    meta: Mapping[str, object] | None = None,
) -> Item:
    """Build a multiple-choice item. Choices that differ only in surrounding whitespace become one candidate.

    `label` is the index of the correct entry of `choices`. `Item` documents the other arguments.

    Raises:
        InvalidItemError: A choice is empty, a text is too long, `label` is out of range, or there are fewer than 2
            distinct choices or more than `MAX_CHOICES`.
    """
    if len(choices) > MAX_CHOICES:
        raise InvalidItemError(f"expected at most {MAX_CHOICES} choices, got {len(choices):,}")
    _check_length(context, *choices)
    stripped_choices = [choice.strip() for choice in choices]
    if "" in stripped_choices:
        raise InvalidItemError(f"choice {stripped_choices.index('') + 1} is empty")
    distinct_choices = list(dict.fromkeys(stripped_choices))
    if len(distinct_choices) < 2:
        raise InvalidItemError(f"expected at least 2 distinct choices, got {len(distinct_choices)}")
    if not 0 <= label < len(choices):
        raise InvalidItemError(f"expected a label from 0 to {len(choices) - 1}, got {label}")
    candidates = tuple(choices[stripped_choices.index(text)] for text in distinct_choices)
    return Item(
        id=compute_digest(context, candidates, completion, spaced),
        context=context,
        candidates=candidates,
        labels=make_labels(distinct_choices.index(stripped_choices[label]), len(candidates)),
        completion=completion,
        spaced=spaced,
        group_id=group_id,
        source_id=source_id,
        meta=meta or {},
        merged_count=len(choices) - len(distinct_choices),
    )


def make_answer_item(
    context: str,
    answers: Sequence[LabelledAnswer],
    *,
    completion: bool = False,
    spaced: bool = True,
    group_id: str | None = None,
    source_id: str | None = None,
    meta: Mapping[str, object] | None = None,
) -> Item:
    """Build an item from a question's labelled answers, in their order. `Item` documents the other arguments.

    Equal answers with equal labels become one candidate, which keeps their count.

    Raises:
        InvalidItemError: An answer is empty, a text is too long, only some answers have steps, or there are no
            answers or more than `MAX_SAMPLES`.
    """
    if not 1 <= len(answers) <= MAX_SAMPLES:
        raise InvalidItemError(f"expected 1 to {MAX_SAMPLES:,} answers to a question, got {len(answers):,}")
    _check_length(context, *(answer.text for answer in answers))
    if len({bool(answer.step_ends) for answer in answers}) > 1:
        raise InvalidItemError("only some of the question's answers have steps")
    if not all(answer.text.strip() for answer in answers):
        raise InvalidItemError("`answer` is empty")
    candidate_indices: dict[LabelledAnswer, int] = {}
    samples = [candidate_indices.setdefault(answer, len(candidate_indices)) for answer in answers]
    distinct_answers = list(candidate_indices)
    candidates = tuple(answer.text for answer in distinct_answers)
    step_ends = tuple(answer.step_ends for answer in distinct_answers if answer.step_ends)
    has_final_answers = any(answer.final_answer is not None for answer in distinct_answers)
    return Item(
        id=compute_digest(context, candidates, completion, spaced, *step_ends),
        context=context,
        candidates=candidates,
        labels=tuple(bool(answer.is_correct) for answer in distinct_answers),
        completion=completion,
        spaced=spaced,
        group_id=group_id,
        source_id=source_id,
        meta=meta or {},
        samples=tuple(samples),
        final_answers=tuple(answer.final_answer or "" for answer in distinct_answers) if has_final_answers else (),
        step_ends=step_ends,
        first_errors=tuple(answer.first_error for answer in distinct_answers if answer.step_ends),
    )


def make_question(context: str, references: Sequence[str], **options: Any) -> Item:
    """Build a question for `generate`: an item whose candidates are its distinct, non-empty `references`.

    `options` and the errors are those of `make_answer_item`.
    """
    answers = [LabelledAnswer(text, True) for text in dict.fromkeys(map(str.strip, references)) if text]
    if not answers:
        raise InvalidItemError("`references` is empty")
    return make_answer_item(context.strip(), answers, **options)


def has_newline_at_boundary(question: str, choices: Sequence[str]) -> bool:
    """Return whether the question's trailing whitespace or a choice's leading whitespace has a newline.

    A completion then keeps that whitespace, since it is content, as in code.
    """
    trailing_whitespace = question[len(question.rstrip()) :]
    return "\n" in trailing_whitespace or any("\n" in choice.removesuffix(choice.lstrip()) for choice in choices)
