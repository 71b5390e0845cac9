"""Trains the detector without the question, on a model with random weights, and on shuffled labels."""

from tsplat.cache.settings import NO_QUESTION, RANDOM_WEIGHTS
from tsplat_jobs.results.variants import THREE_STREAM, StudyVariant
from tsplat_jobs.studies.base import Study
from tsplat_jobs.train.variants import SHUFFLED_LABELS

STUDY = Study(
    name="controls",
    title="Controls",
    variants=[
        StudyVariant("three-stream", NO_QUESTION),
        StudyVariant("three-stream", RANDOM_WEIGHTS),
        StudyVariant("three-stream", SHUFFLED_LABELS),
        THREE_STREAM,
    ],
)
