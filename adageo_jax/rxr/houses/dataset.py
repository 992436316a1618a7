"""Writes each route in two formats: RxR's graph annotations and VLN-CE's episodes."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from adageo_jax.core.file_io import write_directory_atomically
from adageo_jax.core.fingerprint import hash_json
from adageo_jax.core.progress import track_progress
from adageo_jax.rxr.features import format_view_lines
from adageo_jax.rxr.files import write_json_lines
from adageo_jax.rxr.graphs import Graph, write_graph
from adageo_jax.rxr.houses.config import GraphDatasetConfig
from adageo_jax.rxr.houses.phrasebooks import PHRASEBOOKS
from adageo_jax.rxr.houses.viewpoints import CAMERA_HEIGHT, Viewpoints, compute_view_features
from adageo_jax.rxr.regions import write_regions
from adageo_jax.rxr.sampler import MAX_ROUTES, Rooms, sample_candidate_paths, sort_greedily
from adageo_jax.sim.houses.building import generate_house
from adageo_jax.sim.houses.config import SCENES_DIRECTORY
from adageo_jax.sim.houses.dataset import RouteRecord, SplitWriter, create_house_rngs, write_house
from adageo_jax.sim.houses.house import House
from adageo_jax.sim.houses.instructions import generate_instructions
from adageo_jax.sim.houses.routes import Route, split_into_legs

GRAPHS_DIRECTORY, REGIONS_DIRECTORY, VIEWS_FILE = "connectivity", "regions", "views.tsv"


def write_dataset(output_directory: Path, config: GraphDatasetConfig) -> dict[str, int]:
    """Creates `output_directory`, and returns the instruction count of each split."""
    with write_directory_atomically(output_directory) as directory:
        writer = _DatasetWriter(directory, config)
        # This panorama is identical for every seed, so that an agent can verify the encoder.
        house = generate_house(np.random.default_rng(0))
        viewpoints = Viewpoints(house, f"reference_{hash_json(house.model_dump_json())}")
        writer.append_views(viewpoints.graph, compute_view_features(house, viewpoints.points[:1]))
        return {split: writer.write_split(split) for split in config.house_counts}


class _DatasetWriter:
    def __init__(self, directory: Path, config: GraphDatasetConfig) -> None:
        self._directory, self._config = directory, config
        # As in RxR, no two splits share an id.
        self._path_ids, self._instruction_ids = itertools.count(1), itertools.count(1)

    def append_views(self, graph: Graph, features: np.ndarray) -> None:
        with (self._directory / VIEWS_FILE).open("a") as file:
            file.writelines(format_view_lines(graph, features))

    def write_split(self, split: str) -> int:
        episodes, guides = SplitWriter(), []
        house_rngs = create_house_rngs(self._config, split, "rxr_")
        for scan, rng in track_progress(house_rngs, split, "house"):
            viewpoints, records = self._write_house(scan, rng)
            for record, path_id in zip(records, self._path_ids, strict=False):
                nodes = map(viewpoints.points.index, record.route.points)
                route_fields = {
                    "split": split,
                    "path_id": path_id,
                    "scan": scan,
                    "path": [viewpoints.graph.names[node] for node in nodes],
                    "heading": -record.route.start_yaw % math.tau,
                }
                for text, labels in self._generate_instructions(record.route, rng):
                    episodes.add(record, path_id, text, **labels)
                    guides.append(route_fields | labels | {"instruction": text})
        episodes.write(self._directory, split, self._config)
        write_json_lines(self._directory / f"rxr_{split}_guide.jsonl.gz", guides)
        return len(guides)

    def _write_house(
        self, scan: str, rng: np.random.Generator
    ) -> tuple[Viewpoints, list[RouteRecord]]:
        def generate_routes(house: House) -> Iterator[Route]:
            return _generate_routes(house, Viewpoints(house, scan), self._config, rng)

        scenes = self._directory / SCENES_DIRECTORY
        house, records = write_house(scenes, scan, self._config, rng, generate_routes, 1)
        viewpoints = Viewpoints(house, scan)
        write_graph(viewpoints.graph, self._directory / GRAPHS_DIRECTORY, CAMERA_HEIGHT)
        write_regions(viewpoints.graph, viewpoints.regions, self._directory / REGIONS_DIRECTORY)
        self.append_views(viewpoints.graph, compute_view_features(house, viewpoints.points))
        return viewpoints, records

    def _generate_instructions(
        self, route: Route, rng: np.random.Generator
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for language, phrasebook in PHRASEBOOKS.items():
            for text in generate_instructions(route, self._config.instructions, rng, phrasebook):
                yield text, {"instruction_id": next(self._instruction_ids), "language": language}


def _generate_routes(
    house: House, viewpoints: Viewpoints, config: GraphDatasetConfig, rng: np.random.Generator
) -> Iterator[Route]:
    """Yields two-level routes that end beside a landmark, which the instruction can name."""
    graph = viewpoints.graph
    rooms = Rooms(graph, viewpoints.regions)
    all_room_paths = rooms.iterate_paths(config.most_rooms)
    room_paths = (path for path in all_room_paths if len(path) >= config.fewest_rooms)
    paths = sample_candidate_paths(
        graph, rooms, room_paths, rng, viewpoints.landmarks, min_draw_count=MAX_ROUTES
    )
    candidates = [path for path in paths if graph.distances[path[0], path[-1]] >= config.shortest]
    for path in sort_greedily(graph, candidates):
        points, target = [viewpoints.points[node] for node in path], viewpoints.landmarks[path[-1]]
        yaw = math.radians(30 * rng.integers(12))
        legs = list(split_into_legs(house, shapely.LineString(points), yaw, target))
        yield Route(points, yaw, legs, target.name)
