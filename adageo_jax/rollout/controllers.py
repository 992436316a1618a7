"""What selects the executed action: the policy, a script, or a mixture with the expert."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from adageo_jax.core.actions import Action
from adageo_jax.data.episodes import Episode
from adageo_jax.rollout.agent import Prediction
from adageo_jax.sim.simulator import Simulator, get_waypoints

DEFAULT_EXPERT_PROBABILITY = 0.5
WAYPOINT_RADIUS = 3.0  # metres; an agent that came this near a waypoint may skip it


class Decision(NamedTuple):
    action: Action  # executed
    label: Action | None = None  # the expert's


Controller = Callable[[Prediction | None], Decision]


def follow_policy(prediction: Prediction | None) -> Decision:
    assert prediction is not None
    return Decision(prediction.action)


def create_scripted_controller(actions: Iterable[Action]) -> Controller:
    """Ignores the policy, and stops when `actions` end."""
    remaining_actions = iter(actions)
    return lambda prediction: Decision(next(remaining_actions, Action.STOP))


def create_mixture_controller(
    labels: Iterator[Action], expert_probability: float, rng: random.Random
) -> Controller:
    """For DAgger: the expert labels every step, and only the expert ends the episode."""

    def select_action(prediction: Prediction | None) -> Decision:
        assert prediction is not None
        label = next(labels)
        use_expert = Action.STOP in (label, prediction.action) or rng.random() < expert_probability
        return Decision(label if use_expert else prediction.action, label)

    return select_action


def generate_recovery_actions(simulator: Simulator, episode: Episode) -> Iterator[Action]:
    """As `expert`, but it does not send the agent back to a waypoint that it has passed."""
    targets, measure_distance = get_waypoints(episode), simulator.geodesic_distance
    step_length = simulator.motion.forward
    for target, next_target in zip(targets, [*targets[1:], None], strict=False):
        min_distance = math.inf
        while (action := simulator.action_towards(target, step_length)) != Action.STOP:
            position = simulator.position
            distance = measure_distance(position, target)
            min_distance = min(min_distance, distance)
            is_leaving = distance > min_distance + step_length / 2
            if next_target and is_leaving and min_distance < WAYPOINT_RADIUS:
                remaining_distance = measure_distance(position, next_target)
                if remaining_distance < measure_distance(target, next_target):
                    break
            yield action
    yield Action.STOP
