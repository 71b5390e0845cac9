"""Combines the three streams by a gate, by injection or by attention instead of concatenation."""

from tsplat_jobs.results.variants import THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study

STUDY = Study(
    name="fusion",
    title="Ways to join the streams (Appendix K)",
    variants=[
        StudyVariant("three-stream", "gate", {"fusion": "gate"}),
        StudyVariant("three-stream", "injection", {"fusion": "injection"}),
        StudyVariant("three-stream", "attention", {"fusion": "attention"}),
        THREE_STREAM,
    ],
)
