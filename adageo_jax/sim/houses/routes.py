"""Random routes through a house, with the turns and landmarks that instructions describe."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import shapely
from shapely.ops import substring

from adageo_jax.sim.houses.building import CLEARANCE
from adageo_jax.sim.houses.config import HouseDatasetConfig
from adageo_jax.sim.houses.floor import Floor
from adageo_jax.sim.houses.geometry import compute_bearing, compute_yaw
from adageo_jax.sim.houses.house import House, Landmark, Point2D, Room

MAX_ROUTE_LENGTH = 16.0  # metres
PASSING_DISTANCE = 1.3  # metres
ATTEMPTS_PER_ROUTE = 200

Turn = Literal["straight", "left", "right", "around"]


class Leg(NamedTuple):
    room: str
    turn: Turn  # towards the leg's end, relative to the heading at its start
    passed_landmark: tuple[str, Literal["left", "right"]] | None  # its name and side


class Route(NamedTuple):
    points: list[Point2D]
    start_yaw: float
    legs: list[Leg]
    target: str  # the name of the landmark at the goal


def generate_routes(
    house: House, config: HouseDatasetConfig, rng: np.random.Generator
) -> Iterator[Route]:
    """Yields shortest paths with `CLEARANCE` from random points to landmarks in other rooms."""
    floor = Floor(house.obstacles, CLEARANCE)
    for _ in range(ATTEMPTS_PER_ROUTE * config.routes):
        target = house.landmarks[rng.integers(len(house.landmarks))]
        starts = _sample_free_points(house.rooms[rng.integers(len(house.rooms))], floor, rng)
        goal_room = next(room for room in house.rooms if room.kind == target.room)
        goals = _sample_free_points(goal_room, floor, rng)
        goal = min(goals, key=lambda p: _compute_distance(target, shapely.Point(p)), default=None)
        if not starts or goal is None or not is_beside(goal, target, house):
            continue
        length, waypoints = floor.find_shortest_path(starts[0], goal)
        if not config.shortest <= length <= MAX_ROUTE_LENGTH:
            continue
        points, yaw = [starts[0], *waypoints], math.radians(30 * rng.integers(12))
        line = shapely.LineString(points)
        if not (line & shapely.MultiLineString(house.doors)).geom_type.endswith("Point"):
            continue  # the path stays in one room, or runs along a door threshold
        legs = list(split_into_legs(house, line, yaw, target))
        rooms = [leg.room for leg in legs]
        is_simple = len(set(rooms)) == len(rooms)
        is_valid_length = config.fewest_rooms <= len(rooms) <= config.most_rooms
        if is_simple and is_valid_length and _has_unused_door(house, rooms):
            yield Route(points, yaw, legs, target.name)


def _sample_free_points(room: Room, floor: Floor, rng: np.random.Generator) -> list[Point2D]:
    low, high = np.reshape(room.bounds, (2, 2))
    points = rng.uniform(low + 0.6, high - 0.6, (40, 2)).round(2)  # the margin excludes doorways
    return [(x, z) for x, z in points[floor.is_free(points)].tolist()]


def _compute_distance(landmark: Landmark, shape: shapely.Geometry) -> float:
    return shapely.box(*landmark.bounds).distance(shape)


def is_beside(point: Point2D, target: Landmark, house: House) -> bool:
    """Whether `target` is the room's nearest landmark to `point`, and is within 0.8 m."""
    shape = shapely.Point(point)
    landmarks = [item for item in house.landmarks if item.room == target.room and item != target]
    limit = min([0.8, *(_compute_distance(landmark, shape) for landmark in landmarks)])
    return _compute_distance(target, shape) < limit


def _has_unused_door(house: House, rooms: list[str]) -> bool:
    """Whether any of `rooms` except the last has a door that the route does not use."""
    doors = shapely.linestrings(house.doors)
    route_rooms = [room for room in house.rooms if room.kind in rooms[:-1]]
    counts = [shapely.box(*room.bounds).covers(doors).sum() for room in route_rooms]
    return sum(counts) > 2 * len(counts) - 1


def split_into_legs(
    house: House, line: shapely.LineString, yaw: float, target: Landmark
) -> Iterator[Leg]:
    crossings = shapely.get_parts(line & shapely.MultiLineString(house.doors))
    boundaries = [0, *sorted(line.project(crossings)), line.length]
    for start, end in itertools.pairwise(boundaries):
        segment = substring(line, start, end)
        midpoint = segment.interpolate(0.5, normalized=True)
        room = next(room for room in house.rooms if shapely.box(*room.bounds).covers(midpoint))
        first_point, last_point = segment.coords[0], segment.coords[-1]
        if start > 0:  # the clearance forces a route to cross a door perpendicularly
            yaw = round(compute_yaw(first_point, segment.coords[1]) / (math.pi / 2)) * math.pi / 2
        landmarks = [item for item in house.landmarks if item.room == room.kind and item != target]
        turn = _classify_turn(compute_bearing(first_point, yaw, last_point))
        yield Leg(room.kind, turn, _find_passed_landmark(segment, landmarks))


def _classify_turn(degrees: float) -> Turn:
    if abs(degrees) < 25:
        return "straight"
    if abs(degrees) > 135:
        return "around"
    return "left" if degrees > 0 else "right"


def _find_passed_landmark(
    segment: shapely.LineString, landmarks: list[Landmark]
) -> tuple[str, Literal["left", "right"]] | None:
    for landmark in sorted(landmarks, key=lambda landmark: _compute_distance(landmark, segment)):
        centre = shapely.box(*landmark.bounds).centroid
        position = segment.project(centre)
        is_near = _compute_distance(landmark, segment) < PASSING_DISTANCE
        if is_near and 0.7 < position < segment.length - 0.7:
            before, after = (segment.interpolate(position + d).coords[0] for d in (-0.3, 0.3))
            bearing = compute_bearing(before, compute_yaw(before, after), centre.coords[0])
            return landmark.name, "left" if bearing > 0 else "right"
    return None
