"""Textures for both simulators. Lighting is baked in, since Habitat renders scenes unlit."""

import functools

import numpy as np
from jaxtyping import Float, UInt8

from adageo_jax.sim.houses.house import Material, Pattern

TEXTURE_SIZE = 32  # texels per side; a texture covers one square metre
FACE_BRIGHTNESS = (0.78, 1.0, 0.9)  # for faces with normals along x, y and z
# The world axes of the texture coordinates u and v, for faces with normals along x, y and z.
TEXTURE_AXES = ((2, 1), (0, 2), (0, 1))


def create_texture(material: Material, axis: int) -> UInt8[np.ndarray, "v u 3"]:
    pattern, colour = material
    brightness = _create_pattern(pattern)[..., None] * FACE_BRIGHTNESS[axis]
    return (brightness * colour).round().astype(np.uint8)


@functools.cache
def _create_pattern(pattern: Pattern) -> Float[np.ndarray, "v u"]:
    v, u = np.indices((TEXTURE_SIZE, TEXTURE_SIZE))
    brick = (u + v // 8 * 8) % TEXTURE_SIZE
    darkness = {
        "plain": 0.03 * _get_noise(u // 4, v // 4),
        "fabric": 0.12 * _get_noise(u // 2, v // 2),
        "planks": 0.16 * _get_noise(0, v // 4) + 0.08 * ((u + v // 4 * 12) % TEXTURE_SIZE == 0),
        "tiles": 0.16 * ((u % 16 == 0) | (v % 16 == 0)),
        "checks": 0.3 * ((u // 16 + v // 16) % 2),
        "stripes": 0.1 * (u // 8 % 2),
        "bricks": 0.12 * _get_noise(brick // 16, v // 8) + 0.1 * ((brick % 16 == 0) | (v % 8 == 0)),
        "books": np.where(v % 16 < 4, 0.7, 0.55 * _get_noise(u // 2, v // 16)),
    }
    return 1 - darkness[pattern]


def _get_noise(column: np.ndarray | int, row: np.ndarray) -> Float[np.ndarray, "v u"]:
    """Returns deterministic pseudorandom values from 0 to 1."""
    return ((column * 37 + row * 59 + 11) ** 3 % 101) / 100
