"""Writes houses, episodes and ground truth in the layout of VLN-CE."""

import functools
import gzip
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adageo_jax.core.actions import Action
from adageo_jax.core.file_io import write_directory_atomically
from adageo_jax.core.progress import track_progress
from adageo_jax.data.episodes import Episode, get_split_path
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.houses.building import generate_house
from adageo_jax.sim.houses.config import SCENES_DIRECTORY, HouseDatasetConfig
from adageo_jax.sim.houses.floor import Floor
from adageo_jax.sim.houses.glb import write_glb
from adageo_jax.sim.houses.house import FORMAT_VERSION, House, get_house_path
from adageo_jax.sim.houses.instructions import generate_instructions
from adageo_jax.sim.houses.routes import Route, generate_routes
from adageo_jax.sim.houses.simulator import HouseSimulator
from adageo_jax.sim.simulator import RolloutResult, expert, run_episode

# Habitat's navigation mesh ends up to about 0.2 m from an obstacle. A trajectory with more
# clearance has no collision in either simulator, so it is identical in both.
CLEARANCE = 0.27


class RouteRecord(NamedTuple):
    route: Route
    fields: dict[str, Any]  # the JSON fields shared by the route's episodes
    rollout: RolloutResult  # the expert's rollout of the route


class SplitWriter:
    def __init__(self) -> None:
        self.episodes: list[dict[str, Any]] = []
        self._ground_truth: dict[int, Any] = {}

    def add(self, record: RouteRecord, trajectory_id: int, text: str, **metadata: Any) -> None:
        episode_id = len(self.episodes) + 1
        labels = _create_labels(episode_id, trajectory_id, text, **metadata)
        self.episodes.append(record.fields | labels)
        self._ground_truth[episode_id] = {
            "locations": np.round(record.rollout.path, 6),
            "actions": record.rollout.actions,
            "forward_steps": record.rollout.actions.count(Action.MOVE_FORWARD),
        }

    def write(self, directory: Path, split: str, config: HouseDatasetConfig) -> None:
        content = {
            "episodes": self.episodes,
            "instruction_vocab": {"word_list": []},  # required by habitat-lab's reader
            "generated": {"format_version": FORMAT_VERSION, **config.model_dump()},
        }
        (directory / split).mkdir()
        for suffix, value in ((".json.gz", content), ("_gt.json.gz", self._ground_truth)):
            text = json.dumps(value, default=np.ndarray.tolist)
            compressed_bytes = gzip.compress(text.encode(), compresslevel=6, mtime=0)
            get_split_path(directory, split, suffix).write_bytes(compressed_bytes)


def write_dataset(output_directory: Path, config: HouseDatasetConfig) -> dict[str, int]:
    """Creates `output_directory`, and returns the episode count of each split."""
    with write_directory_atomically(output_directory) as directory:
        return {split: _write_split(directory, split, config) for split in config.house_counts}


def sample_episode(scenes: Path) -> Episode:
    """Writes one house, and returns an episode in it."""
    rng = np.random.default_rng(0)
    [record] = _write_default_house(scenes, "sample", HouseDatasetConfig(routes=1), rng)
    [text] = generate_instructions(record.route, 1, rng)
    return Episode.model_validate(record.fields | _create_labels(1, 1, text))


def create_house_rngs(
    config: HouseDatasetConfig, split: str, prefix: str = ""
) -> list[tuple[str, np.random.Generator]]:
    """Returns each house's name and its own RNG, so that houses are independent of their count."""
    houses = []
    for index in range(config.house_counts[split]):
        rng = np.random.default_rng([config.seed, index, *split.encode()])
        houses.append((f"{prefix}seed{config.seed}_{split}_{index:04}", rng))
    return houses


def write_house(
    scenes: Path,
    name: str,
    config: HouseDatasetConfig,
    rng: np.random.Generator,
    route_generator: Callable[[House], Iterator[Route]],
    min_route_count: int,
) -> tuple[House, list[RouteRecord]]:
    """Writes the first generated house with at least `min_route_count` valid routes."""
    scene_id = f"{name}/{name}.glb"
    scene = scenes / scene_id
    scene.parent.mkdir(parents=True)
    while True:
        house = generate_house(rng)
        get_house_path(scene).write_text(house.model_dump_json())
        valid_routes = _filter_routes(house, route_generator(house), config, scenes, scene_id)
        records = list(itertools.islice(valid_routes, config.routes))
        if len(records) >= min_route_count:
            write_glb(house, scene)
            return house, records


def _write_split(directory: Path, split: str, config: HouseDatasetConfig) -> int:
    writer = SplitWriter()
    houses = track_progress(create_house_rngs(config, split), split, "house")
    for index, (name, rng) in enumerate(houses):
        records = _write_default_house(directory / SCENES_DIRECTORY, name, config, rng)
        for trajectory_id, record in enumerate(records, index * config.routes + 1):
            for text in generate_instructions(record.route, config.instructions, rng):
                writer.add(record, trajectory_id, text)
    writer.write(directory, split, config)
    return len(writer.episodes)


def _write_default_house(
    scenes: Path, name: str, config: HouseDatasetConfig, rng: np.random.Generator
) -> list[RouteRecord]:
    route_generator = functools.partial(generate_routes, config=config, rng=rng)
    return write_house(scenes, name, config, rng, route_generator, config.routes)[1]


def _filter_routes(
    house: House, routes: Iterator[Route], config: HouseDatasetConfig, scenes: Path, scene_id: str
) -> Iterator[RouteRecord]:
    """Yields the routes that the expert completes within its step limit without a collision."""
    simulator = HouseSimulator(scenes, Camera(), Motion())
    floor = Floor(house.obstacles, CLEARANCE)
    for route in routes:
        points = [(round(x, 3), 0.0, round(z, 3)) for x, z in route.points]
        sine, cosine = math.sin(route.start_yaw / 2), math.cos(route.start_yaw / 2)
        values = {
            "scene_id": scene_id,
            "start_position": points[0],
            "start_rotation": [0.0, round(sine, 9), 0.0, round(cosine, 9)],
            "goals": [{"position": points[-1], "radius": 3.0}],
            "reference_path": points,
        }
        episode = Episode.model_validate(values | _create_labels(0, 0, ""))
        rollout = run_episode(simulator, episode, expert, config.max_expert_steps)
        distance = simulator.geodesic_distance(points[0], points[-1])
        is_clear = floor.is_free(np.array(rollout.path)[:, ::2]).all()
        if is_clear and distance >= config.shortest and not rollout.forced_stop:
            info = {"geodesic_distance": round(distance, 4)}
            yield RouteRecord(route, values | {"info": info}, rollout)


def _create_labels(episode_id: int, trajectory_id: int, text: str, **extra: Any) -> dict[str, Any]:
    instruction = {"instruction_text": text, "instruction_tokens": [], **extra}
    return {"episode_id": episode_id, "trajectory_id": trajectory_id, "instruction": instruction}
