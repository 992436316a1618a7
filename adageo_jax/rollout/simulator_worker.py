"""One slot's simulator, which runs task after task and is replaced if it dies."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Generic, NamedTuple

from adageo_jax.core.errors import AdaGeoError, RunError, WorkerError
from adageo_jax.rollout.agent import BatchAgent, Prediction
from adageo_jax.rollout.scheduler import Scheduler
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.rollout.task import Result, Rollout, RolloutTask, Slot, TaskOutcome
from adageo_jax.sim.simulator import Frame, Simulator

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3  # of a task, each with a new simulator
MAX_SCENE_FAILURES = 3  # consecutive failed tasks, after which a scene's other tasks are skipped
AgentReply = Prediction | AdaGeoError | None  # None starts a worker


class RunContext(NamedTuple, Generic[Result]):
    """What all the workers of a run share."""

    scheduler: Scheduler[Result]
    report_outcome: Callable[[TaskOutcome[Result]], None]
    stop: threading.Event
    scene_failure_counts: Counter[str]


class SimulatorWorker(Generic[Result]):
    def __init__(
        self,
        context: RunContext[Result],
        simulators: SimulatorFactory,
        agent: BatchAgent | None,
        slot_index: int,
    ) -> None:
        self._context, self._simulators = context, simulators
        self._agent, self._slot_index = agent, slot_index
        self._simulator: Simulator | None = None
        self.is_opening = False  # there is then no simulator to interrupt
        self._rollouts = self._run_tasks()

    def advance(self, reply: AgentReply) -> Frame | None:
        """Runs until the agent must see a frame, and returns it. None when no task remains."""
        try:
            if reply is None:
                return next(self._rollouts)
            if isinstance(reply, AdaGeoError):
                return self._rollouts.throw(reply)
            return self._rollouts.send(reply)
        except StopIteration:
            return None

    def interrupt(self) -> None:
        """The only method that another thread may call."""
        if simulator := self._simulator:
            simulator.interrupt()

    def close(self) -> None:
        self._rollouts.close()

    def _run_tasks(self) -> Rollout[None]:
        context, scene = self._context, None
        try:
            while not context.stop.is_set() and (task := context.scheduler.take_task(scene)):
                try:
                    result: Result | AdaGeoError = yield from self._run_with_retries(task)
                except AdaGeoError as error:
                    if self._simulator is None and not isinstance(error, WorkerError):
                        raise  # no simulator can be opened, so every task would fail
                    result = type(error)(f"episode {task.episode.episode_id}: {error}")
                context.report_outcome(TaskOutcome(task, result))
                scene = task.episode.scene_id
            if self._simulator and not context.stop.is_set():
                simulator, self._simulator = self._simulator, None
                self._simulators.release(simulator)
        finally:
            self._close_simulator()

    def _run_with_retries(self, task: RolloutTask[Result]) -> Rollout[Result]:
        attempt_count, stop, scene = 0, self._context.stop, task.episode.scene_id
        failure_counts = self._context.scene_failure_counts
        if failure_counts[scene] >= MAX_SCENE_FAILURES:
            raise WorkerError(f"skipped, since the simulator fails repeatedly in scene {scene}")
        while True:
            try:
                slot = Slot(self._get_simulator(), self._agent, self._slot_index, stop)
                result = yield from task.start_rollout(slot)
                failure_counts[scene] = 0
                return result
            except WorkerError as error:
                self._close_simulator()
                attempt_count += 1
                if attempt_count == MAX_ATTEMPTS or stop.is_set():
                    failure_counts[scene] += 1
                    raise
                cause = f"episode {task.episode.episode_id}: {error}"
                logger.warning("attempt %d of %d failed: %s", attempt_count, MAX_ATTEMPTS, cause)
            except (AdaGeoError, OSError):  # an OSError, such as a full disk, ends the run
                raise
            except Exception as error:
                logger.exception("episode %s raised an unexpected error", task.episode.episode_id)
                raise RunError(repr(error)) from error

    def _get_simulator(self) -> Simulator:
        if self._simulator is None:
            self.is_opening = True
            try:
                self._simulator = self._simulators.acquire()
            finally:
                self.is_opening = False
        return self._simulator

    def _close_simulator(self) -> None:
        simulator, self._simulator = self._simulator, None
        if simulator:
            simulator.close()
