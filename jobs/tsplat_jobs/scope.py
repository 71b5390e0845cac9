"""The selection of models and items that extraction and training share."""

from collections.abc import Sequence
from dataclasses import dataclass

from tsplat.catalog.records import SplitRecord
from tsplat.data.datasets import USER_FAMILIES
from tsplat.errors import require_known
from tsplat.model.resolution import PRESETS, canonicalize_name
from tsplat.workspace import Workspace
from tsplat_jobs.paper import EXPERIMENTS

DEFAULT_METHODS = ("likelihood", "length", "probe", "motion", "three-stream")


@dataclass(frozen=True)
class Limits:
    """The maximum number of items to take from each split. None takes all."""

    train: int | None = None
    """Applies to `train` and to `val`."""
    test: int | None = None

    def get_limit(self, split: str) -> int | None:
        return self.test if split == "test" else self.train


def get_target_cap(model: str, record: SplitRecord) -> int | None:
    """Return the paper's limit on a built-in benchmark's test items for a preset model, if it has one."""
    is_capped = record.split == "test" and model in PRESETS and record.family not in USER_FAMILIES
    return PRESETS[model].target_cap if is_capped else None


def expand_model_names(workspace: Workspace, names: Sequence[str], paper: bool = False) -> list[str]:
    """Return the catalog's names for `names`, in which "all" expands to the presets.

    Raises:
        TsplatError: `paper` is set, and a name is not one of the paper's models.
    """
    expanded_names = [model for name in names for model in (PRESETS if name == "all" else [name])]
    if paper:
        for name in expanded_names:
            require_known("model of the paper", name, EXPERIMENTS)
    return list(dict.fromkeys(canonicalize_name(name, workspace.model_aliases) for name in expanded_names))
