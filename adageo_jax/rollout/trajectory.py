"""One episode's rollout, and its record."""

from collections.abc import Callable
from typing import NamedTuple

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import RunError
from adageo_jax.data.episodes import Episode
from adageo_jax.rollout.agent import Prediction
from adageo_jax.rollout.controllers import Controller
from adageo_jax.rollout.task import Rollout, Slot
from adageo_jax.sim.simulator import EpisodeStepper, Frame, RolloutResult


class RolloutConfig(NamedTuple):
    max_steps: int
    force_stop: bool = True  # whether action `max_steps` is STOP if no earlier one was
    # Called with each frame after the policy has seen it. Frames are not kept otherwise.
    observe_frame: Callable[[Frame], None] | None = None


class Trajectory(NamedTuple):
    executed: RolloutResult
    predictions: list[Prediction]  # empty with no policy; a forced STOP has none
    labels: list[Action]  # empty if the controller gives none


def run_rollout(
    slot: Slot, episode: Episode, controller: Controller, config: RolloutConfig
) -> Rollout[Trajectory]:
    """The policy gets the instruction and the frames, and nothing else. Each is rendered once."""
    stepper = EpisodeStepper(slot.simulator, episode, config.max_steps, config.force_stop)
    if slot.agent:
        slot.agent.reset_slot(slot.slot_index, episode.instruction.instruction_text)
    predictions, labels = [], []
    while not stepper.is_done:
        if slot.stop.is_set():
            raise RunError("the run was stopped")
        prediction = None
        if slot.agent or config.observe_frame:
            frame = slot.simulator.render()
            if slot.agent:
                prediction = yield frame
                predictions.append(prediction)
            if config.observe_frame:
                config.observe_frame(frame)
        decision = controller(prediction)
        if decision.label is not None:
            labels.append(decision.label)
        stepper.apply_action(decision.action)
    return Trajectory(stepper.get_result(), predictions, labels)
