"""Navigation graphs, in the format of the Matterport3D simulator's `connectivity` directory.

z is up. A heading is in radians, is zero along y, and increases to the right.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from pydantic import Field
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from adageo_jax.core.errors import InputError
from adageo_jax.core.fingerprint import hash_json
from adageo_jax.data.episodes import ExternalSchema, Metres
from adageo_jax.rxr.files import read_json_records, write_text

FILE_SUFFIX = "_connectivity.json"
MAX_VIEWPOINTS = 4000  # bounds the distance matrix; Matterport3D's largest building has 349


class Graph:
    """The navigation graph of one building. A node is a viewpoint's index in `names`."""

    def __init__(
        self,
        scan: str,
        names: Sequence[str],
        positions: Float[np.ndarray, "nodes 3"],
        adjacency: Bool[np.ndarray, "nodes nodes"],
    ) -> None:
        self.scan, self.names, self.positions, self.adjacency = scan, names, positions, adjacency
        self.nodes = {name: node for node, name in enumerate(names)}
        self.neighbours: list[list[int]] = [row.nonzero()[0].tolist() for row in adjacency]
        self.lengths = np.where(adjacency, cdist(positions, positions), np.inf)

    @cached_property
    def distances(self) -> Float[np.ndarray, "nodes nodes"]:
        """Shortest path lengths; infinite between disconnected nodes."""
        return csgraph.dijkstra(csgraph.csgraph_from_dense(self.lengths, null_value=np.inf))

    @cached_property
    def headings(self) -> Float[np.ndarray, "nodes nodes"]:
        """`headings[i, j]` is the heading from node i to node j."""
        x, y, _ = self.positions.T
        return np.arctan2(x - x[:, None], y - y[:, None])

    @cached_property
    def elevations(self) -> Float[np.ndarray, "nodes nodes"]:
        xy, z = self.positions[:, :2], self.positions[:, 2]
        return np.arctan2(z - z[:, None], cdist(xy, xy))

    def compute_hash(self) -> str:
        return hash_json([self.names, self.positions.tolist(), self.neighbours])

    def compute_length(self, path: Sequence[int]) -> float:
        return float(sum(self.lengths[edge] for edge in itertools.pairwise(path)))

    def resolve_path(self, viewpoints: Iterable[str], subject: str) -> list[int]:
        """Converts viewpoint names to nodes, merging the repeats that turns in place produce."""
        path: list[int] = []
        for name, _ in itertools.groupby(viewpoints):
            if name not in self.nodes:
                raise InputError(f"{subject} visits unknown viewpoint {name} of {self.scan}")
            if path and not self.adjacency[path[-1], self.nodes[name]]:
                previous_name = self.names[path[-1]]
                raise InputError(f"{subject} moves from {previous_name} to {name} without an edge")
            path.append(self.nodes[name])
        return path


class Graphs(dict[str, Graph]):
    """The graphs of a directory by scan, read lazily."""

    def __init__(self, folder: Path) -> None:
        self.directory = folder
        paths = folder.glob(f"*{FILE_SUFFIX}")
        self.scans = sorted(path.name.removesuffix(FILE_SUFFIX) for path in paths)
        if not self.scans:
            raise InputError(f"{folder} is not a directory of graphs: it has no SCAN{FILE_SUFFIX}")

    def __missing__(self, scan: str) -> Graph:
        if scan not in self.scans:
            raise InputError(f"{self.directory} has no graph of scan {scan} ({scan}{FILE_SUFFIX})")
        self[scan] = read_graph(self.directory / f"{scan}{FILE_SUFFIX}")
        return self[scan]


class _Viewpoint(ExternalSchema):
    image_id: str
    pose: list[Metres] = Field(min_length=16, max_length=16)
    included: bool
    unobstructed: list[bool]


def read_graph(path: Path) -> Graph:
    """Reads a connectivity file, dropping the viewpoints whose `included` is false."""
    records = list(itertools.islice(read_json_records(path), MAX_VIEWPOINTS + 1))
    if len(records) > MAX_VIEWPOINTS:
        raise InputError(f"{path} has more than {MAX_VIEWPOINTS:,} viewpoints")
    viewpoints = [_Viewpoint.parse(values, location) for location, values in records]
    if any(len(viewpoint.unobstructed) != len(viewpoints) for viewpoint in viewpoints):
        raise InputError(f"{path}: `unobstructed` needs a value for each of its viewpoints")
    included_indices = [index for index, viewpoint in enumerate(viewpoints) if viewpoint.included]
    names = [viewpoints[index].image_id for index in included_indices]
    if not names or len(set(names)) < len(names):
        raise InputError(f"{path} includes no viewpoint, or two with the same image_id")
    edge_matrix = np.array([viewpoint.unobstructed for viewpoint in viewpoints])
    adjacency = edge_matrix[np.ix_(included_indices, included_indices)]
    np.fill_diagonal(adjacency, False)
    for source, target in np.argwhere(adjacency & ~adjacency.T):
        raise InputError(f"{path} has a one-way edge from {names[source]} to {names[target]}")
    positions = np.array([viewpoints[index].pose[3:12:4] for index in included_indices])
    return Graph(path.name.removesuffix(FILE_SUFFIX), names, positions, adjacency)


def write_graph(graph: Graph, directory: Path, camera_height: float) -> None:
    viewpoints = []
    for node, (x, y, z) in enumerate(graph.positions.tolist()):
        viewpoint = {
            "image_id": graph.names[node],
            "pose": [1, 0, 0, x, 0, 0, 1, y, 0, -1, 0, z, 0, 0, 0, 1],  # level, at heading 0
            "included": True,
            "visible": graph.adjacency[node].tolist(),
            "unobstructed": graph.adjacency[node].tolist(),
            "height": camera_height,
        }
        viewpoints.append(viewpoint)
    text = json.dumps(viewpoints, separators=(",", ":"))
    write_text(directory / f"{graph.scan}{FILE_SUFFIX}", [text])
