"""The paper's ablations and controls. Each is a module that defines `STUDY`, listed once in `_MODULES`."""

from importlib import import_module

from tsplat_jobs.studies.base import Study

_MODULES = (
    "ablation",
    "late_fusion",
    "codes",
    "depth",
    "width",
    "normalization",
    "fusion",
    "wording",
    "layers",
    "context",
    "controls",
)


def load_study(module_name: str) -> Study:
    """Import a module of this package and return its `STUDY`."""
    return import_module(f"{__name__}.{module_name}").STUDY


STUDIES = {study.name: study for study in map(load_study, _MODULES)}
"""The studies by name, in the order of the report."""
