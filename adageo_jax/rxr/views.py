"""The 36 views of a panorama, as the Matterport3D simulator defines them.

View `12 * row + column` has an elevation of `30 * (row - 1)` and heading `30 * column` degrees.
"""

import functools
import math

import numpy as np
from jaxtyping import Float, Int

VIEW_COUNT, COLUMN_COUNT = 36, 12
ANGLE_STEP = math.radians(30)
WIDTH, HEIGHT, VFOV = 640, 480, 60  # pixels and degrees
HEADINGS = ANGLE_STEP * (np.arange(VIEW_COUNT) % COLUMN_COUNT)
ELEVATIONS = ANGLE_STEP * (np.arange(VIEW_COUNT) // COLUMN_COUNT - 1)


def find_nearest_view(
    heading: Float[np.ndarray, "*any"], elevation: Float[np.ndarray, "*any"]
) -> Int[np.ndarray, "*any"]:
    row = np.clip(np.rint(elevation / ANGLE_STEP), -1, 1) + 1
    return (COLUMN_COUNT * row + np.rint(heading / ANGLE_STEP) % COLUMN_COUNT).astype(np.int32)


def compute_direction(
    heading: Float[np.ndarray, "*any"], elevation: Float[np.ndarray, "*any"]
) -> Float[np.ndarray, "*any 3"]:
    """Returns a unit vector in the graph's coordinate frame."""
    horizontal = np.cos(elevation)
    axes = horizontal * np.sin(heading), horizontal * np.cos(heading), np.sin(elevation)
    return np.stack(np.broadcast_arrays(*axes), axis=-1)


def compute_angles(
    rays: Float[np.ndarray, "*any 3"],
) -> tuple[Float[np.ndarray, "*any"], Float[np.ndarray, "*any"]]:
    """Returns the headings, from -pi to pi, and the elevations of `rays`."""
    x, y, z = np.moveaxis(rays, -1, 0)
    return np.arctan2(x, y), np.arctan2(z, np.hypot(x, y))


@functools.cache
def compute_view_rays(height: int) -> Float[np.ndarray, "36 pixels 3"]:
    """Returns one ray per pixel of each view, at a resolution of `height` rows."""
    width, half_extent = height * WIDTH // HEIGHT, math.tan(math.radians(VFOV) / 2)
    x, y = ((2 * np.arange(size) + 1 - size) * half_extent / height for size in (width, height))
    pixels = np.stack(np.broadcast_arrays(1, x, y[:, None]), axis=-1).reshape(-1, 3)
    forward_axes = compute_direction(HEADINGS, ELEVATIONS)
    up_axes = compute_direction(HEADINGS, ELEVATIONS + math.pi / 2)
    return pixels @ np.stack([forward_axes, np.cross(forward_axes, up_axes), up_axes], axis=1)
