"""A run of a grid, and the function that trains a group of runs."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tsplat.cache.cache import Cache
from tsplat.cache.settings import CacheSettings
from tsplat.catalog import Catalog, Row
from tsplat.catalog.records import RunRecord
from tsplat.data.datasets import MIXTURE_SEPARATOR
from tsplat.data.items import make_labels
from tsplat.io.hashing import compute_crc32c, compute_digest, make_unique_name
from tsplat.io.provenance import get_utc_now
from tsplat.io.storage import Storage
from tsplat.io.timings import collect_timings, divide_timings, measure_phase
from tsplat.tree import Selection
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import ReportFraction, format_error
from tsplat_jobs.train.variants import SHUFFLED_LABELS
from tsplat_readers.detector_format import infer_completion
from tsplat_readers.learner import TrainingConfig
from tsplat_readers.metric import compute_validation_metric, has_both_labels
from tsplat_readers.models.pooling import PooledSelection
from tsplat_readers.registry import STANDARD_VARIANT, ScorerConfig
from tsplat_readers.scorer import Scorer, get_default_device, score_all
from tsplat_readers.serialization import pack_scorer, pack_tensors
from tsplat_readers.steps import select_threshold
from tsplat_readers.training.group import GroupMember, RunGroup
from tsplat_readers.training.optimization import Checkpoint
from tsplat_readers.training.pooled_memory import get_pooled_needs
from tsplat_readers.training.statistics import require_both_labels

logger = logging.getLogger(__name__)

_TRAIN_ACCURACY_ITEMS = 256


@dataclass(frozen=True, eq=False)
class Run:
    """One variant of a method on one cache, with its donor and seed if it has them."""

    settings: CacheSettings
    method: str
    variant: str
    scorer_config: ScorerConfig
    train: Cache | None = None
    val: Cache | None = None
    seed: int | None = None
    training: TrainingConfig | None = None
    grid_cache_id: str | None = None
    """For a run on a control's cache, the model's own cache that it is compared with."""
    solution_val: Cache | None = None
    """If `val` is a view of steps, the solutions themselves, on which the threshold is selected."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return asdict(self.scorer_config.fill_defaults()) | {"recipe": self.training and asdict(self.training)}

    @cached_property
    def id(self) -> str:
        subset_ids = [cache.subset.id for cache in (self.train, self.val) if cache]
        identity = [
            self.settings.model,
            self.settings.id,
            self.method,
            self.variant,
            self.config,
            self.seed,
            subset_ids,
        ]
        # Version 1 is implied, so that the ids of format 1 remain valid.
        if self.scorer_config.algorithm_version > 1:
            identity.append(self.scorer_config.algorithm_version)
        return compute_digest(*identity)

    @property
    def donor(self) -> str | None:
        return self.train.subset.dataset if self.train else None

    @property
    def reads_steps(self) -> bool:
        """Whether it trains on the steps of its donor's solutions, and scores steps."""
        return bool(self.train and self.train.is_step_view)

    def can_score(self, target: Cache) -> bool:
        """Return whether `target` has the steps or the samples that the run needs."""
        if self.reads_steps:
            return target.has_steps
        return bool(target.items[0].samples) or not self.scorer_config.needs_samples

    @property
    def checkpoint_path(self) -> str:
        return f"checkpoints/{self.id}.safetensors"

    @property
    def has_shuffled_labels(self) -> bool:
        return self.variant == SHUFFLED_LABELS

    def __str__(self) -> str:
        variant = "" if self.variant == STANDARD_VARIANT else f" ({self.variant})"
        seed = "" if self.seed is None else f", seed {self.seed}"
        return f"{self.method}{variant} on {self.donor}{seed}"

    def build_scorer(self) -> Scorer:
        """Return the untrained scorer, initialized from the run's seed."""
        return self.scorer_config.build(self.settings.n_layers, self.settings.width, self.seed)

    @cached_property
    def needs(self) -> Selection:
        """The tokens and layers that training reads."""
        return self.scorer_config.get_required_selection(self.settings.n_layers)

    @cached_property
    def pooled_needs(self) -> PooledSelection | None:
        """The pooled states that training keeps in memory if they fit the budget, or None if it reads token states."""
        selection = get_pooled_needs(self.scorer_config.build_for_planning(self.settings.n_layers))
        return selection and replace(selection, width=self.settings.width)

    @cached_property
    def trained_needs(self) -> Selection:
        """An estimate of the tokens and layers that the trained scorer reads."""
        return self.scorer_config.build_for_planning(self.settings.n_layers).estimate_trained_needs()

    def to_record(self) -> RunRecord:
        """Return the run's record, without the outcome of training."""
        subsets = [part for split in (self.train, self.val) if split for part in split.subset.parts]
        return RunRecord(
            run_id=self.id,
            model=self.settings.model,
            method=self.method,
            variant=self.variant,
            donor=self.donor,
            seed=self.seed,
            n_train=len(self.train or ()),
            n_val=len(self.val or ()),
            epochs=self.training.epochs if self.training else None,
            config=json.dumps(self.config),
            cache_id=self.settings.id,
            prompt=self.settings.to_row()["prompt"],
            model_revision=self.settings.model_revision,
            grid_cache_id=self.grid_cache_id or self.settings.id,
            donors=self.donor.split(MIXTURE_SEPARATOR) if self.donor else [],
            donor_versions=[f"{subset.dataset}/{subset.split}/{subset.version}" for subset in subsets],
            algorithm_version=self.scorer_config.algorithm_version,
        )


def train_runs(
    runs: Sequence[Run], train: Cache, val: Cache, context: JobContext, report_fraction: ReportFraction
) -> dict[str, float]:
    """Train a group of runs that share batches, each from its checkpoint if it has one, and publish their records.

    A run that fails gets a record with its error, and the others continue. An error in a shared read is raised.

    Returns:
        The group's seconds in each phase.
    """
    first_run, storage = runs[0], context.storage
    assert storage
    started_at, device = get_utc_now(), get_default_device()
    if first_run.has_shuffled_labels:
        train, val = _shuffle_labels(train), _shuffle_labels(val)

    members = {}
    for run in runs:
        try:
            scorer = run.build_scorer()
        except Exception as error:
            # A custom reader can raise any exception type.
            _publish_error(run, storage, error)
        else:
            members[run] = GroupMember(
                scorer, partial(load_checkpoint, run, storage), partial(_save_checkpoint, run, storage)
            )
    group = RunGroup(train, val, first_run.training or TrainingConfig(), first_run.seed or 0, device)
    train_accuracies = {}
    with collect_timings() as timings, measure_phase("compute"):
        group.train_members(list(members.values()), report_fraction)
        for run, member in members.items():
            if member.summary:
                with member.capture_error():
                    train_accuracies[run] = _measure_train_accuracy(member.scorer, train, device)

    for run, member in members.items():
        if member.summary and member.error is None:
            with member.capture_error():
                result_columns = asdict(member.summary)
                result_columns["history"] = json.dumps(member.summary.history)
                result_columns["train_accuracy"] = train_accuracies[run]
                result_columns["timings"] = divide_timings(timings, len(train_accuracies))
                result_columns["step_threshold"] = threshold = _select_step_threshold(run, member.scorer, device)
                result_columns |= _write_detector(run, member.scorer, train, threshold, context)
                Catalog(storage).publish([replace(run.to_record(), started_at=started_at, **result_columns)])
        if member.error is None:
            storage.delete([run.checkpoint_path])
        else:
            _publish_error(run, storage, member.error)
    return timings


def load_checkpoint(run: Run, storage: Storage) -> Checkpoint | None:
    """Return the state after the last finished epoch of an earlier attempt, or None if there is none."""
    if not storage.exists(run.checkpoint_path):
        return None
    return safetensors.torch.load(storage.read_bytes(run.checkpoint_path))


def _save_checkpoint(run: Run, storage: Storage, checkpoint: Checkpoint) -> None:
    storage.publish(run.checkpoint_path, pack_tensors(checkpoint))


def _publish_error(run: Run, storage: Storage, error: Exception) -> None:
    logger.debug("Training %s failed.", run, exc_info=error)
    Catalog(storage).publish([replace(run.to_record(), error=format_error(error))])


def _select_step_threshold(run: Run, scorer: Scorer, device: torch.device) -> float | None:
    if run.solution_val is None:
        return None
    require_both_labels(run.solution_val.items, "validation")
    (step_scores,) = score_all([scorer], run.solution_val.view_steps(labelled_only=False), device)
    return select_threshold(step_scores, run.solution_val.items)


def _write_detector(run: Run, scorer: Scorer, train: Cache, step_threshold: float | None, context: JobContext) -> Row:
    """Write the detector's files, and return the `path` and `files` columns of the run's record."""
    assert context.storage
    directory = f"detectors/{run.id}/{context.writer}-{make_unique_name()}"
    scorer_config, completion = run.scorer_config.fill_defaults(), infer_completion(train.items)
    files = pack_scorer(
        scorer, scorer_config, run.settings.to_row(), completion, train.has_shuffled_choices, step_threshold
    )
    context.storage.write_files({f"{directory}/{name}": data for name, data in files.items()})
    manifest = {name: (len(data), compute_crc32c(data)) for name, data in files.items()}
    return {"path": directory, "files": json.dumps(manifest)}


def _shuffle_labels(cache: Cache) -> Cache:
    items = [
        replace(
            item, labels=make_labels(int(compute_digest("shuffle", item.id), 16) % len(item.labels), len(item.labels))
        )
        for item in cache.items
    ]
    return replace(cache, subset=replace(cache.subset, items=items))


def sample_training_items(train: Cache) -> Cache | None:
    """Return the items that `train_accuracy` covers, or None if their candidates all have one label."""
    indices = np.argsort([item.id for item in train.items])[:_TRAIN_ACCURACY_ITEMS].tolist()
    items = [train.items[index] for index in indices]
    if not has_both_labels(items):
        return None
    return Cache(train.settings, replace(train.subset, items=items), [train.locations[index] for index in indices])


def _measure_train_accuracy(scorer: Scorer, train: Cache, device: torch.device) -> float | None:
    sample = sample_training_items(train)
    if sample is None:
        return None
    (scores,) = score_all([scorer], sample, device)
    return compute_validation_metric(scores, sample.items)
