"""Encodes episodes for the page: the table's columns, and each episode's steps."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from adageo_jax.core.actions import Action, get_turn_direction
from adageo_jax.eval.report.redaction import is_external_path, trim_paths
from adageo_jax.eval.report.rows import EpisodeSummary, Point, Row
from adageo_jax.eval.report.summary import METRICS

_MIN_DISPLACEMENT = 0.01  # metres; a shorter move has no reliable direction


def encode_steps(row: Row, default_turn_degrees: float) -> dict[str, Any]:
    turn_degrees = row.turn_degrees or default_turn_degrees
    logprobs = itertools.chain.from_iterable(row.logprobs or ())
    return {
        "actions": row.actions,
        "predicted": row.predicted,
        "operated": row.operated,
        "forced_stop": row.forced_stop,
        "has_recording": row.recording is not None,
        "turn_degrees": turn_degrees,
        "start_heading": _infer_start_heading(row, turn_degrees),
        "permille": [round(1000 * math.exp(min(0, logprob))) for logprob in logprobs],
        **{key: _encode_deltas(getattr(row, key)) for key in ("positions", "reference", "goals")},
    }


def trim_scene_paths(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    paths = list({e.scene for e in episodes if e.scene and is_external_path(e.scene)})
    names: dict[str | None, str] = dict(zip(paths, trim_paths(paths), strict=True))
    return [episode._replace(scene=names.get(episode.scene, episode.scene)) for episode in episodes]


def build_columns(episodes: Sequence[EpisodeSummary]) -> dict[str, list[Any]]:
    """Returns the table's non-empty columns, unrounded so that the page rounds only once."""
    columns = {
        key: [getattr(episode, key) for episode in episodes]
        for key in ("id", "scene", "instruction", "language", "steps", "shortest")
    }
    for name, scale in METRICS.items():
        values = (episode.get_metric(name) for episode in episodes)
        columns[name] = [None if value is None else scale * value for value in values]
    columns["accuracy"] = [_compute_accuracy(episode) for episode in episodes]
    columns["failed"] = [episode.failed or None for episode in episodes]
    return {key: cells for key, cells in columns.items() if any(c is not None for c in cells)}


def _infer_start_heading(row: Row, turn_degrees: float) -> float | None:
    """Returns degrees to the left of -z, or None if the agent never moved.

    Rows store no rotation. Sliding along a wall shortens a move, so the longest one is straight.
    """
    rotation, max_distance, start_heading = 0.0, _MIN_DISPLACEMENT, None
    moves = itertools.pairwise(row.positions or ())
    for action, (start, end) in zip(row.actions or (), moves, strict=False):
        rotation += turn_degrees * get_turn_direction(action)
        delta_x, delta_z = end[0] - start[0], end[2] - start[2]
        distance = round(math.hypot(delta_x, delta_z), 4)
        if action == Action.MOVE_FORWARD and distance > max_distance:
            max_distance = distance
            start_heading = round(math.degrees(math.atan2(-delta_x, -delta_z)) - rotation, 1)
    return start_heading


def _encode_deltas(points: list[Point] | None) -> list[int]:
    """Returns x and z in centimetres relative to the previous point, which compresses well."""
    coordinates = [round(100 * value) for x, _, z in points or () for value in (x, z)]
    return list(map(operator.sub, coordinates, [0, 0, *coordinates]))


def _compute_accuracy(episode: EpisodeSummary) -> float | None:
    matches = list(map(operator.eq, episode.labels or b"", episode.choices or b""))
    return 100 * sum(matches) / len(matches) if matches else None
