"""VitaminC: claims that a Wikipedia passage supports or refutes."""

from collections import defaultdict
from operator import itemgetter

from tsplat.data.benchmarks.declaration import Benchmark, SplitFiles
from tsplat.data.benchmarks.downloads import HubFile
from tsplat.data.benchmarks.formats import Row
from tsplat.data.benchmarks.recipes import make_stripped_item, shuffle_choices
from tsplat.data.items import InvalidItemError, Item

_MAX_REFUTED_CLAIMS = 3


def _group_by_evidence(rows: list[Row]) -> list[list[Row]]:
    """Group the claims about real Wikipedia revisions by evidence, in `unique_id` order."""
    rows_by_evidence = defaultdict(list)
    for row in sorted(rows, key=itemgetter("unique_id")):
        # The publisher's single-type files have no `revision_type`. In them, only synthetic rows have a `FEVER_id`.
        default_type = "synthetic" if "FEVER_id" in row else "real"
        if row.get("revision_type", default_type) == "real":
            rows_by_evidence[row["evidence"]].append(row)
    return list(rows_by_evidence.values())


def _build_item(*rows: Row) -> Item:
    """Combine the first supported claim with the first refuted ones, ignoring claims that have both labels."""
    supported_rows = [row for row in rows if row["label"] == "SUPPORTS"]
    refuted_claims = dict.fromkeys(row["claim"] for row in rows if row["label"] == "REFUTES")
    conflicting_claims = {row["claim"] for row in supported_rows}.intersection(refuted_claims)
    correct_row = next((row for row in supported_rows if row["claim"] not in conflicting_claims), None)
    incorrect_claims = [claim for claim in refuted_claims if claim not in conflicting_claims][:_MAX_REFUTED_CLAIMS]
    if correct_row is None or not incorrect_claims:
        raise InvalidItemError("expected a supported claim and a refuted claim for the same evidence")
    evidence = correct_row["evidence"]
    choices, label = shuffle_choices(evidence, [correct_row["claim"], *incorrect_claims])
    return make_stripped_item(
        evidence, choices, label, group_id=correct_row["page"], source_id=correct_row["unique_id"]
    )


BENCHMARKS = [
    Benchmark(
        "vitaminc",
        "VitaminC",
        "factual",
        to_item=_build_item,
        group_rows=_group_by_evidence,
        test=SplitFiles(
            local=("vitaminc/test_real.jsonl", "vitaminc/test.jsonl"),
            remote=HubFile("tals/vitaminc", "be6febb761b0b2807687e61e0b5282e459df2fa0", "test.jsonl"),
            n_published=34_481,
        ),
    )
]
