"""RxR's two-level route sampler: a room sequence, then the shortest path that follows it.

A route is therefore easy to describe, but is not always the shortest path to its goal.
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import networkx as nx
import numpy as np
from scipy.sparse import csgraph, csr_array

from adageo_jax.core.errors import InputError
from adageo_jax.rxr.annotations import Route
from adageo_jax.rxr.graphs import Graph
from adageo_jax.rxr.regions import Region

MAX_ROUTE_LENGTH = 40.0  # metres
MAX_ROUTES = 500  # per building
MAX_ROOM_PATHS = 200_000
MAX_ROOMS, MAX_LEVELS = 5, 2  # per route
MIN_LEVEL_GAP = 1.8  # metres: less than a storey, and more than the height of a stair landing


class Rooms:
    """A room is a connected component of a region's subgraph."""

    def __init__(self, graph: Graph, regions: Sequence[Region]) -> None:
        region_ids = np.array([region.region_id for region in regions])
        internal_edges = graph.adjacency & (region_ids == region_ids[:, None])
        room_count, labels = csgraph.connected_components(internal_edges)
        self.node_to_room: list[int] = labels.tolist()
        self.nodes = [np.flatnonzero(labels == room).tolist() for room in range(room_count)]
        self.neighbours: list[list[int]] = []
        for room, nodes in enumerate(self.nodes):
            adjacent_rooms = labels[graph.adjacency[nodes].any(axis=0)].tolist()
            self.neighbours.append(sorted(set(adjacent_rooms) - {room}))
        heights = [float(np.median(graph.positions[nodes, 2])) for nodes in self.nodes]
        declared_levels = [regions[nodes[0]].level for nodes in self.nodes]
        self.levels = _assign_levels(declared_levels, heights, self.nodes)

    def iterate_paths(self, max_rooms: int = MAX_ROOMS) -> Iterator[tuple[int, ...]]:
        """Yields every simple path of rooms on at most `MAX_LEVELS` levels, in both directions."""
        stack: list[tuple[int, ...]] = [(room,) for room in range(len(self.nodes))]
        while stack:
            path = stack.pop()
            if len({self.levels[room] for room in path}) <= MAX_LEVELS:
                yield path
                next_rooms = self.neighbours[path[-1]] if len(path) < max_rooms else []
                stack += [(*path, room) for room in next_rooms if room not in path]


def _assign_levels(
    declared: Sequence[int | None], heights: Sequence[float], nodes: Sequence[Sequence[int]]
) -> list[int]:
    """A room with no `declared` level gets the level nearest in height, or starts a new level.

    Larger rooms are processed first, so that floors rather than stairs define the level heights.
    """
    pairs = zip(heights, declared, strict=True)
    references = [(height, level) for height, level in pairs if level is not None]
    if not references:
        for room in sorted(range(len(nodes)), key=lambda room: -len(nodes[room])):
            if all(abs(heights[room] - height) > MIN_LEVEL_GAP for height, _ in references):
                references.append((heights[room], len(references)))
    return [
        min(references, key=lambda floor: abs(floor[0] - height))[1] if level is None else level
        for height, level in zip(heights, declared, strict=True)
    ]


def sample_routes(
    graph: Graph, regions: Sequence[Region], seed: int, count: int = MAX_ROUTES
) -> list[Route]:
    """Returns at most `count` routes in greedy order, with random headings and no path_id."""
    if not 1 <= count <= MAX_ROUTES:
        raise InputError(f"the route count per building is {count}, expected 1 to {MAX_ROUTES}")
    # One RNG per building, so that adding buildings does not change the others' routes.
    rng = np.random.default_rng([seed, *graph.scan.encode()])
    rooms = Rooms(graph, regions)
    paths = sort_greedily(graph, sample_candidate_paths(graph, rooms, rooms.iterate_paths(), rng))
    routes = []
    for path in itertools.islice(paths, count):
        names = tuple(graph.names[node] for node in path)
        routes.append(Route(scan=graph.scan, path=names, heading=rng.uniform(0, math.tau)))
    return routes


def sample_candidate_paths(
    graph: Graph,
    rooms: Rooms,
    room_paths: Iterable[tuple[int, ...]],
    rng: np.random.Generator,
    goals: Container[int] | None = None,
    min_draw_count: int = 1,
) -> list[tuple[int, ...]]:
    """For each room path, samples a path from a node of its first room to a node of its last.

    Repeats `room_paths` until there have been at least `min_draw_count` draws.
    """
    room_paths = list(itertools.islice(room_paths, MAX_ROOM_PATHS + 1))
    if len(room_paths) > MAX_ROOM_PATHS:
        raise InputError(f"{graph.scan} has more than {MAX_ROOM_PATHS:,} room paths")
    digraph = nx.empty_graph(len(graph.names), nx.DiGraph)
    for source, target in np.argwhere(graph.adjacency).tolist():
        digraph.add_edge(source, target, weight=float(graph.lengths[source, target]))
    goal_nodes = [
        [node for node in nodes if goals is None or node in goals] for nodes in rooms.nodes
    ]
    paths: dict[tuple[int, ...], None] = {}
    for room_path in room_paths * math.ceil(min_draw_count / max(1, len(room_paths))):
        starts, ends = rooms.nodes[room_path[0]], goal_nodes[room_path[-1]]
        if not ends:
            continue
        start, goal = starts[rng.integers(len(starts))], ends[rng.integers(len(ends))]
        length, path = _find_constrained_path(digraph, rooms.node_to_room, room_path, start, goal)
        if 0 < length <= MAX_ROUTE_LENGTH:
            paths[tuple(path)] = None
    return list(paths)


def sort_greedily(graph: Graph, paths: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Repeatedly yields the path that minimizes directness plus its nodes' mean visit count."""
    if not paths:
        return
    sizes = np.array([len(path) for path in paths])
    weights, row_offsets = np.repeat(1 / sizes, sizes), np.append(0, sizes.cumsum())
    shape = len(paths), len(graph.names)
    mean_over_nodes = csr_array((weights, np.concatenate(paths), row_offsets), shape=shape)
    directness = np.array([graph.distances[p[0], p[-1]] / graph.compute_length(p) for p in paths])
    visits = np.zeros(len(graph.names))
    for _ in paths:
        # Rounding makes ties break the same way on every machine.
        best_index = int(np.argmin((directness + mean_over_nodes @ visits).round(9)))
        directness[best_index] = np.inf
        visits[list(paths[best_index])] += 1
        yield paths[best_index]


def _find_constrained_path(
    digraph: nx.DiGraph, rooms: Sequence[int], room_path: Sequence[int], start: int, goal: int
) -> tuple[float, list[int]]:
    """Finds the shortest path that follows `room_path`. `rooms` maps each node to its room."""
    next_room = dict(itertools.pairwise(room_path))

    def get_weight(source: int, target: int, edge: dict[str, float]) -> float | None:
        is_allowed = rooms[target] in (rooms[source], next_room.get(rooms[source]))
        return edge["weight"] if is_allowed else None

    return nx.single_source_dijkstra(digraph, start, goal, weight=get_weight)
