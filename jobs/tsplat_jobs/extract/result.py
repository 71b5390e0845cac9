"""The result of the `extract` job."""

from collections.abc import Sequence
from dataclasses import dataclass

from tsplat_jobs.display import JobResult, Section, TextTable, format_size
from tsplat_jobs.executor.placement import count_required_gpus
from tsplat_jobs.extract.plan import ModelPlan


@dataclass(frozen=True)
class SplitExtraction:
    """One split in one cache. The `new_` counts are what this call extracted or, in a dry run, would extract."""

    model: str
    cache_id: str
    dataset: str
    split: str
    item_count: int
    new_item_count: int
    new_token_count: int
    new_byte_count: int
    gpu_count: int
    """How many GPUs of the result's `gpu_memory` a worker for this model needs."""
    baseline: str | None = None
    """The baseline whose statistics these are. None for the cache of states."""

    @property
    def label(self) -> str:
        return f"{self.model} ({self.baseline})" if self.baseline else self.model


@dataclass(frozen=True)
class ExtractResult(JobResult):
    splits: Sequence[SplitExtraction]
    gpu_memory: float

    def describe_totals(self) -> str:
        _, _, new_items, new_tokens, new_size = _format_counts(self.splits)
        return f"To extract: {new_items} items, {new_tokens} tokens, {new_size}."

    def list_sections(self) -> Sequence[Section]:
        gpu_heading = f"GPUs of {format_size(self.gpu_memory)}"
        header = ("Model", "Dataset", "Split", "Items", "Cached", "New", "New tokens", "New bytes", gpu_heading)
        rows: list[tuple[object, ...]] = [
            (split.label, split.dataset, split.split, *_format_counts([split]), split.gpu_count)
            for split in self.splits
        ]
        rows.append(("Total", None, None, *_format_counts(self.splits), None))
        return [TextTable(header, rows, text_columns=3)]


def _format_counts(splits: Sequence[SplitExtraction]) -> list[str]:
    """Return the totals of all items, cached items, new items, new tokens and new bytes."""
    item_count = sum(split.item_count for split in splits)
    new_item_count = sum(split.new_item_count for split in splits)
    counts = (item_count, item_count - new_item_count, new_item_count, sum(split.new_token_count for split in splits))
    return [*(f"{count:,}" for count in counts), format_size(sum(split.new_byte_count for split in splits))]


def summarize_plans(plans: Sequence[ModelPlan], gpu_memory: float) -> ExtractResult:
    splits = [
        SplitExtraction(
            model=plan.settings.model,
            cache_id=plan.settings.id,
            dataset=subset_plan.subset.dataset,
            split=subset_plan.subset.split,
            item_count=len(subset_plan.subset.items),
            new_item_count=subset_plan.missing_count,
            new_token_count=subset_plan.token_count,
            new_byte_count=subset_plan.byte_count,
            gpu_count=count_required_gpus(plan.model, plan.settings.dtype, gpu_memory),
            baseline=plan.settings.control,
        )
        for plan in plans
        for subset_plan in plan.subsets
    ]
    return ExtractResult(splits, gpu_memory)
