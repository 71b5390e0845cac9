"""How tables name datasets and their families."""

from tsplat.data.benchmarks import BENCHMARKS
from tsplat.data.datasets import ANSWER_FAMILY, MIXTURE_SEPARATOR, OWN_FAMILY, STATEMENT_FAMILY

FAMILY_TITLES = {
    "reasoning": "Reasoning benchmarks",
    "factual": "Factual benchmarks",
    OWN_FAMILY: "Your datasets",
    "other": "Other benchmarks, kept out of the means",
    STATEMENT_FAMILY: "Statements, by AUC in percent",
    ANSWER_FAMILY: "Labelled answers, by AUC in percent",
}


def get_dataset_title(dataset: str) -> str:
    """Return the short heading of a dataset or a mixture."""
    names = dataset.split(MIXTURE_SEPARATOR)
    return MIXTURE_SEPARATOR.join(BENCHMARKS[name].title if name in BENCHMARKS else name for name in names)
