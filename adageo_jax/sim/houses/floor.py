"""Collision tests, sliding and shortest paths on a house's floor plan."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csgraph

from adageo_jax.sim.houses.geometry import compute_ray_intersections
from adageo_jax.sim.houses.house import Point2D, Rectangle

OUTWARD_SIGNS = np.array([-1, -1, 1, 1])
DIAGONALS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
CONTACT_TOLERANCE = 1e-6  # metres by which a path may overlap an obstacle


class Floor:
    """A thread-safe floor plan. Obstacles are inflated by `radius`, so that the body is a point.

    A shortest path then bends only at their corners, and is found in their visibility graph.
    """

    def __init__(self, obstacles: Sequence[Rectangle], radius: float) -> None:
        inflated_bounds = np.array(obstacles) + radius * OUTWARD_SIGNS
        self._obstacles = inflated_bounds - CONTACT_TOLERANCE * OUTWARD_SIGNS
        corners = np.unique(inflated_bounds[:, [0, 1, 0, 3, 2, 1, 2, 3]].reshape(-1, 2), axis=0)
        free_sides = self.is_free(corners[:, None] + 1e-4 * DIAGONALS).sum(axis=1)
        self._corners = corners[free_sides == 3]
        edges = np.array([self._compute_corner_distances(corner) for corner in self._corners])
        self._distances, self._predecessors = csgraph.shortest_path(edges, return_predecessors=True)
        # Callers often repeat a goal, and repeat the start after each turn, so results are cached.
        self._get_shortest_path = functools.lru_cache(256)(self._compute_shortest_path)
        self._get_routes_to = functools.lru_cache(64)(self._compute_routes_to)

    def is_free(self, points: Float[np.ndarray, "*points 2"]) -> Bool[np.ndarray, "*points"]:
        minima, maxima = self._obstacles[:, :2], self._obstacles[:, 2:]
        is_inside = (minima < points[..., None, :]) & (points[..., None, :] < maxima)
        return ~is_inside.all(-1).any(-1)

    def is_visible(
        self, start: Point2D, ends: Float[np.ndarray, "ends 2"]
    ) -> Bool[np.ndarray, "ends"]:
        t_entry, t_exit, _ = compute_ray_intersections(start, ends - start, self._obstacles)
        return ~(np.maximum(t_entry, 0) < np.minimum(t_exit, 1)).any(axis=1)

    def apply_movement(
        self, start: Point2D, move: Float[np.ndarray, "2"], slides: bool = True
    ) -> Point2D:
        """Returns the position after `move`. If `slides`, the body slides along obstacles."""
        for _ in range(1 + slides):  # each collision removes one of the two axes
            intersections = compute_ray_intersections(start, move[None], self._obstacles)
            [t_entry], [t_exit], [t_entry_x] = intersections
            hits = np.where((t_entry >= 0) & (t_entry < t_exit), t_entry, np.inf)
            first_index = hits.argmin()
            if hits[first_index] > 1:
                return tuple((start + move).tolist())
            axis = 0 if t_entry[first_index] == t_entry_x[first_index] else 1
            contact = start + hits[first_index] * move
            contact[axis] -= math.copysign(CONTACT_TOLERANCE, move[axis])
            start, move = tuple(contact.tolist()), (1 - hits[first_index]) * move
            move[axis] = 0
        return start

    def find_shortest_path(self, start: Point2D, end: Point2D) -> tuple[float, list[Point2D]]:
        """Returns the length and the waypoints after `start`, or (inf, []) if there is no path."""
        length, waypoints = self._get_shortest_path(tuple(start), tuple(end))
        return length, list(waypoints)

    def _compute_shortest_path(self, start: Point2D, end: Point2D) -> tuple[float, list[Point2D]]:
        if self.is_visible(start, np.array([end]))[0]:
            return math.dist(start, end), [end]
        distances_to_end, last_corners = self._get_routes_to(end)
        lengths = self._compute_corner_distances(start) + distances_to_end
        first = lengths.argmin()
        if np.isinf(lengths[first]):
            return math.inf, []
        indices = [last_corners[first]]
        while indices[-1] != first:
            indices.append(self._predecessors[first, indices[-1]])
        corners = [(x, z) for x, z in self._corners[indices[::-1]].tolist()]
        return float(lengths[first]), [*(c for c in corners if math.dist(start, c) > 1e-3), end]

    def _compute_routes_to(
        self, end: Point2D
    ) -> tuple[Float[np.ndarray, "corners"], Int[np.ndarray, "corners"]]:
        """Returns the length and the last corner of each corner's shortest path to `end`."""
        lengths = self._distances + self._compute_corner_distances(end)
        return lengths.min(axis=1), lengths.argmin(axis=1)

    def _compute_corner_distances(self, point: Point2D) -> Float[np.ndarray, "corners"]:
        """The straight distance to each corner, infinite for those that are occluded."""
        distances = np.linalg.norm(self._corners - point, axis=1)
        return np.where(self.is_visible(point, self._corners), distances, np.inf)
