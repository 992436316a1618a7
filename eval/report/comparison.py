"""Compares a run with the first run, on their common episodes."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from adageo_jax.core.actions import Action
from adageo_jax.eval.report.intervals import compute_bootstrap_interval
from adageo_jax.eval.report.rows import EpisodeSummary
from adageo_jax.eval.report.summary import METRICS, get_route_key
from adageo_jax.settings import Motion

EpisodePair = tuple[EpisodeSummary, EpisodeSummary]  # the first run's, then the other's


def compare_runs(
    first: Sequence[EpisodeSummary],
    other: Sequence[EpisodeSummary],
    first_motion: Motion | None,
    other_motion: Motion | None,
) -> tuple[dict[str, Any], list[str]]:
    """Returns the comparison, and the ids of the episodes that it covers."""
    pairs, notes = _match_episodes(first, other)
    action_pairs = [pair for pair in pairs if pair[0].choices and pair[1].choices]
    if action_pairs and first_motion and other_motion and first_motion != other_motion:
        action_pairs = []
        notes.append(
            f"Actions are not compared, because the motions differ: {first_motion.forward:g} m "
            f"and {first_motion.turn:g}° in the first run, {other_motion.forward:g} m and "
            f"{other_motion.turn:g}° in this one."
        )
    outcomes = [(before.scores.success, after.scores.success) for before, after in pairs]
    first_differences = itertools.starmap(_find_first_difference, action_pairs)
    comparison = {
        "episodes": len(pairs),
        "differences": {name: _compute_difference(name, pairs) for name in METRICS},
        "gained": outcomes.count((0, 1)),
        "lost": outcomes.count((1, 0)),
        "with_actions": len(action_pairs),
        "first_differences": list(filter(None, first_differences)),
        "notes": notes,
    }
    return comparison, [episode.id for episode, _ in pairs]


def _match_episodes(
    first: Sequence[EpisodeSummary], other: Sequence[EpisodeSummary]
) -> tuple[list[EpisodePair], list[str]]:
    """Returns pairs and notes. Ids repeat across splits, so an equal id does not imply a pair."""
    first_by_id = {episode.id: episode for episode in first}
    common_episodes = sorted(episode for episode in other if episode.id in first_by_id)
    id_pairs = [(first_by_id[episode.id], episode) for episode in common_episodes]
    matches = [_is_same_task(*pair) for pair in id_pairs]
    if matches and all(match is None for match in matches):
        cause = "One log has no scenes or instructions to check"
        if len(id_pairs) == len(first) == len(other):
            return id_pairs, [f"{cause}. Both have the same ids, so pairs match by id only."]
        return [], [f"{cause}, and the two have different sets of ids, so none were paired."]
    pairs = list(itertools.compress(id_pairs, matches))
    if mismatch_count := len(id_pairs) - len(pairs):
        note = f"Not paired: {mismatch_count} with the same id but another scene or instruction."
        return pairs, [note]
    return pairs, []


def _find_first_difference(first: EpisodeSummary, other: EpisodeSummary) -> dict[str, Any] | None:
    """Finds the first step (from 0) whose actions differ. A finished episode's action is None."""
    action_pairs = itertools.zip_longest(first.choices or b"", other.choices or b"")
    for step_index, actions in enumerate(action_pairs):
        if actions[0] == actions[1]:
            continue
        if None in actions and (first, other)[actions.index(None)].forced_stop:
            return None  # the step limit ended the shorter episode, so it has no action to compare
        names = [None if action is None else Action(action).name for action in actions]
        return {"episode_id": first.id, "step": step_index, "actions": names}
    return None


def _is_same_task(first: EpisodeSummary, other: EpisodeSummary) -> bool | None:
    """Returns None if the episodes have neither scenes nor instructions to compare."""
    text_pairs = (first.scene, other.scene), (first.instruction, other.instruction)
    matches = [a.split() == b.split() for a, b in text_pairs if a is not None and b is not None]
    return all(matches) if matches else None


def _compute_difference(name: str, pairs: Sequence[EpisodePair]) -> dict[str, Any] | None:
    samples = []
    for first, other in pairs:
        before, after = first.get_metric(name), other.get_metric(name)
        if before is not None and after is not None:
            samples.append((before, after, get_route_key(other if first.route is None else first)))
    if not samples:
        return None
    first_values, other_values, routes = zip(*samples, strict=True)
    deltas = [after - before for before, after, _ in samples]
    scale, bounds = METRICS[name], None if name == "ne" else (-1, 1)
    return {
        "first": scale * statistics.fmean(first_values),
        "other": scale * statistics.fmean(other_values),
        "mean": scale * statistics.fmean(deltas),
        "interval": compute_bootstrap_interval(deltas, routes, bounds, scale),
    }
