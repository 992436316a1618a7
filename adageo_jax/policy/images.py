"""Validates camera frames and resizes them for the two image encoders."""

import math
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from adageo_jax.core.errors import InputError
from adageo_jax.models.patches import MERGE, PatchGrid
from adageo_jax.ops.resize import list_resize_axes
from adageo_jax.settings import MAX_PIXELS, Camera

MAX_ASPECT = 200  # the aspect ratio limit of Qwen's image processor


def validate_frame(rgb: Any) -> UInt8[np.ndarray, "height width 3"]:
    requirement = "a frame must be a uint8 RGB array of shape [height, width, 3]"
    if not hasattr(rgb, "__array__") and not isinstance(rgb, Image.Image):
        raise InputError(f"{requirement}, not {type(rgb).__name__}")
    if isinstance(rgb, Image.Image):
        if rgb.mode.startswith(("I", "F")):  # `convert` would clip its values to 255
            raise InputError(f"a PIL image must have 8-bit samples, not mode {rgb.mode}")
        rgb = ImageOps.exif_transpose(rgb).convert("RGB")
    frame = np.asarray(rgb)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise InputError(f"{requirement}, not {frame.dtype} {list(frame.shape)}")
    if max(frame.shape[:2]) > MAX_ASPECT * min(frame.shape[:2]):
        raise InputError(f"a frame's aspect ratio exceeds {MAX_ASPECT}: {frame.shape[:2]}")
    return frame


def clamp_image_size(
    frame: UInt8[np.ndarray, "height width 3"], trained: Camera
) -> UInt8[np.ndarray, "_ _ 3"]:
    """Downscales a frame with more pixels than `trained`, in portrait or landscape orientation."""
    height, width, _ = frame.shape
    if width * height <= trained.width * trained.height:
        return frame
    short_side, long_side = sorted((trained.width, trained.height))
    box = (long_side, short_side) if width >= height else (short_side, long_side)
    return np.asarray(ImageOps.contain(Image.fromarray(frame), box, Image.Resampling.BICUBIC))


def compute_patch_grid(height: int, width: int, patch_size: int, min_pixels: int) -> PatchGrid:
    """Qwen's rule: round each side to a multiple of the merged patch, then apply pixel limits."""
    unit, sides = patch_size * MERGE, (height, width)
    groups = [round(side / unit) for side in sides]
    if math.prod(groups) * unit**2 > MAX_PIXELS:
        downscale = math.sqrt(height * width / MAX_PIXELS)
        groups = [max(1, math.floor(side / downscale / unit)) for side in sides]
    elif math.prod(groups) * unit**2 < min_pixels:
        upscale = math.sqrt(min_pixels / (height * width))
        groups = [math.ceil(side * upscale / unit) for side in sides]
    return PatchGrid(groups[0] * MERGE, groups[1] * MERGE)


def resize_to_grid(
    frame: UInt8[np.ndarray, "height width 3"], grid: PatchGrid, patch_size: int
) -> UInt8[np.ndarray, "_ _ 3"]:
    """Resizes on the host, for training. `resize_bicubic` gives the same pixels on a device."""
    image, size = Image.fromarray(frame), (grid.rows * patch_size, grid.columns * patch_size)
    for axis in list_resize_axes(frame.shape, size):  # Pillow's own order depends on its version
        width_and_height = (size[1], image.height) if axis else (image.width, size[0])
        image = image.resize(width_and_height, Image.Resampling.BICUBIC)
    return np.asarray(image)
