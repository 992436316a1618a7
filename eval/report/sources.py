"""Opens a run of any kind as a `Source`."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from adageo_jax.core.actions import Action, get_turn_direction
from adageo_jax.data.served import ServedEpisode, list_served_episodes
from adageo_jax.eval.report.discovery import RunLocation, is_stored_run
from adageo_jax.eval.report.log_layouts import LogRun
from adageo_jax.eval.report.logs import read_log_run
from adageo_jax.eval.report.rows import Point, Row, Source
from adageo_jax.eval.runs import StoredRun
from adageo_jax.eval.summary import summarize_jobs
from adageo_jax.settings import Motion

_COMPARED_KEYS = {"checkpoint_fingerprint", "settings"}


def open_source(location: RunLocation) -> Source:
    if isinstance(location, LogRun):
        return read_log_run(location)
    return _open_stored_run(location) if is_stored_run(location) else _open_served_run(location)


def _open_stored_run(directory: Path) -> Source:
    run = StoredRun(directory)
    description = run.description | (run.summary or summarize_jobs(run.read_jobs()))
    rows = (Row.parse(row, f"{directory}, episode {row['episode_id']}") for row in run.read_rows())
    teacher_notes = description.get("teacher_notes", {})
    return Source(
        path=directory,
        rows=rows,
        description=description,
        is_finished=run.summary is not None,
        expected_count=description.get("chosen_episodes", description.get("episodes")),
        notes=[f"Episodes {note}: {count}." for note, count in teacher_notes.items()],
    )


def _open_served_run(path: Path) -> Source:
    """Reads the episodes that `adageo serve` recorded as a run with no goals."""
    directories = list_served_episodes(path)
    source = Source(
        path=path,
        rows=(),
        description={"departures": ["A server recorded it from robots, and no goal is known."]},
        is_finished=True,
        expected_count=len(directories),
        notes=["Paths are computed from the actions taken, not measured."],
        status="served (no goals, so not scored)",
    )

    def iterate_rows() -> Iterator[Row]:
        mismatch_count = 0
        for episode_index, episode in enumerate(map(ServedEpisode.read, directories)):
            setup = episode.header.model_dump(include={"checkpoint", *_COMPARED_KEYS})
            if episode_index == 0:
                source.description |= setup
            mismatch_count += any(source.description[key] != setup[key] for key in _COMPARED_KEYS)
            yield _create_served_row(episode, path)
        if mismatch_count:
            note = f"Episodes with other weights or settings than the first: {mismatch_count}."
            source.notes.append(note)

    source.rows = iterate_rows()
    return source


def _create_served_row(episode: ServedEpisode, root: Path) -> Row:
    _, motion = episode.camera_and_motion
    actions, last_step = episode.executed_actions, episode.steps[-1]
    return Row(
        episode_id=episode.directory.resolve().name,
        instruction=episode.header.instruction,
        success=None,
        path_length=motion.forward * actions.count(Action.MOVE_FORWARD),
        steps=len(actions),
        forced_stop=last_step.answered != last_step.chosen,
        turn_degrees=motion.turn,
        actions=list(actions),
        operated=[step for step, action in enumerate(episode.operator) if action is not None],
        positions=list(_compute_positions(actions, motion)),
        logprobs=[step.logprobs for step in episode.steps],
        recording=str(episode.directory.relative_to(root)),
    )


def _compute_positions(actions: Iterable[Action], motion: Motion) -> Iterator[Point]:
    """Yields the position before each action. The start faces -z, as in Habitat."""
    x = z = heading = 0.0
    for action in actions:
        yield x, 0, z
        heading += math.radians(motion.turn) * get_turn_direction(action)
        if action == Action.MOVE_FORWARD:
            x, z = x - motion.forward * math.sin(heading), z - motion.forward * math.cos(heading)
