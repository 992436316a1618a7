"""Runs tasks on batches of slots.

Each batch has a thread. With several batches on a device, one computes while the others render.
"""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from adageo_jax.core.errors import AdaGeoError, RunError, WorkerError
from adageo_jax.rollout.agent import BatchAgent
from adageo_jax.rollout.errors import FailedEpisodesError, StoppedWithBusyWorkers, get_stop_signal
from adageo_jax.rollout.scheduler import FifoScheduler, Scheduler
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.rollout.simulator_pool import SimulatorPool, ThreadedSimulatorPool
from adageo_jax.rollout.simulator_worker import AgentReply, RunContext, SimulatorWorker
from adageo_jax.rollout.task import Result, RolloutTask, TaskOutcome

logger = logging.getLogger(__name__)

MAX_FAILING_SCENES = 3  # with no success in between, the fault is the simulator's
STOP_TIMEOUT_SECONDS = 2.0  # after a stop signal, for the current step, which may be compiling


class RolloutBatch(NamedTuple):
    agent: BatchAgent | None  # None is one slot with no policy
    simulators: SimulatorFactory


def run_rollouts(
    batches: Sequence[RolloutBatch],
    scheduler: Scheduler[Result],
    save_result: Callable[[Result], None] = lambda result: None,
) -> Generator[TaskOutcome[Result], None, None]:
    """Yields each task's outcome as it ends. Closing the generator stops the rollouts.

    A failed task affects no other: `FailedEpisodesError` is raised after the last outcome.
    On a stop signal, `save_result` gets the results that were complete but not yet yielded.
    """
    # Each thread puts its outcomes, then any error that ended it, and then None.
    messages = queue.SimpleQueue[TaskOutcome[Result] | BaseException | None]()
    context = RunContext(scheduler, messages.put, threading.Event(), Counter())
    threads = [_BatchThread(batch, context, messages.put) for batch in batches]
    try:
        for thread in threads:
            thread.start()
        yield from _receive_outcomes(messages, len(threads))
    finally:
        context.stop.set()
        signal_number = get_stop_signal()
        while signal_number and not messages.empty():
            message = messages.get()
            if isinstance(message, TaskOutcome) and not isinstance(message.result, AdaGeoError):
                save_result(message.result)
        if not _join_threads(threads, STOP_TIMEOUT_SECONDS if signal_number else math.inf):
            raise StoppedWithBusyWorkers(signal_number)


def run_rollouts_in_order(
    batches: Sequence[RolloutBatch], tasks: Sequence[RolloutTask[Result]]
) -> Generator[Result | AdaGeoError, None, None]:
    """As `run_rollouts`, but yields the results in the order of `tasks`."""
    results: dict[RolloutTask[Result], Result | AdaGeoError] = {}
    next_index = 0
    with contextlib.closing(run_rollouts(batches, FifoScheduler(tasks))) as outcomes:
        for task, result in outcomes:
            results[task] = result
            while next_index < len(tasks) and tasks[next_index] in results:
                yield results.pop(tasks[next_index])
                next_index += 1


def _receive_outcomes(
    messages: queue.SimpleQueue[TaskOutcome[Result] | BaseException | None], thread_count: int
) -> Generator[TaskOutcome[Result], None, None]:
    errors: list[AdaGeoError] = []
    failing_scenes: set[str] = set()
    for _ in range(thread_count):
        while (message := messages.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            if isinstance(message.result, AdaGeoError):
                logger.warning("failed: %s", message.result)
                errors.append(message.result)
                if isinstance(message.result, WorkerError):
                    failing_scenes.add(message.task.episode.scene_id)
            else:
                failing_scenes.clear()
            if len(failing_scenes) == MAX_FAILING_SCENES:
                raise RunError(str(FailedEpisodesError(errors)))
            yield message
    if errors:
        raise FailedEpisodesError(errors)


class _BatchThread(threading.Thread):
    def __init__(
        self,
        batch: RolloutBatch,
        context: RunContext[Any],
        report_end: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__(daemon=True)
        self._batch, self._stop_event, self._report_end = batch, context.stop, report_end
        self._is_predicting = False
        self.workers = [
            SimulatorWorker(context, batch.simulators, batch.agent, slot_index)
            for slot_index in range(batch.agent.batch_size if batch.agent else 1)
        ]

    @property
    def is_only_opening(self) -> bool:
        return not self._is_predicting and any(worker.is_opening for worker in self.workers)

    def run(self) -> None:
        use_threads = self._batch.simulators.use_threads and len(self.workers) > 1
        pool_class = ThreadedSimulatorPool if use_threads else SimulatorPool
        try:
            with contextlib.closing(pool_class(self.workers)) as pool:
                self._step_until_done(pool)
        except BaseException as error:
            self._report_end(error)
        finally:
            self._report_end(None)

    def _step_until_done(self, pool: SimulatorPool) -> None:
        agent, slot_indices = self._batch.agent, range(len(self.workers))
        replies: dict[int, AgentReply] = dict.fromkeys(slot_indices)
        while (frames := pool.advance(replies)) and not self._stop_event.is_set():
            assert agent is not None, "a rollout yielded a frame, but the batch has no agent"
            self._is_predicting = True
            predictions = agent.predict_actions([frames.get(index) for index in slot_indices])
            self._is_predicting = False
            replies = {index: predictions[index] for index in frames}


def _join_threads(threads: Sequence[_BatchThread], timeout_seconds: float) -> bool:
    """Returns False on timeout. A simulator that is still starting ends with this process."""
    deadline = time.monotonic() + timeout_seconds
    while running := [thread for thread in threads if thread.is_alive()]:
        if time.monotonic() > deadline:
            return False
        for thread in running:
            for worker in thread.workers:
                worker.interrupt()
            thread.join(0.1 / len(running))
        threads = [thread for thread in running if not thread.is_only_opening]
    return True
