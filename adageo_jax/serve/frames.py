"""Decodes uploaded images, fits them to the camera and encodes them for recording."""

import contextlib
import io
import logging
import threading

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from adageo_jax.core.errors import InputError
from adageo_jax.data.camera_fit import FittedFrame, fit_frame
from adageo_jax.data.image_metadata import drop_metadata
from adageo_jax.data.images import decode_image
from adageo_jax.data.shards import encode_image
from adageo_jax.serve.protocol import RequestError
from adageo_jax.settings import Camera

logger = logging.getLogger(__name__)

_JPEG_SIGNATURE, _PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_MIN_SIDE_PIXELS = 16
# Each scan of a progressive JPEG is a pass over the whole image, and may take only a few bytes.
_SCAN_MARKER, _MAX_SCANS = b"\xff\xda", 100
MAX_BLACK_LEVEL = 24  # of 255; black is 16 in limited-range video
MAX_EXTRA_SIZES = 4


def decode_upload(
    upload: bytes, hfov: float | None, camera: Camera, max_pixels: int
) -> FittedFrame:
    if not upload.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE)):
        raise RequestError("not_an_image", "the body must be a raw JPEG or PNG file, not a form")
    if upload.startswith(_JPEG_SIGNATURE) and upload.count(_SCAN_MARKER) > _MAX_SCANS:
        raise InputError(f"the JPEG has over {_MAX_SCANS} scans")
    image = decode_image(io.BytesIO(upload), "the frame", max_pixels, ("JPEG", "PNG"))
    if min(image.size) < _MIN_SIDE_PIXELS:
        size = f"{image.width}x{image.height}"
        raise InputError(f"the frame is {size}; each side needs at least {_MIN_SIDE_PIXELS} pixels")
    return fit_frame(image, camera, hfov)


def encode_for_recording(frame: FittedFrame, upload: bytes) -> tuple[str, bytes]:
    """Returns a file suffix and an image with no metadata that decodes exactly to `frame.rgb`."""
    if frame.is_unchanged:
        content = drop_metadata(upload)
        with contextlib.suppress(InputError):
            stored_rgb = np.asarray(decode_image(io.BytesIO(content), "the frame"))
            if np.array_equal(stored_rgb, frame.rgb):  # false with an EXIF orientation tag
                return ".png" if upload.startswith(_PNG_SIGNATURE) else ".jpg", content
    return ".png", encode_image(frame.rgb, "png")


def is_black_frame(rgb: UInt8[np.ndarray, "height width 3"]) -> bool:
    """Tests block means, which filter out the sensor noise and hot pixels of a covered camera."""
    block_size = max(4, min(rgb.shape[:2]) // 16)
    return bool(np.asarray(Image.fromarray(rgb).reduce(block_size)).max() <= MAX_BLACK_LEVEL)


class CompiledSizes:
    """Limits the frame sizes that clients can make a server compile for."""

    def __init__(self, camera: Camera) -> None:
        self._sizes, self._lock = {(camera.width, camera.height)}, threading.Lock()

    def add_size(self, width: int, height: int) -> None:
        advice = (
            "set the episode's hfov, or start the server with "
            f"--config.camera.width={width} --config.camera.height={height}"
        )
        with self._lock:
            if (width, height) in self._sizes:
                return
            if len(self._sizes) > MAX_EXTRA_SIZES:
                raise InputError(
                    f"the frame is {width}x{height}, and the server has compiled for its limit of "
                    f"{MAX_EXTRA_SIZES} sizes smaller than the camera's; {advice}"
                )
            self._sizes.add((width, height))
        logger.warning("compiling for %dx%d frames; to avoid this delay, %s", width, height, advice)
