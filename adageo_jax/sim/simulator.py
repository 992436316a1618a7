"""The interface of every simulator, and the episode loop."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import UInt8

from adageo_jax.core.actions import Action
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data.episodes import Episode, Point
from adageo_jax.settings import Camera, Motion

Frame = UInt8[np.ndarray, "height width 3"]


class Body(FrozenSchema):
    """The agent's collision shape in metres, with Habitat's defaults."""

    height: float = 1.5
    radius: float = 0.1
    slides: bool = True  # if true, the agent slides along obstacles instead of stopping


DEFAULT_BODY = Body()


class Simulator(abc.ABC):
    """Simulates one agent in one scene at a time. Only `render` produces a frame."""

    def __init__(
        self, scenes: Path, camera: Camera, motion: Motion, body: Body = DEFAULT_BODY
    ) -> None:
        self.scenes, self.camera, self.motion, self.body = scenes, camera, motion, body
        self.versions: dict[str, str] = {}  # versions of the simulator's external packages

    @abc.abstractmethod
    def reset(self, episode: Episode) -> None:
        """Moves the agent to the start pose of `episode`, and loads its scene if needed."""

    @abc.abstractmethod
    def step(self, action: Action) -> None:
        """Moves the agent. STOP does nothing."""

    @property
    @abc.abstractmethod
    def position(self) -> Point:
        """The agent's position at floor level."""

    @abc.abstractmethod
    def render(self) -> Frame:
        """The camera's current frame."""

    @abc.abstractmethod
    def geodesic_distance(self, start: Point, end: Point) -> float:
        """The shortest path's length in metres; infinite if `end` is unreachable."""

    @abc.abstractmethod
    def action_towards(self, target: Point, radius: float) -> Action:
        """The next action of a shortest path. STOP within `radius`, or if there is no path."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the scene and ends any worker."""

    def interrupt(self) -> None:  # noqa: B027
        """Makes a call that is blocked on a worker process fail. Called from another thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


# Yields an episode's actions one at a time; each is executed before the next is requested.
Agent = Callable[[Simulator, Episode], Iterator[Action]]


@dataclasses.dataclass(frozen=True)
class RolloutResult:
    actions: list[Action]  # ends with its only STOP, unless `max_steps` was reached
    positions: list[Point]  # before each action, and after the last if it was not STOP
    forced_stop: bool

    @property
    def stopped(self) -> bool:
        return self.actions[-1:] == [Action.STOP]

    @property
    def path(self) -> list[Point]:
        """`positions` without consecutive duplicates, which turns produce."""
        return [position for position, _ in itertools.groupby(self.positions)]


class EpisodeStepper:
    """Steps through one episode. With `force_stop`, action number `max_steps` is forced to STOP."""

    def __init__(
        self, simulator: Simulator, episode: Episode, max_steps: int, force_stop: bool = True
    ) -> None:
        simulator.reset(episode)
        self._simulator, self._force_stop = simulator, force_stop
        self._max_action_count = max_steps - force_stop
        self._actions, self._positions = list[Action](), [simulator.position]
        self._has_stopped = False

    @property
    def is_done(self) -> bool:
        return self._has_stopped or len(self._actions) == self._max_action_count

    def apply_action(self, action: Action) -> None:
        self._actions.append(action)
        self._has_stopped = action == Action.STOP
        if not self._has_stopped:
            self._simulator.step(action)
            self._positions.append(self._simulator.position)

    def get_result(self) -> RolloutResult:
        if self._force_stop and not self._has_stopped:
            return RolloutResult([*self._actions, Action.STOP], self._positions, forced_stop=True)
        return RolloutResult(self._actions, self._positions, forced_stop=False)


def run_episode(
    simulator: Simulator, episode: Episode, agent: Agent, max_steps: int, force_stop: bool = True
) -> RolloutResult:
    """Runs `agent` on `episode`. An exhausted action iterator counts as STOP."""
    stepper = EpisodeStepper(simulator, episode, max_steps, force_stop)
    actions = agent(simulator, episode)
    while not stepper.is_done:
        stepper.apply_action(next(actions, Action.STOP))
    return stepper.get_result()


def expert(simulator: Simulator, episode: Episode) -> Iterator[Action]:
    """Yields the actions that follow the reference path, to within one step of each waypoint."""
    for target in get_waypoints(episode):
        while (action := simulator.action_towards(target, simulator.motion.forward)) != Action.STOP:
            yield action
    yield Action.STOP


def get_waypoints(episode: Episode) -> list[Point]:
    goals = [goal.position for goal in episode.goals or ()]
    return [*(episode.reference_path or ()), *goals[:1]]
