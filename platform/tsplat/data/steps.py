"""Presents the steps of an item's solutions as candidates, so that every method can train on them and score them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tsplat.data.items import NO_ERROR, Item, LabelledAnswer


@dataclass(frozen=True, slots=True)
class StepItem(Item):
    """An item whose candidates are the leading steps of each solution, in order. Each follows its earlier steps."""

    step_counts: tuple[int, ...] = ()
    """[solution] the number of its steps among the candidates."""
    step_indices: tuple[int, ...] = ()
    """[candidate] the step's index in its solution."""


def make_step_item(item: Item, labelled_only: bool) -> StepItem:
    """Return the steps of `item`, which must have `step_ends`.

    Args:
        item: A question with its solutions.
        labelled_only: Whether to end each solution at its first error. Later steps have no label, and are otherwise
            included as incorrect.
    """
    texts: list[str] = []
    labels: list[bool] = []
    step_counts = []
    for index, first_error in enumerate(item.first_errors):
        steps = item.get_steps(index)
        if labelled_only and first_error != NO_ERROR:
            steps = steps[: first_error + 1]
        texts += steps
        labels += (first_error == NO_ERROR or step_index < first_error for step_index in range(len(steps)))
        step_counts.append(len(steps))
    offsets = [0, *accumulate(step_counts)]
    return StepItem(
        item.id,
        item.context,
        tuple(texts),
        tuple(labels),
        item.completion,
        item.spaced,
        item.group_id,
        item.source_id,
        samples=tuple(step for solution in item.samples for step in range(offsets[solution], offsets[solution + 1])),
        step_counts=tuple(step_counts),
        step_indices=tuple(index for step_count in step_counts for index in range(step_count)),
    )


def split_into_line_steps(item: Item) -> Sequence[LabelledAnswer]:
    """Return each candidate of `item` as an answer whose steps are its non-empty lines."""
    return [
        LabelledAnswer.from_steps([line for line in text.split("\n") if line.strip()], NO_ERROR)
        for text in item.candidates
    ]
