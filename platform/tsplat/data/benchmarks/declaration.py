"""The types that declare a benchmark: its files, and how their rows become items."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tsplat.data.benchmarks.downloads import GitHubFile, HubFile
from tsplat.data.benchmarks.formats import Row, parse_jsonl
from tsplat.data.items import Item


@dataclass(frozen=True, kw_only=True)
class SplitFiles:
    """The locations and the format of one split's rows."""

    local: tuple[str, ...]
    """Paths relative to the data directory, without `.gz`. The first that exists is read. `*` matches many files."""
    remote: HubFile | GitHubFile | str
    """The file to download or, if there is none, a sentence that says how to obtain it."""
    n_published: int
    """The number of rows in the publisher's complete file."""
    read: Callable[[str, bytes], list[Row]] = parse_jsonl
    """Parses a file, given its name and content. It is not used for a Parquet download."""
    local_labels: str | None = None
    """A local file whose lines are the rows' `label` column."""


def _wrap_each_row(rows: list[Row]) -> list[list[Row]]:
    return [[row] for row in rows]


@dataclass(frozen=True)
class Benchmark:
    """The declaration of a built-in benchmark."""

    name: str
    title: str
    """A short column heading."""
    family: Literal["reasoning", "factual", "other", "answers"]
    """The mean that includes its results. "other" and "answers", the family of labelled answers, are in neither."""
    _: KW_ONLY
    test: SplitFiles
    """The labeled evaluation split, which may be the publisher's development set."""
    train: SplitFiles | None = None
    to_item: Callable[..., Item]
    """Builds an item from its rows, passed as positional arguments. Raises `InvalidItemError` to skip them."""
    group_rows: Callable[[list[Row]], list[list[Row]]] = _wrap_each_row
    """Returns the rows of each item, in item order. By default each row is one item."""
    train_share: float = 0
    """For a benchmark without `train`, the share of the questions of `test` that become a training split."""

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of its splits, without the `val` that is held out from `train`."""
        return ("train", "test") if self.train or self.train_share else ("test",)
