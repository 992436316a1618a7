"""Headings and rays on the floor plan. Yaw is in radians to the left of -z, as in Habitat."""

import math

import numpy as np
from jaxtyping import Float

from adageo_jax.sim.houses.house import Point2D

RayParameters = Float[np.ndarray, "rays rectangles"]


def compute_heading_vector(yaw: float) -> Float[np.ndarray, "2"]:
    return np.array([-math.sin(yaw), -math.cos(yaw)])


def compute_yaw(start: Point2D, end: Point2D) -> float:
    return math.atan2(start[0] - end[0], start[1] - end[1])


def compute_bearing(start: Point2D, yaw: float, end: Point2D) -> float:
    """Returns the left turn in degrees, from -180 to 180, that faces `end`."""
    return math.remainder(math.degrees(compute_yaw(start, end) - yaw), 360)


def compute_ray_intersections(
    origin: Point2D,
    rays: Float[np.ndarray, "rays 2"],
    rectangles: Float[np.ndarray, "rectangles 4"],
) -> tuple[RayParameters, RayParameters, RayParameters]:
    """Returns the ray parameters t at which each ray enters and exits each rectangle.

    A ray misses if exit < entry. The third result is the entry into the rectangle's x range;
    if it equals the first, the ray enters through a face whose normal is along x.
    """
    inverse_rays = 1 / np.where(rays == 0, 1e-12, rays)
    x0, z0, x1, z1 = (rectangles - (*origin, *origin)).T
    x0, x1 = x0 * inverse_rays[:, :1], x1 * inverse_rays[:, :1]
    z0, z1 = z0 * inverse_rays[:, 1:], z1 * inverse_rays[:, 1:]
    t_entry_x = np.minimum(x0, x1)
    t_entry = np.maximum(t_entry_x, np.minimum(z0, z1))
    t_exit = np.minimum(np.maximum(x0, x1), np.maximum(z0, z1))
    return t_entry, t_exit, t_entry_x
