"""A unit of work for one slot.

A rollout is a generator: it yields each frame that the policy must see, and receives the
prediction. One thread can therefore advance a whole batch of episodes.
"""

import dataclasses
import threading
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

from adageo_jax.core.errors import AdaGeoError
from adageo_jax.data.episodes import Episode
from adageo_jax.rollout.agent import BatchAgent, Prediction
from adageo_jax.sim.simulator import Frame, Simulator

Result = TypeVar("Result")
Rollout = Generator[Frame, Prediction, Result]


class Slot(NamedTuple):
    simulator: Simulator
    agent: BatchAgent | None  # None if only the expert acts
    slot_index: int
    stop: threading.Event  # set when the run is ending


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutTask(Generic[Result]):
    episode: Episode  # gives the scene, and the id for error messages
    start_rollout: Callable[[Slot], Rollout[Result]]  # called again if the simulator dies


class TaskOutcome(NamedTuple, Generic[Result]):
    task: RolloutTask[Result]
    result: Result | AdaGeoError
