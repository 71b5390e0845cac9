"""Trains a group of runs from one stream of batches. Each run's result is independent of the other runs."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tsplat.cache.batch import Batch, BatchSource
from tsplat_readers.learner import Learner, Step, TrainingConfig
from tsplat_readers.metric import compute_validation_metric
from tsplat_readers.scorer import MAX_BATCH_ITEMS, Scorer, TrainingSummary, map_parallel
from tsplat_readers.training.loader import BatchLoader, BatchRequest, shuffle_into_steps
from tsplat_readers.training.optimization import Checkpoint, Optimization
from tsplat_readers.training.pooled_memory import get_pooled_needs
from tsplat_readers.training.random_state import RandomStates


@dataclass(eq=False)
class GroupMember:
    """One run of a group. Training sets either `summary` or `error`."""

    scorer: Scorer
    load_checkpoint: Callable[[], Checkpoint | None] = lambda: None
    save_checkpoint: Callable[[Checkpoint], object] = lambda checkpoint: None
    """Called after each epoch."""
    summary: TrainingSummary | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Store the first exception from the block in `error`, so that the other runs continue."""
        try:
            yield
        except Exception as error:
            # A user's reader can raise any exception type.
            self.error = self.error or error


@dataclass(eq=False)
class _LearnerRun:
    member: GroupMember
    optimization: Optimization
    is_stochastic: bool | None = None
    """Whether its batches draw from torch's global generators. None until a batch of the current pass finishes."""

    @property
    def request(self) -> BatchRequest:
        learner = self.optimization.learner
        return BatchRequest(learner.needs, is_read_only=learner.is_pure, pooled_selection=get_pooled_needs(learner))


class RunGroup:
    """Runs that have the same training and validation items, training configuration and seed."""

    def __init__(
        self, train: BatchSource, val: BatchSource, config: TrainingConfig, seed: int, device: torch.device
    ) -> None:
        self._train = train
        self._val = val
        self._config = config
        self._seed = seed
        self._device = device
        self._random_states = RandomStates(device)

    def train_members(
        self, members: Sequence[GroupMember], report_fraction: Callable[[float], None] = lambda fraction: None
    ) -> None:
        """Train and calibrate each member's scorer in place, and leave it in evaluation mode on the device.

        Learners share each epoch's batches, and keep their best epoch. Any other scorer runs its own `fit`. A run's
        exception is stored in its `error`; only an error in a shared read is raised. Torch's global random state is
        the same afterwards.
        """
        with closing(self._random_states):
            runs = []
            for member in members:
                self._random_states.set_seed(member, self._seed)
                with member.capture_error():
                    if isinstance(member.scorer, Learner):
                        runs.append(self._start_run(member, member.scorer))
                    else:
                        self._fit_scorer(member, report_fraction)
            for epoch in range(self._config.epochs):
                # A resumed run joins at its first unfinished epoch.
                if epoch_runs := [run for run in _list_active_runs(runs) if len(run.optimization.history) == epoch]:
                    self._train_epoch(epoch_runs, epoch, report_fraction)
                    self._end_epoch(_list_active_runs(epoch_runs))
            for run in _list_active_runs(runs):
                with self._enter_member(run.member):
                    self._calibrate_scorer(run.member, run.optimization.restore_best_epoch())

    @contextmanager
    def _enter_member(self, member: GroupMember) -> Iterator[None]:
        """Run the block with the member's random state, and capture its error."""
        self._random_states.set_owner(member)
        with member.capture_error():
            yield

    def _start_run(self, member: GroupMember, learner: Learner) -> _LearnerRun:
        optimization = Optimization(learner, self._config, self._device)
        if checkpoint := member.load_checkpoint():
            optimization.load_checkpoint(checkpoint)
        return _LearnerRun(member, optimization)

    def _fit_scorer(self, member: GroupMember, report_fraction: Callable[[float], None]) -> None:
        completed_fraction = 0.0
        for fraction in member.scorer.fit(self._train, self._val, self._device):
            completed_fraction += fraction
            report_fraction(completed_fraction)
        self._calibrate_scorer(member, member.scorer.summarize_fit())

    def _calibrate_scorer(self, member: GroupMember, summary: TrainingSummary) -> None:
        member.scorer.to(self._device).eval().calibrate(self._val, self._device)
        member.summary = summary

    def _train_epoch(self, runs: Sequence[_LearnerRun], epoch: int, report_fraction: Callable[[float], None]) -> None:
        rng = np.random.default_rng([self._seed, epoch])
        step_indices = shuffle_into_steps(self._train.items, self._config.step_items, rng)
        step_count = len(step_indices)
        torch_seed = int(rng.integers(2**63))
        rngs = {run: copy.deepcopy(rng) for run in runs}
        for run in runs:
            self._random_states.set_seed(run.member, torch_seed)
            run.optimization.learner.train()
            run.is_stochastic = None

        requests = [run.request for run in runs]
        with closing(BatchLoader(self._train, step_indices, requests, self._device, self._config.step_items)) as loader:
            for step_index, indices in enumerate(step_indices):
                global_step_index = epoch * step_count + step_index
                steps = {
                    run: Step(self._train, indices, global_step_index, self._config, rngs[run], self._device)
                    for run in _list_active_runs(runs)
                }
                if not steps:
                    return
                batches = ((runs[index], batch) for index, batch in loader.load_segment(step_index))
                self._train_step(steps, batches, step_count)
                report_fraction((global_step_index + 1) / (self._config.epochs * step_count))

    def _train_step(
        self, steps: dict[_LearnerRun, Step], batches: Iterable[tuple[_LearnerRun, Batch]], steps_per_epoch: int
    ) -> None:
        def compute_gradients(run: _LearnerRun, batch: Batch) -> Any:
            return run.optimization.compute_gradients(steps[run], batch)

        for run, step in steps.items():
            with self._enter_member(run.member):
                run.optimization.begin_step(step)
        for run, gradients in self._map_batches(compute_gradients, batches):
            with run.member.capture_error():
                run.optimization.accumulate_gradients(gradients)
        for run in _list_active_runs(steps):
            with self._enter_member(run.member):
                run.optimization.end_step(steps[run], steps_per_epoch)

    def _end_epoch(self, runs: Sequence[_LearnerRun]) -> None:
        """Score the validation split with every run in one read, and save the checkpoints."""
        if not runs:
            return

        @torch.no_grad()
        def score_batch(run: _LearnerRun, batch: Batch) -> np.ndarray:
            return run.optimization.learner.explain(batch)["score"].cpu().numpy()

        for run in runs:
            run.optimization.learner.eval()
            run.is_stochastic = None
        scores: dict[_LearnerRun, list[np.ndarray]] = {run: [] for run in runs}
        segments = [range(len(self._val.items))]
        requests = [run.request for run in runs]
        with closing(BatchLoader(self._val, segments, requests, self._device, MAX_BATCH_ITEMS)) as loader:
            batches = ((runs[index], batch) for index, batch in loader.load_segment(0))
            for run, batch_scores in self._map_batches(score_batch, batches):
                scores[run].append(batch_scores)
        for run in _list_active_runs(runs):
            with run.member.capture_error():
                val_accuracy = compute_validation_metric(np.concatenate(scores[run], dtype=float), self._val.items)
                run.optimization.end_epoch(len(self._train.items), val_accuracy)
                run.member.save_checkpoint(run.optimization.create_checkpoint())

    def _map_batches[Result](
        self, function: Callable[[_LearnerRun, Batch], Result], batches: Iterable[tuple[_LearnerRun, Batch]]
    ) -> Iterator[tuple[_LearnerRun, Result]]:
        """Apply `function` on several threads, and yield in order the results of the runs that have not failed."""

        def process_batch(task: tuple[_LearnerRun, Batch, threading.Event]) -> tuple[_LearnerRun, Any]:
            run, batch, completion_event = task
            result = None
            try:
                with run.member.capture_error(), self._detect_random_draws(run):
                    result = function(run, batch)
            finally:
                completion_event.set()
            return run, result

        for run, result in map_parallel(process_batch, self._schedule_batches(batches), self._device):
            if run.member.error is None:
                yield run, result

    def _schedule_batches(
        self, batches: Iterable[tuple[_LearnerRun, Batch]]
    ) -> Iterator[tuple[_LearnerRun, Batch, threading.Event]]:
        """Yield each batch once it may start, with an event to set when it finishes.

        All threads share the global generators. A run that may draw from them therefore waits for earlier batches
        before its state is installed, and a run that does draw processes one batch at a time.
        """
        in_flight_events: list[threading.Event] = []
        for run, batch in batches:
            if run.member.error is not None:
                continue
            can_overlap = self._random_states.owner is run.member and run.is_stochastic is False
            if not (run.optimization.learner.is_pure or can_overlap):
                while in_flight_events:
                    in_flight_events.pop().wait()
                self._random_states.set_owner(run.member)
            in_flight_events.append(threading.Event())
            yield run, batch, in_flight_events[-1]

    @contextmanager
    def _detect_random_draws(self, run: _LearnerRun) -> Iterator[None]:
        """Set `run.is_stochastic` according to whether the block advances the global generators."""
        if run.optimization.learner.is_pure or run.is_stochastic:
            yield
            return
        initial_state = self._random_states.get_state()
        yield
        is_unchanged = all(map(torch.equal, initial_state, self._random_states.get_state()))
        run.is_stochastic = run.is_stochastic or not is_unchanged


def _list_active_runs(runs: Iterable[_LearnerRun]) -> list[_LearnerRun]:
    return [run for run in runs if run.member.error is None]
