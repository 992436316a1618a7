"""Random floor plans: rooms, and the doors between them."""

import itertools

import networkx as nx
import numpy as np
import shapely

from adageo_jax.sim.houses.catalogue import ROOM_KINDS
from adageo_jax.sim.houses.house import Door, Rectangle, Room

MIN_ROOM_SIDE = 3.0
DOOR_WIDTH = 1.2
DOOR_MARGIN = 0.4  # metres of wall on each side of a door
EXTRA_DOOR_PROBABILITY = 0.6  # for adjacent rooms that are already connected


def generate_rooms(rng: np.random.Generator) -> list[Room]:
    """Repeatedly splits the largest rectangle that is long enough (binary space partitioning)."""
    room_count = rng.integers(len(ROOM_KINDS) - 1, len(ROOM_KINDS) + 1)
    width, depth = rng.permutation([rng.uniform(16, 18.5), rng.uniform(13, 15.5)]).round(1)
    parts = [(0.0, 0.0, float(width), float(depth))]
    while len(parts) < room_count:
        large_parts = [part for part in parts if max(_get_size(part)) > 2 * MIN_ROOM_SIDE]
        if not large_parts:
            break
        largest_part = max(large_parts, key=_compute_area)
        parts.remove(largest_part)
        parts += _split_rectangle(largest_part, rng)
    parts.sort(key=lambda part: -_compute_area(part) * rng.uniform(0.7, 1.3))
    kinds = np.array([*ROOM_KINDS])[np.sort(rng.permutation(len(ROOM_KINDS))[: len(parts)])]
    return [Room(kind=str(kind), bounds=part) for kind, part in zip(kinds, parts, strict=True)]


def generate_doors(rooms: list[Room], rng: np.random.Generator) -> list[Door]:
    """Returns doors on a random spanning tree of the rooms, plus extra doors that form cycles."""
    neighbours = nx.Graph()
    for room_a, room_b in itertools.combinations(rooms, 2):
        wall = shapely.box(*room_a.bounds) & shapely.box(*room_b.bounds)
        if wall.length >= DOOR_WIDTH + 2 * DOOR_MARGIN:
            start = rng.uniform(DOOR_MARGIN, wall.length - DOOR_MARGIN - DOOR_WIDTH)
            ends = shapely.get_coordinates(wall.interpolate([start, start + DOOR_WIDTH])).round(1)
            door = tuple(sorted(map(tuple, ends.tolist())))
            neighbours.add_edge(room_a.kind, room_b.kind, door=door, weight=rng.random())
    spanning_tree = nx.minimum_spanning_tree(neighbours)
    return [
        door
        for room_a, room_b, door in neighbours.edges(data="door")
        if spanning_tree.has_edge(room_a, room_b) or rng.random() < EXTRA_DOOR_PROBABILITY
    ]


def _get_size(part: Rectangle) -> tuple[float, float]:
    return part[2] - part[0], part[3] - part[1]


def _compute_area(part: Rectangle) -> float:
    return float(np.prod(_get_size(part)))


def _split_rectangle(part: Rectangle, rng: np.random.Generator) -> list[Rectangle]:
    x0, z0, x1, z1 = part
    width, depth = _get_size(part)
    offset = rng.uniform(MIN_ROOM_SIDE, max(width, depth) - MIN_ROOM_SIDE)
    x, z = round(x0 + offset, 1), round(z0 + offset, 1)
    if width > depth:
        return [(x0, z0, x, z1), (x, z0, x1, z1)]
    return [(x0, z0, x1, z), (x0, z, x1, z1)]
