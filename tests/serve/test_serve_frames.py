"""Tests of decoding uploads and fitting them to the policy's camera."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adageo_client import Client, ServeError
from adageo_jax.data.camera_fit import fit_frame
from adageo_jax.serve.frames import MAX_EXTRA_SIZES, decode_upload
from adageo_jax.settings import Camera
from tests.support.serving import (
    compute_direct_logprobs,
    create_random_image,
    encode_test_image,
    start_test_server,
)

CAMERA = Camera(width=160, height=120, hfov=79)


def render_gradient(width, height, hfov):
    """Renders a pinhole view of a plane whose red and green channels encode x and y."""
    pixel_size = 2 * math.tan(math.radians(hfov) / 2) / width
    y, x = ((np.arange(side) + 0.5 - side / 2) * pixel_size for side in (height, width))
    colours = np.broadcast_arrays(128 + 140 * x, 128 + 140 * y[:, None], 255)
    return Image.fromarray(np.stack(colours, -1).clip(0, 255).round().astype(np.uint8))


def decode_with_camera(upload, hfov=None):
    return decode_upload(upload, hfov, CAMERA, 2**24)


@pytest.mark.parametrize(
    "width, height, hfov, coverage",
    [(640, 480, 79, 1), (1280, 720, 110, 1), (1280, 720, 69, 0.52), (90, 160, 45, 0.5)],
)
def test_fitting_maps_each_direction_to_expected_pixel(width, height, hfov, coverage):
    frame = decode_with_camera(encode_test_image(render_gradient(width, height, hfov)), hfov)
    valid_mask = frame.rgb[..., 2] > 0
    assert valid_mask.mean() == frame.coverage == pytest.approx(coverage, abs=0.01)
    errors = frame.rgb.astype(int) - np.asarray(render_gradient(160, 120, 79))
    assert abs(errors[valid_mask]).max() <= 2  # the gradient is 1.4 levels per pixel
    assert not frame.rgb[~valid_mask].any()


def test_cropped_fraction_is_the_area_outside_the_cameras_view():
    double_width_hfov = math.degrees(2 * math.atan(2 * math.tan(math.radians(79 / 2))))
    frame = fit_frame(render_gradient(640, 480, double_width_hfov), CAMERA, double_width_hfov)
    assert (frame.coverage, frame.cropped_fraction) == (1, pytest.approx(0.75))


@pytest.mark.parametrize("size, coverage", [((640, 360), 0.75), ((36, 64), 0.425)])
def test_without_hfov_the_entire_frame_is_kept(size, coverage):
    image = render_gradient(*size, 40)
    frame = fit_frame(image, CAMERA)
    assert (frame.coverage, frame.cropped_fraction) == (coverage, 0)
    content = Image.fromarray(frame.rgb)
    content = content.crop(content.getbbox())
    assert content.width / content.height == pytest.approx(size[0] / size[1], rel=0.01)
    assert abs(np.asarray(content, int) - np.asarray(image.resize(content.size))).max() <= 1


@pytest.mark.parametrize("size, hfov", [((160, 120), None), ((160, 120), 79), ((80, 48), None)])
def test_unchanged_frame_is_not_copied(size, hfov):
    rgb = np.asarray(render_gradient(*size, 79))
    assert fit_frame(rgb, CAMERA, hfov).rgb is rgb


@given(st.integers(16, 900), st.integers(16, 900), st.none() | st.floats(20, 179.999))
def test_fitting_is_idempotent_and_equal_for_arrays_and_images(width, height, hfov):
    image = render_gradient(width, height, 60)
    frame = fit_frame(image, CAMERA, hfov)
    assert frame.rgb.shape == (120, 160, 3) or (hfov is None and frame.is_unchanged)
    assert (frame.rgb[..., 2] > 0).mean() == pytest.approx(frame.coverage)
    np.testing.assert_array_equal(fit_frame(np.asarray(image), CAMERA, hfov).rgb, frame.rgb)
    assert fit_frame(frame.rgb, CAMERA).rgb is frame.rgb


def test_server_limits_compiled_frame_sizes():
    with start_test_server() as server:
        client = Client(server.url)
        for width in range(32, 32 + MAX_EXTRA_SIZES):
            with client.open("Go.") as episode:
                upload = create_random_image(0, (width, 24))
                [expected_logprobs] = compute_direct_logprobs(server.policy, "Go.", [upload])
                assert episode.step(upload).logprobs == expected_logprobs
                with pytest.raises(ServeError, match=f"bad_frame.* from {width}x24 to 64x48"):
                    episode.step(create_random_image(0))
        episode = client.open("Go.")
        with pytest.raises(ServeError, match=r"bad_frame.*--config\.camera\.width=60"):
            episode.step(create_random_image(0, (60, 24)))
        assert episode.step(create_random_image(0, (32, 24))).number == 0


def test_image_modes_and_orientation_decode_to_same_pixels():
    reference_image = render_gradient(160, 120, 79).getchannel("R")
    (rotation_exif := Image.Exif())[274] = 6
    uploads = [
        *(
            encode_test_image(reference_image.convert(mode))
            for mode in ("RGB", "RGBA", "L", "LA", "P")
        ),
        encode_test_image(Image.fromarray(np.asarray(reference_image).astype(np.uint16) * 257)),
        encode_test_image(reference_image.transpose(Image.Transpose.ROTATE_90), exif=rotation_exif),
    ]
    for upload in uploads:
        frame = decode_with_camera(upload, hfov=79)
        np.testing.assert_array_equal(frame.rgb, reference_image.convert("RGB"))
    jpeg = encode_test_image(reference_image.convert("CMYK"), "JPEG", progressive=True)
    assert (
        abs(decode_with_camera(jpeg).rgb - np.asarray(reference_image.convert("RGB"), int)).max()
        <= 3
    )
