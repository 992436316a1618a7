"""Generated houses for tests, written once per process."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

from adageo_jax.core.file_io import read_json
from adageo_jax.data.episodes import get_split_path, read_episodes, read_ground_truth
from adageo_jax.sim.houses.config import HouseDatasetConfig
from adageo_jax.sim.houses.dataset import write_dataset
from adageo_jax.sim.houses.house import House, get_house_path

SPLIT = "val_unseen"
_DIRECTORY = tempfile.TemporaryDirectory(prefix="adageo-tests-")


def get_house_dataset(seed=0):
    """Returns a read-only data directory whose `SPLIT` has 12 episodes, 6 routes and 2 houses."""
    output_directory = Path(_DIRECTORY.name) / str(seed)
    config = HouseDatasetConfig(seed=seed, train_houses=1, val_houses=2, routes=3, instructions=2)
    if not output_directory.exists():
        write_dataset(output_directory, config)
    return output_directory


def copy_house_dataset(directory, edit):
    """Copies the default dataset, and calls `edit` to modify its `SPLIT` episode list in place."""
    shutil.copytree(get_house_dataset(), directory)
    path = get_split_path(directory, SPLIT)
    content = read_json(path)
    edit(content["episodes"])
    path.write_bytes(gzip.compress(json.dumps(content).encode()))
    return directory


def iterate_episode_cases(seed=0):
    """Yields (house, episode, ground truth) for every episode of `SPLIT`."""
    directory = get_house_dataset(seed)
    episodes = read_episodes(directory, SPLIT)
    truths = read_ground_truth(directory, SPLIT, episodes)
    for episode in episodes:
        house = House.read(get_house_path(episode.get_scene_path(directory / "scenes")))
        yield house, episode, truths[episode.episode_id]


def create_replay_agent(actions):
    """Returns an agent that executes `actions` regardless of its observations."""
    return lambda simulator, episode: iter(actions)


def build_eval_arguments(data_directory, output_directory, *flags):
    return "eval", "--data", data_directory, "--split", SPLIT, "--out", output_directory, *flags


def read_result_rows(run_directory):
    return [
        json.loads(line) for line in (run_directory / "episodes.jsonl").read_text().splitlines()
    ]
