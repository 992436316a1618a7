"""Renders a house with NumPy.

The camera is level and the boxes are upright, so each pixel column is one ray on the floor plan.
A box that the ray crosses appears there as two runs of pixels: its side, and its top or underside.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from adageo_jax.settings import Camera
from adageo_jax.sim.houses.geometry import compute_heading_vector, compute_ray_intersections
from adageo_jax.sim.houses.house import ROOM_HEIGHT, House, Point2D
from adageo_jax.sim.houses.textures import TEXTURE_SIZE, create_texture
from adageo_jax.sim.simulator import Frame

NEAR, FAR = 0.01, 100.0  # metres


class Runs(NamedTuple):
    """Vertical runs of pixels, each on one face of a box.

    A slope is a pixel's height above the camera per metre of depth. Along a run,
    1 / depth is `inverse_depth + slope * tilt`.
    """

    column: Int[np.ndarray, "runs"]
    surface: Int[np.ndarray, "runs"]  # 3 * material + the axis of the face's normal
    top_slope: Float[np.ndarray, "runs"]
    bottom_slope: Float[np.ndarray, "runs"]
    inverse_depth: Float[np.ndarray, "runs"]
    tilt: Float[np.ndarray, "runs"]


class Renderer:
    def __init__(self, house: House, camera: Camera) -> None:
        self._camera = camera
        self._focal = camera.width / 2 / math.tan(math.radians(camera.hfov) / 2)
        self._column_offsets = (np.arange(camera.width) + 0.5 - camera.width / 2) / self._focal
        slopes = (camera.height / 2 - np.arange(camera.height) - 0.5) / self._focal
        self._slopes = slopes.astype(np.float32)

        materials = sorted({box.material for box in house.boxes})
        textures = [create_texture(material, axis) for material in materials for axis in range(3)]
        self._texels = np.reshape(textures, (-1, 3))
        self._material = np.array([materials.index(box.material) for box in house.boxes])
        self._bounds = np.array([box.bounds for box in house.boxes])
        minima, maxima = self._bounds[:, :2], self._bounds[:, 2:]
        self._centres, self._half_sizes = (minima + maxima) / 2, (maxima - minima) / 2
        heights = np.array([(box.bottom, box.top) for box in house.boxes])
        self._heights = heights - camera.elevation
        self._is_wall = (heights[:, 0] <= 0) & (heights[:, 1] >= ROOM_HEIGHT)

    def render(self, position: Point2D, yaw: float) -> Frame:
        right_axis = compute_heading_vector(yaw - math.pi / 2)
        rays = compute_heading_vector(yaw) + self._column_offsets[:, None] * right_axis
        depth, surface = self._draw_runs(self._compute_runs(position, rays))
        ray_x, ray_z = rays.T.astype(np.float32)
        x, z = position[0] + ray_x * depth, position[1] + ray_z * depth
        y = self._camera.elevation + self._slopes[:, None] * depth
        axis = surface % 3
        u = _to_texel_index(np.where(axis == 0, z, x))
        v = _to_texel_index(np.where(axis == 1, z, y))
        return self._texels.take((surface * TEXTURE_SIZE + v) * TEXTURE_SIZE + u, axis=0)

    def _find_boxes_in_frustum(
        self, position: Point2D, rays: Float[np.ndarray, "width 2"]
    ) -> Int[np.ndarray, "boxes"]:
        """Returns the boxes that are not entirely outside the leftmost or the rightmost ray."""
        (left_x, left_z), (right_x, right_z) = rays[0], rays[-1]
        normals = np.array([[-left_z, right_z], [left_x, -right_x]])  # pointing into the frustum
        extents = (self._centres - position) @ normals + self._half_sizes @ abs(normals)
        return np.flatnonzero(extents.min(axis=1) > -NEAR)

    def _compute_runs(self, position: Point2D, rays: Float[np.ndarray, "width 2"]) -> Runs:
        box_indices = self._find_boxes_in_frustum(position, rays)
        enter, leave, enter_x = compute_ray_intersections(position, rays, self._bounds[box_indices])
        is_hit = (enter < leave) & (leave > NEAR)
        wall = np.where(is_hit & self._is_wall[box_indices], enter, FAR).min(axis=1, initial=FAR)
        hits = np.nonzero(is_hit & (enter <= wall[:, None]))
        column, box = hits[0], box_indices[hits[1]]
        near = np.maximum(enter[hits], NEAR)
        far = np.clip(wall[column], near, leave[hits])
        bottom, top = self._heights[box].T
        surface, zeros = 3 * self._material[box], np.zeros(len(box))

        side_axis = np.where(enter[hits] == enter_x[hits], 0, 2)
        sides = Runs(column, surface + side_axis, top / near, bottom / near, 1 / near, zeros)
        level = np.clip(0, bottom, top)  # height of the visible horizontal face, or 0 if none
        low, high = np.sort([level / near, level / far], axis=0)
        caps = Runs(column, surface + 1, high, low, zeros, 1 / np.where(level == 0, 1, level))
        return Runs(*map(np.concatenate, zip(sides, caps, strict=True)))

    def _draw_runs(
        self, runs: Runs
    ) -> tuple[Float[np.ndarray, "height width"], Int[np.ndarray, "height width"]]:
        """Rasterizes `runs` with a depth buffer, and returns each pixel's depth and surface."""
        height, width = self._camera.height, self._camera.width
        first_row, end_row = np.searchsorted(-self._slopes, [-runs.top_slope, -runs.bottom_slope])
        lengths = end_row - first_row
        row = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - end_row, lengths)
        pixel = row * width + np.repeat(runs.column, lengths)
        inverse_depth = np.repeat(runs.inverse_depth.astype(np.float32), lengths)
        inverse_depth += np.repeat(runs.tilt.astype(np.float32), lengths) * self._slopes[row]

        depth_buffer = np.full(height * width, 1 / FAR, np.float32)
        np.maximum.at(depth_buffer, pixel, inverse_depth)
        is_nearest = inverse_depth == depth_buffer[pixel]
        surface = np.zeros(height * width, np.int32)
        surface[pixel[is_nearest]] = np.repeat(runs.surface.astype(np.int32), lengths)[is_nearest]
        return 1 / depth_buffer.reshape(height, width), surface.reshape(height, width)


def _to_texel_index(metres: Float[np.ndarray, "height width"]) -> Int[np.ndarray, "height width"]:
    return np.floor(metres * TEXTURE_SIZE).astype(np.int32) & (TEXTURE_SIZE - 1)
