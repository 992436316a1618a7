"""Resizing that `jax.image` does not offer: aligned corners, and the exact pixels of Pillow."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

_FRACTION_BITS = 22  # of Pillow's fixed-point filter weights


def resize_bilinear(
    x: Float[Array, "rows columns width"], size: tuple[int, int]
) -> Float[Array, "new_rows new_columns width"]:
    """Matches PyTorch's `align_corners=True`."""
    for axis, length in enumerate(size):
        source = np.linspace(0, x.shape[axis] - 1, length)
        floor = source.astype(np.int32)
        fraction = (source - floor).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        low, high = (jnp.take(x, index, axis, mode="clip") for index in (floor, floor + 1))
        x = (low * (1 - fraction) + high * fraction).astype(x.dtype)
    return x


def list_resize_axes(size: tuple[int, ...], new_size: tuple[int, int]) -> list[int]:
    """The axes to resize, in Pillow 13's order, which matters because each pass rounds pixels."""
    height_reduction, width_reduction = size[0] - new_size[0], size[1] - new_size[1]
    axes = (0, 1) if height_reduction > max(2 * width_reduction, 0) else (1, 0)
    return [axis for axis in axes if size[axis] != new_size[axis]]


def resize_bicubic(
    rgb: UInt8[Array, "height width 3"], size: tuple[int, int]
) -> UInt8[Array, "new_height new_width 3"]:
    for axis in list_resize_axes(rgb.shape, size):
        total = jnp.int32(1 << (_FRACTION_BITS - 1))
        for indices, weights in zip(*_compute_cubic_taps(rgb.shape[axis], size[axis]), strict=True):
            pixels = jnp.take(rgb, indices, axis, mode="clip").astype(jnp.int32)
            total += pixels * weights.reshape(-1, *[1] * (2 - axis))
        rgb = jnp.clip(total >> _FRACTION_BITS, 0, 255).astype(jnp.uint8)
    return rgb


def _compute_cubic_taps(
    input_size: int, output_size: int
) -> tuple[Int[np.ndarray, "taps outputs"], Int[np.ndarray, "taps outputs"]]:
    """Input indices and fixed-point weights of the Keys kernel with a = -0.5, antialiased."""
    scale = input_size / output_size
    filter_scale = max(scale, 1)
    centres = (np.arange(output_size) + 0.5) * scale
    starts = np.maximum((centres - 2 * filter_scale + 0.5).astype(np.int32), 0)
    stops = np.minimum((centres + 2 * filter_scale + 0.5).astype(np.int32), input_size)
    indices = starts + np.arange((stops - starts).max(), dtype=np.int32)[:, None]
    distance = np.abs((indices - centres + 0.5) * (1 / filter_scale))
    inner_lobe = (1.5 * distance - 2.5) * distance * distance + 1
    outer_lobe = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance < 1, inner_lobe, outer_lobe) * ((distance < 2) & (indices < stops))
    weights = weights / weights.sum(axis=0) * (1 << _FRACTION_BITS)
    return indices, (weights + np.copysign(0.5, weights)).astype(np.int32)
