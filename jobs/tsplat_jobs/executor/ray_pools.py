"""Runs worker pools on Ray actors, which take their inputs from a queue in the driver."""

import logging
from collections import Counter, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tsplat.errors import TsplatError
from tsplat_jobs.executor.context import JobContext
from tsplat_jobs.executor.interface import Executor, PoolResult, WorkerPool, format_error
from tsplat_jobs.executor.node_resources import Resources
from tsplat_jobs.executor.ray_calls import CallEvent, CallFailure, receive_event
from tsplat_jobs.executor.ray_worker import PoolActor, ResultEvent

logger = logging.getLogger(__name__)

_MAX_FAILURES_PER_SLOT = 4
"""Abort after this many consecutive actor failures for each slot of a pool."""


@dataclass(frozen=True)
class ActorOptions:
    """The settings that are fixed when an actor starts."""

    resources: Resources
    concurrency: int

    def start_actor(self, ray: Any, module_names: Sequence[str] = ()) -> Any:
        """Return the handle of a new `PoolActor`, which first imports `module_names`."""
        return (
            ray.remote(PoolActor)
            .options(
                num_cpus=self.resources.reserved_cpus, num_gpus=self.resources.gpus, max_concurrency=self.concurrency
            )
            .remote(module_names)
        )


def kill_prestarted_actors(ray: Any, actors: dict[ActorOptions, Any]) -> None:
    """Kill and remove each of `actors`, to release its resources."""
    while actors:
        ray.kill(actors.popitem()[1])


@dataclass
class _PoolState:
    pool: WorkerPool
    queue: deque[int]
    """The indices of the inputs that are not assigned to an actor."""
    loading_actors: set[Any] = field(default_factory=set)
    input_counts: Counter[Any] = field(default_factory=Counter)
    """The number of inputs assigned to each loaded actor."""
    failure_count: int = 0

    @property
    def actor_count(self) -> int:
        return len(self.loading_actors) + len(self.input_counts)


@dataclass(frozen=True)
class _Call:
    state: _PoolState
    actor: Any
    input_index: int | None
    """None while the actor loads."""


class PoolScheduler:
    """Starts each pool as soon as the previous one has dispatched its last input."""

    def __init__(
        self, ray: Any, executor: Executor, context: JobContext, prestarted_actors: dict[ActorOptions, Any]
    ) -> None:
        self._ray, self._executor, self._context = ray, executor, context
        self._prestarted_actors = prestarted_actors
        self._calls: dict[Any, _Call] = {}

    def run_pools(self, pools: Sequence[WorkerPool]) -> Generator[list[PoolResult]]:
        states = [_PoolState(pool, deque(range(len(pool.inputs)))) for pool in pools]
        try:
            while self._calls or any(state.queue for state in states):
                active_state = next((state for state in states if state.queue), None)
                if active_state:
                    self._start_actors(active_state)
                call_and_event = receive_event(self._calls, self._executor.log_warning_once)
                results = self._handle_event(*call_and_event) if call_and_event else []
                for state in states:
                    self._dispatch_inputs(state)
                yield results
                if active_state and not call_and_event and not active_state.input_counts:
                    self._executor.require_capacity(
                        active_state.pool.placement.resources, f"An actor for {active_state.pool.name}"
                    )
        finally:
            for state in states:
                for actor in [*state.loading_actors, *state.input_counts]:
                    self._stop_actor(state, actor)

    def _start_actors(self, state: _PoolState) -> None:
        pool, resources = state.pool, state.pool.placement.resources
        while state.actor_count < pool.placement.worker_count and len(state.loading_actors) < len(state.queue):
            options = ActorOptions(resources, pool.concurrency)
            actor = self._prestarted_actors.pop(options, None) or options.start_actor(self._ray)
            kill_prestarted_actors(self._ray, self._prestarted_actors)
            state.loading_actors.add(actor)
            self._calls[actor.load.remote(pool.create_worker, self._context, resources)] = _Call(state, actor, None)

    def _dispatch_inputs(self, state: _PoolState) -> None:
        for actor in sorted(state.input_counts, key=state.input_counts.__getitem__):
            while state.queue:
                # With fewer queued inputs than actors, dispatch only to idle actors.
                max_input_count = state.pool.concurrency if len(state.queue) >= state.actor_count else 1
                if state.input_counts[actor] >= max_input_count:
                    break
                index = state.queue.popleft()
                self._calls[actor.process_input.remote(state.pool.inputs[index])] = _Call(state, actor, index)
                state.input_counts[actor] += 1
        if not state.queue:
            idle_actors = [actor for actor, input_count in state.input_counts.items() if not input_count]
            for actor in [*state.loading_actors, *idle_actors]:
                self._stop_actor(state, actor)

    def _handle_event(self, ray_call: Any, event: CallEvent) -> list[PoolResult]:
        call = self._calls[ray_call]
        if isinstance(event, CallFailure):
            self._handle_failure(call, event)
        if not isinstance(event, ResultEvent):
            return []
        del self._calls[ray_call]
        if call.input_index is None:
            call.state.loading_actors.remove(call.actor)
            call.state.input_counts[call.actor] = 0
            return []
        call.state.input_counts[call.actor] -= 1
        call.state.failure_count = 0
        return [PoolResult(call.state.pool, call.input_index, event.value, event.node_id, event.gpu_ids)]

    def _handle_failure(self, call: _Call, failure: CallFailure) -> None:
        pool, cause = call.state.pool, format_error(failure.error)
        if not failure.is_worker_lost:
            raise TsplatError(f"The workers for {pool.name} stopped: {cause}") from failure.error
        call.state.failure_count += 1
        if call.state.failure_count >= _MAX_FAILURES_PER_SLOT * pool.placement.worker_count:
            raise TsplatError(f"The actors for {pool.name} failed repeatedly: {cause}") from failure.error
        logger.warning("Lost an actor for %s; its inputs return to the queue.", pool.name)
        self._stop_actor(call.state, call.actor)

    def _stop_actor(self, state: _PoolState, actor: Any) -> None:
        self._ray.kill(actor)
        state.loading_actors.discard(actor)
        state.input_counts.pop(actor, None)
        for ray_call, call in list(self._calls.items()):
            if call.actor is actor:
                del self._calls[ray_call]
                if call.input_index is not None:
                    state.queue.appendleft(call.input_index)
