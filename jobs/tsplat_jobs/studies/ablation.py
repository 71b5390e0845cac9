"""Adds the direction and region streams to the motion reader, separately and together."""

from tsplat_jobs.results.variants import MOTION, THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study

STUDY = Study(
    name="ablation",
    title="Adding each stream (Table 3)",
    variants=[MOTION, StudyVariant("motion+direction"), StudyVariant("motion+region"), THREE_STREAM],
)
