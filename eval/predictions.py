"""Writes the leaderboards' prediction files, in VLN-CE's formats."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.core.actions import Action, get_turn_direction
from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import Episode
from adageo_jax.eval.runs import Row, StoredRun, write_lines


def is_rxr(episodes: Sequence[Episode]) -> bool:
    return bool(episodes[0].instruction.language)


def parse_instruction_id(episode: Episode) -> int:
    instruction_id = episode.instruction.instruction_id
    if instruction_id is None or not instruction_id.isdecimal():
        raise InputError(
            f"episode {episode.episode_id} has instruction_id={instruction_id!r}, "
            "but RxR's leaderboard needs an integer"
        )
    return int(instruction_id)


def write_predictions(run: StoredRun, episodes: Sequence[Episode], turn: float) -> Path:
    """Writes the R2R or RxR leaderboard file. `turn` is the turn angle in degrees."""
    if is_rxr(episodes):
        path = run.directory / "predictions.jsonl"
        write_lines(path, _format_rxr_lines(run, sorted(episodes, key=parse_instruction_id)))
    else:
        path = run.directory / "predictions.json"
        write_lines(path, _format_r2r_object(run, episodes, turn))
    return path


def _format_rxr_lines(run: StoredRun, episodes: Sequence[Episode]) -> Iterator[str]:
    rows = run.read_rows(episode.episode_id for episode in episodes)
    for episode, row in zip(episodes, rows, strict=True):
        path = [position for position, _ in itertools.groupby(row["positions"])]
        yield json.dumps({"instruction_id": parse_instruction_id(episode), "path": path}) + "\n"


def _format_r2r_object(run: StoredRun, episodes: Sequence[Episode], turn: float) -> Iterator[str]:
    """Yields one JSON object incrementally, with one chunk per episode."""
    rows = run.read_rows(episode.episode_id for episode in episodes)
    for index, (episode, row) in enumerate(zip(episodes, rows, strict=True)):
        states = json.dumps(_compute_states(episode, row, turn))
        yield f"{',' if index else '{'}\n{json.dumps(episode.episode_id)}: {states}"
    yield "\n}\n"


def _compute_states(episode: Episode, row: Row, turn: float) -> list[dict[str, Any]]:
    """Returns the agent's pose at the start and after each action."""
    actions, positions = row["actions"], row["positions"]
    net_turn_counts = itertools.accumulate(map(get_turn_direction, actions), initial=0)
    return [
        {
            "position": positions[min(step, len(positions) - 1)],
            "heading": math.remainder(episode.start_yaw + math.radians(turn * turns), math.tau),
            "stop": step > 0 and actions[step - 1] == Action.STOP,
        }
        for step, turns in enumerate(net_turn_counts)
    ]
