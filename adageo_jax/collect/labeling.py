"""The expert's actions for an episode: the ground truth if it replays, or the path follower's."""

import dataclasses
import functools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from adageo_jax.collect.motion import convert_actions, is_replayable
from adageo_jax.collect.plan import DROPPED, FOLLOWED
from adageo_jax.core.actions import Action
from adageo_jax.data.episodes import Episode, GroundTruth
from adageo_jax.settings import Motion
from adageo_jax.sim.simulator import RolloutResult, Simulator, expert, run_episode

MAX_DRIFT = 0.25  # metres from the recorded location, after any forward move
MAX_GOAL_ERROR = 0.5  # metres from the goal, in addition to the follower's radius of one step
MOVES = (Action.MOVE_FORWARD, Action.TURN_LEFT, Action.TURN_RIGHT)


@dataclasses.dataclass(frozen=True)
class LabeledTrajectory:
    actions: tuple[Action, ...] = ()  # executed; empty if the episode is dropped
    labels: tuple[Action, ...] = ()
    note: str | None = None


NO_GOAL = LabeledTrajectory(note=DROPPED + "no goal")


@dataclasses.dataclass(frozen=True)
class ExpertLabeler:
    recorded_motion: Motion | None
    max_steps: int
    noise: float
    seed: int

    def label_episode(
        self, simulator: Simulator, episode: Episode, truth: GroundTruth | None
    ) -> LabeledTrajectory:
        if self.noise:
            return self._follow(simulator, episode, None)
        if truth is None or not truth.actions:
            return self._follow(simulator, episode, "no recorded actions")
        if self.recorded_motion is None or not is_replayable(truth):
            return self._follow(simulator, episode, "actions that do not match their locations")
        actions = convert_actions(truth.actions, self.recorded_motion, simulator.motion)
        if actions is None:
            return self._follow(simulator, episode, "no exact conversion to this step and turn")
        if len(actions) > self.max_steps:
            return self._follow(simulator, episode, "more recorded actions than max_steps")
        replayed = run_episode(simulator, episode, lambda *_: iter(actions), self.max_steps)
        if _measure_drift(replayed, truth) > MAX_DRIFT:
            return self._follow(simulator, episode, "a replay that drifts")
        return LabeledTrajectory(tuple(actions), tuple(actions))

    def _follow(
        self, simulator: Simulator, episode: Episode, reason: str | None
    ) -> LabeledTrajectory:
        if not episode.goals:
            return NO_GOAL
        labels: list[Action] = []
        agent = functools.partial(self._generate_noisy_actions, labels=labels)
        executed = run_episode(simulator, episode, agent, self.max_steps)
        if executed.forced_stop:
            return LabeledTrajectory(note=DROPPED + f"no arrival within max_steps={self.max_steps}")
        return label_if_arrived(simulator, episode, executed, labels, reason and FOLLOWED + reason)

    def _generate_noisy_actions(
        self, simulator: Simulator, episode: Episode, labels: list[Action]
    ) -> Iterator[Action]:
        """Yields the actions to execute, and appends the follower's to `labels`."""
        # Seeded by the route, so that its instructions share one trajectory in any worker.
        rng = random.Random(f"{self.seed} {episode.scene_id} {episode.start_position}")
        for label in expert(simulator, episode):
            labels.append(label)
            is_random = label != Action.STOP and rng.random() < self.noise
            yield rng.choice(MOVES) if is_random else label


def label_if_arrived(
    simulator: Simulator,
    episode: Episode,
    executed: RolloutResult,
    labels: Sequence[Action],
    note: str | None = None,
) -> LabeledTrajectory:
    """The follower also stops when there is no path. Such an episode is dropped."""
    assert episode.goals
    goal_error = simulator.geodesic_distance(executed.positions[-1], episode.goals[0].position)
    if goal_error > simulator.motion.forward + MAX_GOAL_ERROR:
        return LabeledTrajectory(note=DROPPED + "no way to the goal")
    return LabeledTrajectory(tuple(executed.actions), tuple(labels), note)


def _measure_drift(replayed: RolloutResult, truth: GroundTruth) -> float:
    """The maximum horizontal distance from `truth`. Heights differ between navigation meshes."""
    move_indices = np.flatnonzero(np.equal(replayed.actions, Action.MOVE_FORWARD))
    x, _, z = np.array(replayed.positions)[[0, *(move_indices + 1)]].T
    true_x, _, true_z = np.transpose(truth.locations)
    # The two trajectories may cover the same path with different step lengths.
    progress, true_progress = np.linspace(0, 1, len(x)), np.linspace(0, 1, len(true_x))
    error_x = x - np.interp(progress, true_progress, true_x)
    error_z = z - np.interp(progress, true_progress, true_z)
    return float(np.hypot(error_x, error_z).max())
