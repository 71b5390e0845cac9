"""FACTOR: a factual completion and three contradictions, in three domains."""

import re

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import GitHubFile
from tsplat.data.benchmarks.formats import Row, parse_csv
from tsplat.data.benchmarks.recipes import collapse_spaces, shuffle_choices
from tsplat.data.items import Item, make_item

_CANDIDATE_COLUMNS = ("completion", "contradiction_0", "contradiction_1", "contradiction_2")


def _build_item(row: Row) -> Item:
    """Build a completion item with unstripped texts, since the prefix includes any separator."""
    prefix = row["turncated_prefixes"]  # The publisher's spelling.
    choices, label = shuffle_choices(prefix, [row[column] for column in _CANDIDATE_COLUMNS])
    return make_item(prefix, choices, label, completion=True, spaced=False, group_id=row.get("doc_id"))


def _build_clean_item(row: Row) -> Item:
    """Build an item whose candidates have no repeated spaces or spaces before punctuation, which leak the label."""
    cleaned_cells = {
        column: re.sub(r" (?=[.,:;!?])", "", collapse_spaces(row[column])) for column in _CANDIDATE_COLUMNS
    }
    return _build_item(row | cleaned_cells)


def _declare_split(domain: str, n_published: int) -> SplitFiles:
    return SplitFiles(
        local=(f"factor/{domain}_factor.csv",),
        remote=GitHubFile("AI21Labs/factor", "ee9de30abf28e94b163167dc41ad51fbbdb48c32", f"data/{domain}_factor.csv"),
        n_published=n_published,
        read=parse_csv,
    )


BENCHMARKS = [
    Benchmark("factor-wiki", "FACTOR-wiki", "factual", to_item=_build_item, test=_declare_split("wiki", 2_994)),
    Benchmark("factor-news", "FACTOR-news", "factual", to_item=_build_item, test=_declare_split("news", 1_036)),
    Benchmark("factor-expert", "FACTOR-expert", "factual", to_item=_build_item, test=_declare_split("expert", 236)),
    Benchmark(
        "factor-expert-clean", "FACTOR-clean", "other", to_item=_build_clean_item, test=_declare_split("expert", 236)
    ),
]
