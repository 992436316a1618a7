"""Each model against the oracle's intermediate values, which localize a regression."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adageo_jax.models.navigator import create_abstract_navigator, get_parameters, set_parameters
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.vggt.aggregator import embed_frame, run_aggregator, run_level
from adageo_jax.ops.attention import compute_attention
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.images import clamp_image_size, compute_patch_grid, resize_to_grid
from adageo_jax.settings import Camera
from tests.support.recordings import OracleCase

CASE = OracleCase("nav")
GRID = PatchGrid(6, 10)


def get_recorded(name):
    return CASE.expected[f"step000/{name}"]


def get_level(index):
    return get_recorded(f"vggt_layer_{index}")[5:].reshape(*GRID, -1)


def run_jitted(function, module, *args):
    return jax.jit(function)(module, *args)


def assert_close(actual, name):
    np.testing.assert_allclose(
        np.reshape(actual, get_recorded(name).shape), get_recorded(name), atol=5e-5
    )


@pytest.fixture(scope="module")
def model(checkpoint):
    reader = Checkpoint(checkpoint)
    model = create_abstract_navigator(reader.manifest.model)
    weights = reader.read_weights(get_parameters(model))
    set_parameters(model, {name: weight.astype(np.float32) for name, weight in weights})
    return model


def resize_first_frame(case, patch_size):
    image = clamp_image_size(case.frames[0], Camera())
    return resize_to_grid(image, compute_patch_grid(*image.shape[:2], 16, 4096), patch_size)


@pytest.mark.parametrize("name", ["nav", "nav_hindi"])
def test_resized_frames_match_oracle(name):
    case = OracleCase(name)
    expected = case.expected["step000/vggt_pixels"].transpose(1, 2, 0)
    np.testing.assert_allclose(resize_first_frame(case, 14) / 255, expected, atol=1e-6)


def test_vision_tower_matches_oracle(model):
    tokens = run_jitted(
        lambda tower, rgb: tower(rgb, jnp.float32), model.vision, resize_first_frame(CASE, 16)
    )
    assert_close(tokens, "vit_embeddings")


def test_dino_matches_oracle(model):
    tokens = run_jitted(
        lambda dino, rgb: dino(rgb, jnp.float32), model.geometry.dino, resize_first_frame(CASE, 14)
    )
    assert_close(tokens, "dino_tokens")


def test_aggregator_matches_oracle(model):
    def attend(_, *qkv):
        return compute_attention(*qkv), None

    aggregator, patches = model.geometry.aggregator, get_recorded("dino_tokens").reshape(*GRID, -1)
    inputs = embed_frame(aggregator.config, aggregator.get_special_tokens(), patches, True)
    apply_level = jax.jit(functools.partial(run_level, attend))  # compiles once for all levels
    levels, _ = run_aggregator(apply_level, aggregator.levels, [None] * 24, *inputs)
    for index in (0, 4, 11, 17, 23):
        assert_close(levels[index], f"vggt_layer_{index}")


def test_dense_heads_match_oracle(model):
    levels = [get_level(index) for index in (4, 11, 17, 23)]
    log_depth, depth_confidence = run_jitted(
        lambda head, x: head(x), model.geometry.depth_head, levels
    )
    _, point_confidence = run_jitted(lambda head, x: head(x), model.geometry.point_head, levels)
    np.testing.assert_allclose(np.exp(log_depth[..., 0]), get_recorded("depth"), rtol=1e-4)
    np.testing.assert_allclose(depth_confidence, get_recorded("depth_conf"), rtol=1e-4)
    np.testing.assert_allclose(point_confidence, get_recorded("point_conf"), rtol=1e-4)


def test_camera_head_matches_oracle(model):
    def run_first_frame(head, token):
        cache = {}

        def attend(layer, queries, *keys_and_values):
            cache.setdefault(layer, []).append(keys_and_values)
            return compute_attention(
                queries, *map(jnp.concatenate, zip(*cache[layer], strict=True))
            )

        return head(token, attend)

    pose = run_jitted(run_first_frame, model.geometry.camera_head, get_recorded("vggt_layer_23")[0])
    assert_close(pose, "camera_pose")


def test_fusion_matches_oracle(model):
    branches = model.geometry.fusion
    assert_close(
        run_jitted(lambda branch, x: branch.project(x), branches[0], get_level(11)), "projected"
    )
    for index, branch in enumerate(branches):
        residual = run_jitted(lambda branch, x: branch(x), branch, get_level(branch.config.level))
        assert_close(residual, f"delta_{index}")
