"""Varies the layers that the location readers read."""

from tsplat_jobs.results.variants import THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study

STUDY = Study(
    name="depth",
    title="The depths that are read (Table 19)",
    variants=[
        StudyVariant("three-stream", "early-layers", {"window": "early"}),
        StudyVariant("three-stream", "middle-layers", {"window": "middle"}),
        StudyVariant("three-stream", "late-layers", {"window": "late"}),
        StudyVariant("three-stream", "all-layers", {"window": "all"}),
        THREE_STREAM,
    ],
)
