"""Increases the hidden size of the readers from the default of 128."""

from tsplat_jobs.results.variants import MOTION, THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study

STUDY = Study(
    name="width",
    title="Wider readers (Tables 11 and 14)",
    variants=[
        MOTION,
        THREE_STREAM,
        StudyVariant("motion", "width-256", {"hidden": 256}),
        StudyVariant("three-stream", "width-256", {"hidden": 256}),
        StudyVariant("motion", "width-512", {"hidden": 512}),
        StudyVariant("three-stream", "width-512", {"hidden": 512}),
    ],
)
