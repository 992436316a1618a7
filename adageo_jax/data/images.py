"""Decoding one image file into 8-bit RGB."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from adageo_jax.core.errors import InputError

MAX_PIXELS = 2**26  # twice an 8K frame
RgbArray = UInt8[np.ndarray, "height width 3"]


def read_image(path: Path) -> RgbArray:
    return np.asarray(decode_image(path, str(path)))


def decode_image(
    file: Path | BinaryIO,
    name: str,
    max_pixels: int = MAX_PIXELS,
    formats: tuple[str, ...] | None = None,
) -> Image.Image:
    """Returns an upright RGB image. `max_pixels` is checked before decoding."""
    try:
        with Image.open(file, formats=formats) as image:
            validate_image_size(name, *image.size, max_pixels)
            # A phone's JPEG (MPO) may contain preview images as extra frames.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise InputError(f"{name} holds several frames; give a video or a file for each")
            # Pillow truncates 16-bit colour to 8 bits, so the bit depth is read from the raw mode.
            is_16_bit = any(";16" in str(arguments) for *_, arguments in image.tile)
            ImageOps.exif_transpose(image, in_place=True)  # also decodes the pixels
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        cause = "it is not an image, or its header is damaged"
        raise InputError(f"cannot read {name}: {cause}") from None
    except Exception as error:  # damaged metadata raises errors of many kinds
        raise InputError(f"cannot read {name}: {error}") from None
    if image.mode == "F":
        raise InputError(f"{name} holds floating-point values, not colours")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        values = np.asarray(image)
        is_scaled_from_8_bits = not (values % 257).any()
        _validate_value_range(name, is_scaled_from_8_bits or 2**14 <= values.max() < 2**16)
        return Image.fromarray((values >> 8).astype(np.uint8)).convert("RGB")
    rgb_image = image if image.mode == "RGB" else image.convert("RGB")
    if is_16_bit:
        _validate_value_range(name, np.asarray(rgb_image).max() >= 2**14 >> 8)
    return rgb_image


def validate_image_size(
    name: Path | str, width: int, height: int, max_pixels: int = MAX_PIXELS
) -> None:
    if width * height > max_pixels:
        raise InputError(f"{name} is {width}x{height}; the limit is {max_pixels:,} pixels")


def _validate_value_range(name: str, is_full_range: bool) -> None:
    if not is_full_range:
        raise InputError(
            f"{name} has 16-bit samples that do not span 0 to 65535, as in a depth image or "
            "10- to 14-bit sensor data; convert it to an 8-bit colour image"
        )
