"""Fits a frame to a policy's camera, for `replay`, the Python API, `serve` and `collect`."""

import logging
import math
import numbers
from typing import NamedTuple

import numpy as np
from PIL import Image

from adageo_jax.core.errors import InputError
from adageo_jax.data.images import RgbArray
from adageo_jax.settings import Camera

logger = logging.getLogger(__name__)

MIN_HFOV, MAX_HFOV = 20, 180  # degrees; a value under MIN_HFOV is probably in radians


class FittedFrame(NamedTuple):
    rgb: RgbArray
    coverage: float  # the fraction of `rgb` that is not black padding
    cropped_fraction: float  # the fraction of the input that is outside the camera's view
    is_unchanged: bool  # `rgb` holds the input's pixels


def fit_frame(
    image: Image.Image | RgbArray, camera: Camera, hfov: float | None = None
) -> FittedFrame:
    """Resamples an upright RGB `image` to the size of `camera`, with black padding.

    With `hfov`, both are pinhole cameras with square pixels, and each direction maps to the pixel
    where `camera` has it, so a wider view is cropped. Without `hfov`, the entire image is kept.
    If it is then smaller than `camera` on both axes and has the same orientation, it keeps its own
    size, as in the authors' preprocessing. An unchanged array is returned without a copy.
    """
    width, height = image.size if isinstance(image, Image.Image) else image.shape[1::-1]
    if hfov is None:
        scale = min(camera.width / width, camera.height / height)
        if scale > 1 and (width >= height) == (camera.width >= camera.height):
            return FittedFrame(np.asarray(image), 1.0, 0.0, True)
    else:
        source_focal_length = _compute_focal_length(width, hfov)
        scale = _compute_focal_length(camera.width, camera.hfov) / source_focal_length
    if (width, height) == (camera.width, camera.height) and math.isclose(scale, 1):
        return FittedFrame(np.asarray(image), 1.0, 0.0, True)

    source = image if isinstance(image, Image.Image) else Image.fromarray(image)
    content_width = max(1, min(camera.width, round(scale * width)))
    content_height = max(1, min(camera.height, round(scale * height)))
    left = top = 0.0
    if hfov is not None:
        left = max(0, (width - content_width / scale) / 2)
        top = max(0, (height - content_height / scale) / 2)
    box = left, top, width - left, height - top
    content_size = content_width, content_height
    content = source.resize(content_size, Image.Resampling.BICUBIC, box, reducing_gap=2)
    view = Image.new("RGB", (camera.width, camera.height))
    view.paste(content, ((view.width - content_width) // 2, (view.height - content_height) // 2))
    coverage = content_width * content_height / (view.width * view.height)
    cropped_fraction = 1 - (1 - 2 * left / width) * (1 - 2 * top / height)
    return FittedFrame(np.asarray(view), coverage, cropped_fraction, False)


def warn_if_cropped(frame: FittedFrame, camera: Camera, hfov: float | None) -> None:
    if frame.cropped_fraction >= 0.01:  # smaller fractions are pixel rounding error
        logger.warning(
            "with hfov=%g, %.0f%% of each frame is outside the policy's view "
            "(%dx%d, camera.hfov=%g) and is cropped",
            *(hfov, 100 * frame.cropped_fraction, camera.width, camera.height, camera.hfov),
        )


def validate_same_size(frame: FittedFrame, expected_shape: tuple[int, ...], scope: str) -> None:
    if (shape := frame.rgb.shape) != expected_shape:
        raise InputError(
            f"the frame size changed within {scope}, from {expected_shape[1]}x{expected_shape[0]} "
            f"to {shape[1]}x{shape[0]}; without hfov, a frame smaller than the policy's camera "
            "keeps its own size"
        )


def validate_hfov(hfov: object) -> float | None:
    if hfov is None:
        return None
    if not isinstance(hfov, numbers.Real) or not MIN_HFOV <= float(hfov) < MAX_HFOV:
        raise InputError(
            f"hfov must be in degrees, at least {MIN_HFOV} and under {MAX_HFOV}, not {hfov!r}"
        )
    return float(hfov)


def _compute_focal_length(width: int, hfov: float) -> float:
    return width / 2 / math.tan(math.radians(hfov) / 2)
