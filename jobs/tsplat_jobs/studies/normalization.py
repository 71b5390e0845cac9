"""Varies the scaling of the motion reader's displacements and of the location readers' states."""

from tsplat_jobs.results.variants import MOTION, THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study

STUDY = Study(
    name="normalization",
    title="Magnitudes (Table 12, Appendix K)",
    variants=[
        MOTION,
        StudyVariant("motion", "unit-displacements", {"unit_displacements": True}),
        StudyVariant("motion", "raw-displacements", {"displacement_norm": None}),
        StudyVariant("three-stream", "raw-displacements", {"displacement_norm": None}),
        StudyVariant("three-stream", "raw-states", {"unit_states": False}),
        THREE_STREAM,
    ],
)
