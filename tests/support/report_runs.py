"""Run directories and logs with given contents, for the report's tests."""

import json
import math

import numpy as np

from adageo_jax.eval.recording import format_recording_name, open_recorder
from adageo_jax.eval.runs import FORMAT_VERSION

WIDTH, HEIGHT = 64, 32
GREY_LEVELS = (40, 100, 160, 220)  # the brightness of each of a recording's four frames


def create_row(episode_id, success=1, **overrides):
    return {
        "episode_id": str(episode_id),
        "trajectory_id": str(episode_id),
        "scene_id": "mp3d/hall/hall.glb",
        "instruction": f"Walk to door {episode_id}.",
        "language": "en-US",
        **dict.fromkeys(("success", "os"), success),
        "spl": 0.8 * success,
        "ndtw": None,
        "sdtw": None,
        "ne": 1.0 if success else 5.0,
        "path_length": 2.0,
        "shortest": 6.0,
        "steps": 4,
        "forced_stop": False,
        "actions": [1, 3, 1, 0],
        "positions": [[0, 0, 0], [0, 0, -1], [0, 0, -1], [1, 0, -1]],
        "reference": [[0, 0, 0], [2, 0, -1]],
        "goals": [[2, 0, -1]],
        "logprobs": [[math.log(probability) for probability in (0.1, 0.4, 0.2, 0.3)]] * 4,
        "cache_mib": 10.0,
        "recording": None,
    } | overrides


def create_unscored_row(episode_id, **overrides):
    return create_row(episode_id, **overrides) | dict.fromkeys(("success", "os", "spl", "ne"))


def write_run(directory, rows, finished=True, **overrides):
    description = {
        "format_version": FORMAT_VERSION,
        "split_episodes": len(rows),
        "chosen_episodes": len(rows),
        "protocol": {"name": "own", "dtw": "exact"},
        "benchmark": None,
        "departures": ["The houses are generated."],
    } | overrides
    directory.mkdir(parents=True, exist_ok=True)
    for name in ["run.json", *["summary.json"] * finished]:
        (directory / name).write_text(json.dumps(description))
    write_log(directory / "episodes.jsonl", rows)
    return directory


def write_recording(directory, episode_id):
    """Returns the stem of a new recording that retains the last frame and half of the first."""
    directory.mkdir(exist_ok=True)
    with open_recorder(directory / format_recording_name(episode_id), WIDTH, HEIGHT) as recorder:
        for step_index, grey_level in enumerate(GREY_LEVELS):
            retained_fractions = np.zeros((step_index + 1, 1, 2))
            retained_fractions[0, 0, 0] = retained_fractions[step_index] = 1
            recorder.add(np.full((HEIGHT, WIDTH, 3), grey_level, np.uint8), retained_fractions)
    return format_recording_name(episode_id)


def create_log_record(episode_id, success=1.0, **overrides):
    """Returns a line of a `result.json`."""
    return {
        "scene_id": "hall",
        "episode_id": episode_id,
        "success": success,
        "spl": success / 2,
        "os": success,
        "ne": 2.0,
        "steps": 30,
        "episode_instruction": f"Walk to door {episode_id}. ",
    } | overrides


def write_log(path, entries, suffix=""):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries) + suffix)
    return path
