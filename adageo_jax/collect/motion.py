"""Infers the motion of a ground-truth file's actions, and converts them to another motion."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from adageo_jax.core.actions import Action, get_turn_direction
from adageo_jax.data.episodes import Episode, GroundTruth
from adageo_jax.settings import Motion

CANDIDATE_TURNS = np.arange(0.5, 180.5, 0.5)  # degrees
MAX_SAMPLED_MOVES = 5000


def infer_motion(episodes: Sequence[Episode], truths: Mapping[str, GroundTruth]) -> Motion | None:
    """The step and turn under which dead reckoning gives most of the recorded moves, if any."""
    moves: list[tuple[float, float, int]] = []
    for episode in episodes:
        truth = truths.get(episode.episode_id)
        if len(moves) < MAX_SAMPLED_MOVES and truth and is_replayable(truth):
            moves += _extract_moves(episode, truth)
    lengths, headings, turns = np.reshape(moves, (-1, 3)).T
    turn_mask = turns != 0
    if not turn_mask.any():
        return None
    errors = (headings[turn_mask] - CANDIDATE_TURNS[:, None] * turns[turn_mask] + 180) % 360 - 180
    match_fractions = (abs(errors) < 0.2).mean(axis=1)  # the other moves slid along a wall
    forward = round(float(np.median(lengths)), 3)
    if match_fractions.max() < 0.5 or not forward:
        return None
    return Motion(forward=forward, turn=CANDIDATE_TURNS[match_fractions.argmax()])


def is_replayable(truth: GroundTruth) -> bool:
    """Whether it has actions, no STOP but the last, and a location for each forward move."""
    return (
        bool(truth.actions)
        and Action.STOP not in truth.actions[:-1]
        and truth.actions.count(Action.MOVE_FORWARD) == len(truth.locations) - 1
    )


def convert_actions(
    actions: Sequence[Action], source: Motion, target: Motion
) -> list[Action] | None:
    """The same trajectory in the steps and turns of `target`, or None if that is not exact."""
    converted = []
    for action, run in itertools.groupby(action for action in actions if action != Action.STOP):
        is_move = action == Action.MOVE_FORWARD
        ratio = source.forward / target.forward if is_move else source.turn / target.turn
        count = len(list(run)) * ratio
        if not math.isclose(count, round(count), rel_tol=1e-3):
            return None
        converted += [action] * round(count)
    return [*converted, Action.STOP]


def _extract_moves(episode: Episode, truth: GroundTruth) -> list[tuple[float, float, int]]:
    """For each forward move: metres, degrees left of the start's heading, and net left turns."""
    signs = map(get_turn_direction, truth.actions)
    actions_with_turns = zip(truth.actions, itertools.accumulate(signs), strict=True)
    turns = [net for action, net in actions_with_turns if action == Action.MOVE_FORWARD]
    x, _, z = np.diff(truth.locations, axis=0).T
    headings = np.degrees(np.arctan2(-x, -z) - episode.start_yaw)
    return list(zip(np.hypot(x, z), headings, turns, strict=True))
